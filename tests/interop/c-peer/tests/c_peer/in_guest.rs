use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};

const RXE: &str = "192.0.2.1";
const SIW: &str = "198.51.100.1";

#[derive(Clone, Copy, Debug)]
enum Program {
    C,
    Immring,
}

#[test]
#[ignore = "needs rxe and siw: run `cargo xtask test`"]
fn the_c_peer_exchanges_a_file_with_immring_pipe() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Wextra", "-Werror", concat!(env!("CARGO_MANIFEST_DIR"), "/peer.c")]);
    let compiled = cc.args(["-lrdmacm", "-libverbs", "-o"]).arg(directory.join("peer")).status();
    assert!(compiled.expect("cannot run cc").success());

    // Many laps of the peer's ring, and an end that is not a multiple of 8.
    let mut rng = SmallRng::seed_from_u64(1);
    for (program, len) in [(Program::C, 100_003), (Program::Immring, 150_001)] {
        let mut bytes = vec![0; len];
        rng.fill_bytes(&mut bytes);
        fs::write(directory.join(format!("{program:?}.in")), bytes).unwrap();
    }

    for (host, notify, mode) in [
        (RXE, "auto", "imm"),
        (RXE, "send", "send"),
        (RXE, "poll", "poll"),
        (SIW, "auto", "send"),
        (SIW, "poll", "poll"),
    ] {
        for [listener, connector] in
            [[Program::C, Program::Immring], [Program::Immring, Program::C]]
        {
            let case = format!("{host}, {notify}, {listener:?} listening");
            let mut first = listener.start(directory, notify, host, None);
            let port = announced_port(&mut first);
            let second = connector.start(directory, notify, host, Some(port));
            let ends = [first, second].map(|child| child.wait_with_output().unwrap());
            let said = ends.each_ref().map(|end| String::from_utf8_lossy(&end.stderr)).concat();
            assert!(ends.iter().all(|end| end.status.success()), "{case}: {said}");
            assert!(said.contains(&format!("mode {mode}\n")), "{case}: {said}");
            for (sent, received) in [("C.in", "Immring.out"), ("Immring.in", "C.out")] {
                let [sent, received] = [sent, received].map(|name| fs::read(directory.join(name)));
                assert!(sent.unwrap() == received.unwrap(), "{case}: the bytes differ");
            }
        }
    }
}

impl Program {
    /// Connects to `port`, or without one listens on any.
    fn start(self, directory: &Path, notify: &str, host: &str, port: Option<u16>) -> Child {
        let [input, output] = ["in", "out"].map(|end| directory.join(format!("{self:?}.{end}")));
        let (listens, port) = (port.is_none(), port.unwrap_or(0).to_string());
        let mut command = Command::new("timeout");
        command.arg("120").stderr(Stdio::piped());
        match self {
            Self::C => command
                .arg(directory.join("peer"))
                .args([if listens { "listen" } else { "connect" }, host, &port, notify])
                .args([input, output]),
            Self::Immring => command
                .arg(std::env::var_os("IMMRING_BIN").expect("IMMRING_BIN is not set"))
                .args(["pipe", "--notify", notify])
                .args(listens.then_some("--listen"))
                .arg(format!("{host}:{port}"))
                .stdin(File::open(input).unwrap())
                .stdout(File::create(output).unwrap()),
        };
        command.spawn().unwrap()
    }
}

fn announced_port(listener: &mut Child) -> u16 {
    let mut line = String::new();
    let stderr: &mut dyn Read = listener.stderr.as_mut().unwrap();
    BufReader::with_capacity(1, stderr).read_line(&mut line).unwrap();
    let port = line.strip_prefix("listening on ").and_then(|at| at.trim().rsplit_once(':'));
    port.unwrap_or_else(|| panic!("the listener said: {line}")).1.parse().unwrap()
}
