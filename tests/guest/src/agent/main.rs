//! Runs inside the guest: starts the host's commands and relays their input and output.
//!
//! Bare `rustc` builds it into the image, so it uses the standard library alone.

mod wire;

use std::collections::HashMap;
use std::ffi::{OsStr, c_int, c_short, c_ulong};
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, mpsc};
use std::thread;

use wire::Kind;

const POLLIN: c_short = 1;
const SIGKILL: c_int = 9;
/// The most that a pipe can hold, so that one read empties it.
const PIPE_MAX: usize = 1 << 20;

#[repr(C)]
struct PollFd {
    fd: c_int,
    events: c_short,
    revents: c_short,
}

unsafe extern "C" {
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
    fn poll(fds: *mut PollFd, count: c_ulong, timeout_ms: c_int) -> c_int;
}

struct Host(Mutex<File>);

impl Host {
    fn send(&self, kind: Kind, job: u32, body: &[u8]) {
        wire::write(&*self.0.lock().unwrap(), kind, job, body).expect("the host has gone");
    }
}

struct Job {
    group: c_int,
    stdin: mpsc::Sender<Vec<u8>>,
}

fn main() -> io::Result<()> {
    let path = std::env::args_os().nth(1).ok_or(io::Error::other("usage: agent PORT"))?;
    let port = File::options().read(true).write(true).open(path)?;
    let host = &*Box::leak(Box::new(Host(Mutex::new(port.try_clone()?))));
    let mut port = BufReader::new(port);
    let mut jobs = HashMap::new();
    host.send(Kind::Ready, 0, &[]);
    loop {
        let frame = wire::read(&mut port)?;
        match (frame.kind, jobs.get(&frame.job)) {
            (Kind::Spawn, _) => {
                jobs.extend(start(host, frame.job, &frame.body).map(|job| (frame.job, job)));
            }
            (Kind::Stdin, Some(job)) => drop(job.stdin.send(frame.body)),
            (Kind::Signal, Some(job)) => drop(kill(-job.group, frame.body[0].into())),
            _ => {}
        }
    }
}

fn start(host: &'static Host, id: u32, description: &[u8]) -> Option<Job> {
    let mut command = parse(description)?;
    command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            let program = command.get_program().display();
            host.send(Kind::Stderr, id, format!("cannot run {program}: {error}\n").as_bytes());
            let code: i32 = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
            host.send(Kind::Exit, id, &(code << 8).to_le_bytes());
            return None;
        }
    };
    let (stdin, chunks) = mpsc::channel();
    let (group, pipe) = (child.id() as c_int, child.stdin.take()?);
    thread::spawn(move || feed(host, id, pipe, chunks));
    thread::spawn(move || supervise(host, id, child));
    Some(Job { group, stdin })
}

fn parse(description: &[u8]) -> Option<Command> {
    let mut fields = description.split(|&byte| byte == 0);
    let directory = fields.next()?;
    let variables: Vec<_> = fields.by_ref().take_while(|field| !field.is_empty()).collect();
    let mut command = Command::new(OsStr::from_bytes(fields.next()?));
    command.args(fields.map(OsStr::from_bytes)).current_dir(OsStr::from_bytes(directory));
    for variable in variables {
        let mut parts = variable.splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        command.env(parts.next()?, parts.next()?);
    }
    Some(command)
}

fn feed(host: &Host, id: u32, mut pipe: ChildStdin, chunks: mpsc::Receiver<Vec<u8>>) {
    for chunk in chunks {
        if chunk.is_empty() || pipe.write_all(&chunk).is_err() {
            return;
        }
        host.send(Kind::StdinTaken, id, &[]);
    }
}

fn supervise(host: &Host, id: u32, mut child: Child) {
    let (stdout, stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
    let exited = AtomicBool::new(false);
    let status = thread::scope(|scope| {
        scope.spawn(|| relay(host, Kind::Stdout, id, stdout, &exited));
        scope.spawn(|| relay(host, Kind::Stderr, id, stderr, &exited));
        let status = child.wait().expect("the child is ours to wait for");
        kill(-(child.id() as c_int), SIGKILL);
        exited.store(true, Ordering::Release);
        status
    });
    host.send(Kind::Exit, id, &status.into_raw().to_le_bytes());
}

/// Stops once the job has exited and the pipe is empty: a daemon may keep it open for ever.
fn relay(host: &Host, kind: Kind, id: u32, mut pipe: impl Read + AsRawFd, exited: &AtomicBool) {
    let mut buffer = vec![0; PIPE_MAX];
    loop {
        let last = exited.load(Ordering::Acquire);
        let mut fd = PollFd { fd: pipe.as_raw_fd(), events: POLLIN, revents: 0 };
        // SAFETY: `fd` is one live `struct pollfd`.
        if unsafe { poll(&mut fd, 1, if last { 0 } else { 500 }) } > 0 {
            match pipe.read(&mut buffer) {
                Ok(0) | Err(_) => return,
                Ok(len) => host.send(kind, id, &buffer[..len]),
            }
        }
        if last {
            return;
        }
    }
}
