//! Finding out whether connecting works, by running `immring pipe` at both ends.
//!
//! Each end is a process, because the limits on locked memory and descriptors are a process's own.
//! One that gets stuck can be ended, too.

use std::env;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};

/// How long a listener has to give its reason for turning the other end away.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Connects two ends on `ip`, and closes them. The error is the library's own.
pub(super) fn connect(ip: IpAddr, flags: &[&str], timeout: Duration) -> Result<()> {
    let deadline = Instant::now() + timeout;
    let handshake = (timeout / 2).as_secs_f64().to_string();
    let flags = [flags, &["--transport", "rdma", "--connect-timeout", &handshake]].concat();
    let mut listener = End::start(&["--listen", &SocketAddr::new(ip, 0).to_string()], &flags)?;
    let address = loop {
        let Some(line) = listener.line(deadline)? else { return Err(listener.failure()) };
        if let Some(address) = line.strip_prefix("listening on ") {
            break address.to_owned();
        }
    };
    match End::start(&[&address], &flags)?.finish(deadline) {
        Ok(()) => listener.finish(deadline),
        Err(error) => {
            _ = listener.finish(Instant::now() + LAST_WORDS);
            match &listener.cause {
                Some(cause) => bail!("{error}. The listener says: {cause}"),
                None => Err(error),
            }
        }
    }
}

/// Dropping it ends the process.
struct End {
    child: Child,
    cause: Option<String>,
}

impl End {
    fn start(words: &[&str], flags: &[&str]) -> Result<Self> {
        // This link works even for a user who cannot reach the file. A sandbox may lack it.
        let program = Some(PathBuf::from("/proc/self/exe")).filter(|link| link.exists());
        let program = program.or_else(|| env::args_os().next().map(PathBuf::from));
        let mut command = Command::new(program.unwrap_or_default());
        command.arg("pipe").args(words).args(flags);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        Ok(Self { child: command.spawn().context("cannot start a process")?, cause: None })
    }

    /// The next line on its stderr, or `None` at the end.
    fn line(&mut self, deadline: Instant) -> Result<Option<String>> {
        let stderr = self.child.stderr.as_mut().expect("it is piped");
        let (mut line, mut byte) = (Vec::new(), [0]);
        while byte != *b"\n" {
            let left = deadline.saturating_duration_since(Instant::now()).try_into()?;
            let ready = poll(&mut [PollFd::new(stderr, PollFlags::IN)], Some(&left))?;
            ensure!(ready > 0, "an end got stuck");
            if stderr.read(&mut byte)? == 0 {
                return Ok(None);
            }
            line.extend(byte);
        }
        let line = String::from_utf8_lossy(&line).trim().to_owned();
        if let Some(cause) = line.strip_prefix("immring: ").or(line.strip_prefix("ignored: ")) {
            self.cause = Some(cause.into());
        }
        Ok(Some(line))
    }

    fn finish(&mut self, deadline: Instant) -> Result<()> {
        while self.line(deadline)?.is_some() {}
        if self.child.wait()?.success() { Ok(()) } else { Err(self.failure()) }
    }

    fn failure(&mut self) -> anyhow::Error {
        let status = self.child.wait().map_or_else(|it| it.to_string(), |it| it.to_string());
        anyhow::Error::msg(self.cause.clone().unwrap_or(format!("an end failed, with {status}")))
    }
}

impl Drop for End {
    /// It does not wait, since a driver may hold the process for ever.
    fn drop(&mut self) {
        _ = self.child.kill();
    }
}
