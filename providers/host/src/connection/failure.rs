//! Turning obstacles into errors, and ending a channel that has failed.

#![forbid(unsafe_code)]

use immring_core::provider::Status;

use super::{Attempt, Call, Connection, Obstacle};
use crate::{Error, Result};

impl Connection {
    /// Makes one attempt, for a call that does not wait.
    #[inline(always)]
    pub(crate) fn once<T>(&self, call: Call, attempt: impl FnOnce() -> Attempt<T>) -> Result<T> {
        self.begin_call()?;
        attempt().map_err(|obstacle| match obstacle {
            Obstacle::WouldBlock => self.would_block(),
            _ => self.conclude(call, obstacle),
        })
    }

    /// A caller that finds nothing to do learns of a disconnection at once, and not at the next tick.
    #[inline]
    fn would_block(&self) -> Error {
        // It may go to sleep now, and be woken for events.
        self.state.light_looks.set(0);
        let checked = if self.inbox.is_none() { self.check_on_peer() } else { Ok(()) };
        checked.err().unwrap_or(Error::WOULD_BLOCK)
    }

    /// The error with which `call` ends. If the obstacle is fatal, the channel is [cut](Self::cut).
    #[inline(never)]
    pub(crate) fn conclude(&self, call: Call, obstacle: Obstacle) -> Error {
        match obstacle {
            Obstacle::WouldBlock => Error::WOULD_BLOCK,
            _ if obstacle.is_fatal() => self.cut(obstacle).during(call.action()),
            _ => Error::from(obstacle).during(call.action()),
        }
    }

    /// Ends the channel unless it has ended, and returns the cause. It tells the peer, which might
    /// otherwise wait for as long as the application keeps the channel.
    pub(crate) fn cut(&self, mut symptom: Obstacle) -> Error {
        if let Some(first) = self.state.ended_by.get() {
            return first.duplicate();
        }
        self.link.fail(symptom);
        if symptom == Obstacle::Device(Status::Flushed) {
            // The device may know the reason behind the flush.
            _ = self.take_device_events();
            symptom = self.link.failure().unwrap_or(symptom);
        }
        let mut endpoint = self.endpoint.borrow_mut();
        endpoint.inner.is_over();
        let cause =
            endpoint.inner.explain(symptom, self.link.transfers.borrow().any_in_flight()).fatal();
        let cause = cause.with_vendor_syndrome(self.vendor_syndrome());
        // If this fails, it is tried again before any memory is given back.
        _ = self.link.stop();
        endpoint.inner.disconnect();
        drop(endpoint);
        self.subscription.wake();
        let cause = self.state.ended_by.get_or_init(|| cause);
        tracing::debug!(addresses = ?self.addresses(), %symptom, %cause, "channel failed");
        cause.duplicate()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.link.failure().is_some()
    }
}
