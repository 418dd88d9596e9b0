//! Child processes that may hang, or start others.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use immring_guest::tool::show;

static XTASK: LazyLock<PathBuf> = LazyLock::new(|| env::current_exe().expect("/proc is mounted"));
/// The process group being watched, or zero.
static GROUP: AtomicI32 = AtomicI32::new(0);

/// Call before any build: once cargo relinks this program, its path reads as deleted.
pub(crate) fn remember_xtask() {
    LazyLock::force(&XTASK);
}

/// This program, to run again in a guest or on the model.
pub(crate) fn xtask() -> Command {
    Command::new(&*XTASK)
}

pub(crate) struct Finished {
    /// `None` after a timeout.
    pub(crate) status: Option<ExitStatus>,
    pub(crate) stdout: String,
}

/// Runs `command`, showing and keeping its stdout, then kills whatever it left running.
pub(crate) fn watch(command: &mut Command, timeout: Duration) -> Result<Finished> {
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run `{}`", show(command)))?;
    GROUP.store(child.id().try_into()?, Ordering::Relaxed);
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler uses only an atomic and async-signal-safe calls.
        unsafe { libc::signal(signal, interrupted as extern "C" fn(i32) as libc::sighandler_t) };
    }
    let pipe = child.stdout.take().expect("stdout is piped");
    let stdout = thread::spawn(|| tee(pipe));

    let start = Instant::now();
    let mut status = None;
    while status.is_none() && start.elapsed() < timeout {
        thread::sleep(Duration::from_millis(20));
        status = child.try_wait()?;
    }
    kill_group();
    child.wait()?;
    Ok(Finished { status, stdout: stdout.join().expect("copying does not panic")? })
}

fn tee(mut pipe: impl Read) -> io::Result<String> {
    let (mut kept, mut buffer) = (Vec::new(), [0; 8192]);
    while let len @ 1.. = pipe.read(&mut buffer)? {
        kept.extend(&buffer[..len]);
        io::stdout().write_all(&buffer[..len])?;
        io::stdout().flush()?;
    }
    Ok(String::from_utf8_lossy(&kept).into_owned())
}

fn kill_group() {
    if let group @ 1.. = GROUP.swap(0, Ordering::Relaxed) {
        // SAFETY: `kill` takes no pointer.
        unsafe { libc::kill(-group, libc::SIGKILL) };
    }
}

/// The terminal's Ctrl-C does not reach another process group by itself.
extern "C" fn interrupted(signal: i32) {
    kill_group();
    // SAFETY: restores the default action, which then ends this process.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
