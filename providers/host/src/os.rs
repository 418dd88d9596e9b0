//! The descriptors that waiting is built from.

#![forbid(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Wake;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};
use rustix::io::Errno;
use rustix::time::{self, ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use crate::{Error, Result};

/// Many descriptors behind one, which is readable while any of them is.
#[derive(Debug)]
pub(crate) struct Poller(OwnedFd);

impl Poller {
    pub(crate) fn new() -> Result<Self> {
        epoll::create(epoll::CreateFlags::CLOEXEC)
            .map(Self)
            .map_err(|errno| Error::os("create an epoll descriptor", errno))
    }

    pub(crate) fn add(&self, fd: impl AsFd, key: u64) -> Result<()> {
        epoll::add(&self.0, fd, epoll::EventData::new_u64(key), epoll::EventFlags::IN)
            .map_err(|errno| Error::os("watch a descriptor", errno))
    }

    /// Closing is not enough: a forked child may still hold the descriptor open.
    pub(crate) fn remove(&self, fd: impl AsFd) {
        // It fails only if the descriptor is not there.
        _ = epoll::delete(&self.0, fd);
    }

    /// The keys of up to `N` readable descriptors, waiting for the first until `deadline`.
    pub(crate) fn wait<const N: usize>(
        &self,
        deadline: Deadline,
    ) -> Result<impl Iterator<Item = u64> + use<N>> {
        let mut events = [epoll::Event {
            flags: epoll::EventFlags::empty(),
            data: epoll::EventData::new_u64(0),
        }; N];
        let count = match epoll::wait(&self.0, &mut events, deadline.remaining().as_ref()) {
            Ok(count) => count,
            Err(Errno::INTR) => 0,
            Err(errno) => return Err(Error::os("wait for events", errno)),
        };
        Ok(events.into_iter().take(count).map(|event| event.data.u64()))
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Returns when `fd` is readable, at the deadline, or after a signal.
pub(crate) fn wait_readable(fd: impl AsFd, deadline: Deadline) -> Result<()> {
    wait_for(fd, PollFlags::IN, deadline).map_err(|cause| Error::os("wait for events", cause))
}

pub(crate) fn wait_writable(fd: impl AsFd) -> io::Result<()> {
    wait_for(fd, PollFlags::OUT, Deadline::Never)
}

fn wait_for(fd: impl AsFd, readiness: PollFlags, deadline: Deadline) -> io::Result<()> {
    match poll(&mut [PollFd::new(&fd, readiness)], deadline.remaining().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Deadline {
    Now,
    At(Instant),
    Never,
}

impl Deadline {
    pub(crate) fn after(timeout: Option<Duration>) -> Self {
        timeout
            .and_then(|timeout| Instant::now().checked_add(timeout))
            .map_or(Self::Never, Self::At)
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

    fn remaining(self) -> Option<Timespec> {
        // Older kernels take at most 2^31 ms. Every caller waits in a loop.
        self.left().map(|left| timespec(left.min(Duration::from_secs(86_400))))
    }
}

/// Readable from each expiry until it is taken.
#[derive(Debug)]
pub(crate) struct Timer(OwnedFd);

impl Timer {
    pub(crate) fn new() -> Result<Self> {
        time::timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )
        .map(Self)
        .map_err(|errno| Error::os("create a timer", errno))
    }

    /// Expires every `period` from now on, or with `None`, never.
    pub(crate) fn repeat(&self, period: Option<Duration>) -> Result<()> {
        // A zero would stop the timer.
        let period =
            timespec(period.map_or(Duration::ZERO, |period| period.max(Duration::from_millis(1))));
        time::timerfd_settime(
            &self.0,
            TimerfdTimerFlags::empty(),
            &Itimerspec { it_interval: period, it_value: period },
        )
        .map(drop)
        .map_err(|errno| Error::os("set a timer", errno))
    }

    /// Whether it has expired since the last call, however often.
    pub(crate) fn take(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Readable from when any thread rings it until it is cleared.
#[derive(Debug)]
pub(crate) struct Bell(OwnedFd);

impl Bell {
    pub(crate) fn new() -> Result<Arc<Self>> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(|fd| Arc::new(Self(fd)))
            .map_err(|errno| Error::os("create an event descriptor", errno))
    }

    pub(crate) fn ring(&self) {
        // It fails only if the count is full, and then it is readable already.
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(crate) fn clear(&self) {
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A number that changes every few milliseconds, and costs a few loads to read.
pub(crate) fn coarse_time() -> i64 {
    let now = time::clock_gettime(ClockId::MonotonicCoarse);
    now.tv_sec << 30 | now.tv_nsec
}

/// No lock of this crate is held while the application's code runs, so poison means nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn timespec(duration: Duration) -> Timespec {
    Timespec {
        tv_sec: duration.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: duration.subsec_nanos() as _,
    }
}
