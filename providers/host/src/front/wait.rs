//! Blocking a thread until an operation has no obstacle.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::time::Duration;

use super::spin::{Spin, Spinner, Spinning};
use crate::connection::{Attempt, Call, Obstacle};
use crate::reactor::Deadline;
use crate::{Channel, Config, Error, ErrorKind, Result};

/// How a channel's calls wait.
#[derive(Debug)]
pub(super) struct Waiting {
    spinner: Spinner,
    pub(super) send_timeout: Cell<Option<Duration>>,
    pub(super) recv_timeout: Cell<Option<Duration>>,
}

impl Waiting {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            spinner: Spinner::new(config),
            send_timeout: Cell::new(None),
            recv_timeout: Cell::new(None),
        }
    }
}

/// The clocks of one blocking call, read only once it has to wait.
#[derive(Clone, Copy, Debug)]
pub(super) struct Clocks {
    call: Call,
    /// In place of the channel's.
    timeout: Option<Option<Duration>>,
    running: Option<(Deadline, Spinning)>,
}

impl Clocks {
    /// For a stream that is dropped with bytes on their way.
    pub(super) fn for_delivery() -> Self {
        Self::with_timeout(Call::Flush, Some(Duration::from_secs(5)))
    }

    pub(super) fn with_timeout(call: Call, timeout: Option<Duration>) -> Self {
        Self { timeout: Some(timeout), ..call.into() }
    }
}

impl From<Call> for Clocks {
    #[inline(always)]
    fn from(call: Call) -> Self {
        Self { call, timeout: None, running: None }
    }
}

/// What a blocked call does before its next attempt.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pause {
    pub(super) spin: Spin,
    pub(super) deadline: Deadline,
}

impl Channel {
    /// Repeats `attempt` until it succeeds or fails.
    #[inline(always)]
    pub(super) fn block<T>(
        &self,
        clocks: impl Into<Clocks>,
        mut attempt: impl FnMut() -> Attempt<T>,
    ) -> Result<T> {
        self.connection.begin_call()?;
        let mut clocks = clocks.into();
        loop {
            match attempt() {
                Ok(value) => {
                    self.succeeded(&clocks);
                    return Ok(value);
                }
                Err(obstacle) => self.pause(obstacle, &mut clocks)?,
            }
        }
    }

    /// [`block`](Self::block), for an attempt that is inlined and may be repeated after any error.
    #[inline(always)]
    pub(super) fn block_rarely(&self, call: Call, attempt: impl Fn() -> Attempt<()>) -> Result<()> {
        if self.connection.is_undisturbed() && attempt().is_ok() {
            return Ok(());
        }
        out_of_line(move || self.block(call, attempt))
    }

    #[inline(never)]
    fn pause(&self, obstacle: Obstacle, clocks: &mut Clocks) -> Result<()> {
        let Pause { spin, deadline } = self.plan_pause(obstacle, clocks)?;
        if spin != Spin::Over {
            spin.pause(self.connection.device.needs_cpu);
        } else if !self.connection.arm()? {
            self.connection.take_events(deadline)?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn succeeded(&self, clocks: &Clocks) {
        clocks.running.iter().for_each(|(_, spinning)| self.waiting.spinner.succeeded(spinning));
    }

    /// Fails if the call is over.
    pub(super) fn plan_pause(&self, obstacle: Obstacle, clocks: &mut Clocks) -> Result<Pause> {
        let (Self { connection, waiting }, call) = (self, clocks.call);
        if obstacle == Obstacle::WouldBlock && call == Call::Receive {
            connection.check_unpinned()?;
        }
        if obstacle != Obstacle::WouldBlock || connection.inbox.is_some() {
            return Err(connection.conclude(call, obstacle));
        }
        let &mut (deadline, ref mut spinning) = clocks.running.get_or_insert_with(|| {
            let own =
                if call == Call::Receive { &waiting.recv_timeout } else { &waiting.send_timeout };
            (Deadline::after(clocks.timeout.unwrap_or(own.get())), waiting.spinner.start())
        });
        if deadline.has_passed() {
            // A caller whose timeouts are all short must learn of a dead peer too.
            connection.check_on_peer()?;
            return Err(timed_out().during(call.action()));
        }
        let spin = waiting.spinner.next(spinning);
        if spin == Spin::Long {
            connection.check_on_peer()?;
        }
        Ok(Pause { spin, deadline })
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let mut probed = false;
        if self.connection.owes_delivery() {
            _ = self.block(Clocks::for_delivery(), || self.connection.deliver(&mut probed));
        }
    }
}

pub(super) fn timed_out() -> Error {
    Error::new(ErrorKind::TimedOut, "the timeout has passed")
}

/// Keeps a slow path out of the application's code.
#[cold]
#[inline(never)]
fn out_of_line<R>(call: impl FnOnce() -> R) -> R {
    call()
}
