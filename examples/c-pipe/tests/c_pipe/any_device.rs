//! The C example against `immring pipe`.

use std::env;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Output, Stdio};
use std::thread;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

pub(crate) fn setting(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run `cargo xtask test`"))
}

fn c_pipe() -> Command {
    Command::new(env!("CARGO_BIN_EXE_immring-c-pipe"))
}

fn immring_pipe(args: &[&str]) -> Command {
    let mut command = Command::new(setting("IMMRING_BIN"));
    command.arg("pipe").args(args);
    command
}

/// Starts a listener, and a connector once that is ready.
fn start(mut listener: Command, mut connector: Command) -> [Child; 2] {
    for command in [&mut listener, &mut connector] {
        if env::var_os("IMMRING_TRANSPORT").is_none() {
            command.args(["--device", &setting("IMMRING_TEST_DEVICE")]);
            command.args(["--bootstrap", &setting("IMMRING_TEST_BOOTSTRAP")]);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    }
    let any_port = std::net::SocketAddr::new(setting("IMMRING_TEST_ADDR").parse().unwrap(), 0);
    let mut listener = listener.args(["--listen", &any_port.to_string()]).spawn().unwrap();
    let mut line = String::new();
    BufReader::with_capacity(1, listener.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    let address = line.trim().strip_prefix("listening on ").unwrap_or_else(|| panic!("{line}"));
    [listener, connector.arg(address).spawn().unwrap()]
}

fn finish(mut child: Child, input: &[u8]) -> Output {
    let mut stdin = child.stdin.take().unwrap();
    thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// Whether the device's provider can hand over. If not, this checks that the host says so.
fn can_hand_over() -> bool {
    let device = env::var("IMMRING_TRANSPORT").unwrap_or_else(|_| setting("IMMRING_TEST_DEVICE"));
    if device.starts_with("mlx5") || device.starts_with("rxe") {
        return true;
    }
    let [peer, example] = start(immring_pipe(&[]), c_pipe());
    let example = finish(example, b"");
    assert!(!example.status.success() && !finish(peer, b"").status.success());
    assert!(stderr(&example).contains("cannot hand the channel over"), "{}", stderr(&example));
    false
}

fn exchange(listener: Command, connector: Command, len: usize) {
    let inputs = [1, 2].map(|seed| {
        let mut bytes = vec![0; len];
        SmallRng::seed_from_u64(seed).fill(&mut bytes[..]);
        bytes
    });
    let [listener, connector] = start(listener, connector);
    let (first, second) = thread::scope(|scope| {
        let first = scope.spawn(|| finish(listener, &inputs[0]));
        let second = finish(connector, &inputs[1]);
        (first.join().unwrap(), second)
    });
    let errors = stderr(&first) + &stderr(&second);
    assert!(first.status.success() && second.status.success(), "{errors}");
    assert!(first.stdout == inputs[1] && second.stdout == inputs[0], "the bytes differ");
}

#[test]
#[ignore = "needs a device or a transport: run `cargo xtask test`"]
fn bytes_go_both_ways_exactly() {
    if can_hand_over() {
        exchange(immring_pipe(&[]), c_pipe(), 2 << 20);
        exchange(c_pipe(), immring_pipe(&["--notify", "send", "--ring-size", "4KiB"]), 128 << 10);
        exchange(immring_pipe(&[]), c_pipe(), 0);
    }
}

#[test]
#[ignore = "needs a device or a transport: run `cargo xtask test`"]
fn a_killed_peer_is_no_clean_end() {
    if can_hand_over() {
        let [mut peer, mut example] = start(immring_pipe(&[]), c_pipe());
        peer.stdin.as_mut().unwrap().write_all(b"half").unwrap();
        let mut delivered = [0; 4];
        example.stdout.as_mut().unwrap().read_exact(&mut delivered).unwrap();
        assert_eq!(&delivered, b"half");
        peer.kill().and_then(|()| peer.wait()).unwrap();

        let _still_open = example.stdin.take();
        let example = example.wait_with_output().unwrap();
        assert!(!example.status.success());
        assert!(stderr(&example).contains("pipe.c: cannot receive"), "{}", stderr(&example));
    }
}
