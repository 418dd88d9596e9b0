//! Boots the firmware that has no RDMA NIC, and sends it one client after another.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use immring_guest::tool;

use super::toolchain::Toolchain;
use super::{RISCV, virt};
use crate::cargo;

const VOLUME: usize = 8 << 20;
/// For everything. QEMU is then stopped, which ends whatever waits for it.
const PATIENCE: Duration = Duration::from_secs(240);
/// Longer than the firmware lets a peer be silent.
const IDLE: Duration = Duration::from_secs(6);
/// MPA's request, and then a WRITE of one word with a key that nobody has.
const BAD_WRITE: &[u8] =
    b"MPA ID Req Frame\0\x01\0\0\0\x12\xc1\x40\0\0\0\x63\0\0\0\0\0\0\0\0word\0\0\0\0";

const EXPECTED: &str = "\
INFO listening on port 7471
INFO closed after 8388608 bytes
WARN dropped a client: Opening(Stranger)
WARN dropped a client: Breach(Write(Key))
WARN dropped a client: Closed
WARN dropped a client: Link(PeerTimeout)
INFO closed after 100000 bytes
WARN dropped a client: Link(PeerTimeout)
INFO closed after 8 bytes
WARN dropped a client: Opening(Stranger)
";

pub(super) fn run(toolchain: &Toolchain) -> Result<usize> {
    let program = toolchain.build("examples/firmware-tcp", "immring-firmware-tcp", RISCV, "")?;
    let immring = cargo::immring()?.context("the `immring` command was not built")?;
    let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
    let log = program.with_extension("log");
    fs::write(&log, "")?;

    let mut qemu = virt::qemu(&program, RISCV);
    qemu.args(["-netdev", &format!("user,id=net,restrict=on,hostfwd=tcp:{address}-:7471")]);
    qemu.args(["-device", "virtio-net-device,netdev=net", "-monitor", "stdio"]);
    let mut qemu = Process::start(&mut qemu)?;
    // Once the firmware has spoken, the port is QEMU's.
    let start = Instant::now();
    while fs::metadata(&log)?.len() == 0 {
        ensure!(qemu.0.try_wait()?.is_none() && start.elapsed() < PATIENCE, "it did not boot");
        thread::sleep(Duration::from_millis(20));
    }

    let (done, watched) = mpsc::channel::<()>();
    let served = thread::scope(|scope| {
        let qemu = &mut qemu;
        scope.spawn(move || {
            if watched.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
                _ = qemu.0.kill();
            }
        });
        let served = Service { immring: &immring, address }.visit();
        drop(done);
        served
    });
    let footprint = footprint(&program, qemu);
    let text = virt::log(&program)?;
    print!("{text}");
    served?;
    ensure!(text == EXPECTED, "the log should be:\n{EXPECTED}");
    println!("{}", footprint?);
    Ok(1)
}

struct Service<'a> {
    immring: &'a Path,
    address: SocketAddr,
}

impl Service<'_> {
    fn visit(&self) -> Result<()> {
        let counting: Vec<u8> = (0..VOLUME as u32 / 4).flat_map(u32::to_be_bytes).collect();
        self.client(&[])?.finish(&counting).context("the first client")?;

        let answer = self.answer_to(b"GET / HTTP/1.1\r\n\r\n")?;
        ensure!(answer.is_empty(), "a stranger was answered");
        let answer = self.answer_to(BAD_WRITE)?;
        ensure!(answer.starts_with(b"MPA ID Rep Frame") && answer.len() > 20, "no Terminate came");

        let mut killed = self.client(&[])?;
        killed.echo(b"half")?;
        drop(killed);

        // Each of these two holds the firmware until that gives up, with the next client waiting.
        let _silent = TcpStream::connect(self.address)?;
        let small = self.client(&["--notify", "send", "--ring-size", "4KiB"])?;
        small.finish(&counting[..100_000]).context("the client behind a silent one")?;
        let mut stopped = self.client(&[])?;
        stopped.echo(b"half")?;
        // SAFETY: `kill` takes no pointer, and the child has not been waited for.
        unsafe { libc::kill(stopped.0.id().try_into()?, libc::SIGSTOP) };

        let mut idle = self.client(&[])?;
        idle.echo(b"idle").context("the client behind a stopped one")?;
        thread::sleep(IDLE);
        idle.finish(b"live").context("the idle client")?;
        // The firmware logs a client before it hangs up, so this completes the log.
        self.answer_to(b"bye").map(drop)
    }

    fn client(&self, flags: &[&str]) -> Result<Process> {
        let mut pipe = Command::new(self.immring);
        pipe.args(["pipe", "--transport", "tcp", "--connect-timeout", "60"]).args(flags);
        Process::start(pipe.arg(self.address.to_string()))
    }

    /// All that the firmware sends before it hangs up.
    fn answer_to(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let (mut stream, mut answer) = (TcpStream::connect(self.address)?, Vec::new());
        stream.write_all(bytes)?;
        stream.read_to_end(&mut answer)?;
        Ok(answer)
    }
}

/// Killed when it is dropped.
struct Process(Child);

impl Process {
    fn start(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        child.map(Self).with_context(|| format!("cannot run `{}`", tool::show(command)))
    }

    fn echo(&mut self, bytes: &[u8; 4]) -> Result<()> {
        let mut echoed = [0; 4];
        self.0.stdin.as_mut().context("no stdin")?.write_all(bytes)?;
        self.0.stdout.as_mut().context("no stdout")?.read_exact(&mut echoed)?;
        ensure!(echoed == *bytes, "the echo differs");
        Ok(())
    }

    /// Ends its input with `bytes`, and returns the rest of its output.
    fn last_words(mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        let (mut stdin, mut output) = (self.0.stdin.take().context("no stdin")?, Vec::new());
        let stdout = self.0.stdout.as_mut().context("no stdout")?;
        thread::scope(|scope| {
            // A failed write shows in the status.
            scope.spawn(move || stdin.write_all(bytes));
            stdout.read_to_end(&mut output)
        })?;
        let status = self.0.wait()?;
        ensure!(status.success(), "it failed ({status})");
        Ok(output)
    }

    fn finish(self, bytes: &[u8]) -> Result<()> {
        let echoed = self.last_words(bytes)?;
        ensure!(
            echoed == bytes,
            "{} bytes came back for {}, and differ",
            echoed.len(),
            bytes.len()
        );
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Switches the board off. Its stack started as zeros, so what is no longer zero has been used.
fn footprint(program: &Path, qemu: Process) -> Result<String> {
    let sections = tool::read(Command::new("riscv64-linux-gnu-size").arg("-A").arg(program))?;
    let section = |name: &str| -> [usize; 2] {
        let line = sections.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        let mut numbers = line.unwrap_or_default().split_whitespace().flat_map(str::parse);
        [(); 2].map(|()| numbers.next().unwrap_or(0))
    };
    let ([len, bottom], dump) = (section(".stack"), program.with_extension("stack"));
    qemu.last_words(format!("pmemsave {bottom} {len} {dump:?}\nquit\n").as_bytes())?;
    let unused = fs::read(dump)?.iter().position(|&byte| byte != 0).context("no stack was used")?;
    Ok(format!(
        "code and constants: {} bytes; static RAM: {}; stack: {}",
        section(".text")[0] + section(".rodata")[0],
        section(".data")[0] + section(".bss")[0],
        len - unused
    ))
}
