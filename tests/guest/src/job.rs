//! Commands running in a guest, and the port that they share.

use std::collections::HashMap;
use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Output};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;
use std::{fmt, mem, thread};

use anyhow::{Context, Result, bail};

use crate::wire::{self, Frame, Kind};

/// The error of a wait that ran out of time.
#[derive(Debug)]
pub struct TimedOut(pub Duration);

impl fmt::Display for TimedOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "timed out after {:?}", self.0)
    }
}

impl std::error::Error for TimedOut {}

/// Where a job's output goes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Route {
    #[default]
    Collect,
    /// To this process's stdout and stderr, as it arrives.
    Forward,
}

#[derive(Debug, Default)]
struct Progress {
    route: Route,
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    stdin_busy: bool,
    status: Option<ExitStatus>,
}

#[derive(Debug, Default)]
struct State {
    ready: bool,
    closed: bool,
    last_id: u32,
    jobs: HashMap<u32, Progress>,
}

/// The host's end of the serial port to the agent.
#[derive(Debug)]
pub(crate) struct Port {
    socket: Mutex<UnixStream>,
    state: Mutex<State>,
    changed: Condvar,
}

impl Port {
    pub(crate) fn open(socket: UnixStream) -> Result<Arc<Self>> {
        let mut frames = BufReader::new(socket.try_clone()?);
        let (state, changed) = Default::default();
        let port = Arc::new(Self { socket: Mutex::new(socket), state, changed });
        let reader = Arc::clone(&port);
        thread::spawn(move || {
            while let Ok(frame) = wire::read(&mut frames) {
                reader.receive(frame);
                reader.changed.notify_all();
            }
            reader.state().closed = true;
            reader.changed.notify_all();
        });
        Ok(port)
    }

    pub(crate) fn wait_until_ready(&self, timeout: Duration) -> Result<()> {
        self.wait(timeout, |state| state.ready.then_some(()))
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.state().closed
    }

    pub(crate) fn spawn(self: &Arc<Self>, name: String, body: &[u8], route: Route) -> Result<Job> {
        let mut state = self.state();
        state.last_id += 1;
        let id = state.last_id;
        state.jobs.insert(id, Progress { route, ..Progress::default() });
        drop(state);
        self.send(Kind::Spawn, id, body).context("the guest has stopped")?;
        let stdin = Some(Stdin { port: Arc::clone(self), id });
        Ok(Job { port: Arc::clone(self), id, name, stdin })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn send(&self, kind: Kind, job: u32, body: &[u8]) -> io::Result<()> {
        wire::write(&*self.socket.lock().unwrap(), kind, job, body)
    }

    fn receive(&self, Frame { kind, job: id, body }: Frame) {
        let mut state = self.state();
        state.ready |= kind == Kind::Ready;
        let Some(job) = state.jobs.get_mut(&id) else { return };
        match kind {
            Kind::Stdout | Kind::Stderr if job.route == Route::Forward => {
                drop(state);
                let written = match kind {
                    Kind::Stdout => io::stdout().write_all(&body).and(io::stdout().flush()),
                    _ => io::stderr().write_all(&body),
                };
                if written.is_err() {
                    let _ = self.send(Kind::Signal, id, &[libc::SIGPIPE as u8]);
                }
            }
            Kind::Stdout => job.stdout.extend(body),
            Kind::Stderr => job.stderr.extend(body),
            Kind::StdinTaken => job.stdin_busy = false,
            Kind::Exit => {
                job.status = body.try_into().ok().map(i32::from_le_bytes).map(ExitStatus::from_raw);
            }
            Kind::Ready | Kind::Spawn | Kind::Stdin | Kind::Signal => {}
        }
    }

    fn wait<T>(&self, timeout: Duration, look: impl Fn(&mut State) -> Option<T>) -> Result<T> {
        let mut found = None;
        let waiting = |state: &mut State| {
            found = look(state);
            found.is_none() && !state.closed
        };
        let (state, _) = self.changed.wait_timeout_while(self.state(), timeout, waiting).unwrap();
        match found {
            Some(found) => Ok(found),
            None if state.closed => bail!("the guest has stopped"),
            None => bail!(TimedOut(timeout)),
        }
    }
}

/// A command running in a guest. Dropping it kills its process group, and so does its exit.
#[derive(Debug)]
pub struct Job {
    port: Arc<Port>,
    id: u32,
    name: String,
    stdin: Option<Stdin>,
}

impl Job {
    /// Takes the command's input. Unless taken, it stays open and silent until [`Job::wait`].
    pub fn take_stdin(&mut self) -> Option<Stdin> {
        self.stdin.take()
    }

    /// Sends a signal to the command's process group.
    pub fn signal(&self, signal: i32) -> Result<()> {
        Ok(self.port.send(Kind::Signal, self.id, &[signal.try_into()?])?)
    }

    /// Whether the command has yet to exit.
    pub fn is_running(&self) -> bool {
        let state = self.port.state();
        !state.closed && state.jobs[&self.id].status.is_none()
    }

    /// Waits until the command has printed `text` on stdout or stderr.
    pub fn wait_for(&self, text: &str, timeout: Duration) -> Result<()> {
        let printed = self.watch(timeout, |job| {
            let holds = |bytes| String::from_utf8_lossy(bytes).contains(text);
            let printed = holds(&job.stderr) || holds(&job.stdout);
            (printed || job.status.is_some()).then_some(printed)
        })?;
        anyhow::ensure!(printed, "{} exited without printing {text:?}", self.describe());
        Ok(())
    }

    /// Waits for the command to exit. The error is [`TimedOut`] if it does not.
    pub fn wait(mut self, timeout: Duration) -> Result<Output> {
        self.stdin = None;
        self.watch(timeout, |job| {
            let status = job.status?;
            let (stdout, stderr) = (mem::take(&mut job.stdout), mem::take(&mut job.stderr));
            Some(Output { status, stdout, stderr })
        })
    }

    fn watch<T>(&self, timeout: Duration, look: impl Fn(&mut Progress) -> Option<T>) -> Result<T> {
        let found = self.port.wait(timeout, |state| look(state.jobs.get_mut(&self.id)?));
        found.with_context(|| self.describe())
    }

    fn describe(&self) -> String {
        match String::from_utf8_lossy(&self.port.state().jobs[&self.id].stderr).trim() {
            "" => format!("`{}`", self.name),
            stderr => format!("`{}` (stderr: {stderr})", self.name),
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.is_running() {
            let _ = self.signal(libc::SIGKILL);
        }
        self.port.state().jobs.remove(&self.id);
        self.port.changed.notify_all();
    }
}

/// A job's input. Dropping it ends the input.
#[derive(Debug)]
pub struct Stdin {
    port: Arc<Port>,
    id: u32,
}

impl Write for Stdin {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(256 << 10)];
        if chunk.is_empty() {
            return Ok(0);
        }
        let open = self.port.wait(Duration::MAX, |state| match state.jobs.get_mut(&self.id) {
            Some(job) if job.status.is_none() => {
                (!mem::replace(&mut job.stdin_busy, true)).then_some(true)
            }
            _ => Some(false),
        });
        if !open.unwrap_or(false) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        self.port.send(Kind::Stdin, self.id, chunk).map(|()| chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Stdin {
    fn drop(&mut self) {
        let _ = self.port.send(Kind::Stdin, self.id, &[]);
    }
}
