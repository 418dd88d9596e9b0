//! Clocks, and waiting on one descriptor.

#![forbid(unsafe_code)]

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Deadline {
    Now,
    At(Instant),
    Never,
}

impl Deadline {
    #[inline]
    pub(crate) fn after(timeout: Option<Duration>) -> Self {
        match timeout {
            Some(Duration::ZERO) => Self::Now,
            _ => {
                timeout.and_then(|it| Instant::now().checked_add(it)).map_or(Self::Never, Self::At)
            }
        }
    }

    pub(crate) fn has_passed(self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    pub(crate) fn left(self) -> Option<Duration> {
        match self {
            Self::Now => Some(Duration::ZERO),
            Self::At(instant) => Some(instant.saturating_duration_since(Instant::now())),
            Self::Never => None,
        }
    }

    /// Older kernels take at most 2^31 ms. Every caller waits in a loop.
    pub(super) fn timespec(self) -> Option<Timespec> {
        self.left()?.min(Duration::from_secs(86_400)).try_into().ok()
    }
}

/// Returns when `fd` is readable, at the deadline, or after a signal.
pub(crate) fn wait_readable(fd: impl AsFd, deadline: Deadline) -> Result<()> {
    wait_for(fd, PollFlags::IN, deadline).map_err(|cause| Error::os("wait for events", cause))
}

pub(crate) fn is_readable(fd: impl AsFd) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

pub(crate) fn wait_writable(fd: impl AsFd) -> io::Result<()> {
    wait_for(fd, PollFlags::OUT, Deadline::Never)
}

fn wait_for(fd: impl AsFd, readiness: PollFlags, deadline: Deadline) -> io::Result<()> {
    match poll(&mut [PollFd::new(&fd, readiness)], deadline.timespec().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// A number that changes every few milliseconds, and costs a few loads to read.
#[inline]
pub(crate) fn coarse_time() -> i64 {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    now.tv_sec << 30 | now.tv_nsec
}
