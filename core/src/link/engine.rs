//! A link's parts, behind `&mut`. The neighbouring modules each add one job to [`Engine`].

use super::fast::FastLimits;
use crate::error::{Error, Violation};
use crate::flow::{Phase, State};
use crate::memory::Areas;
use crate::provider::{CompletionQueue, QueuePair, Status};
use crate::stats::Stats;
use crate::terms::Terms;
use crate::transfer::Bulk;

/// All of a link that needs no provider: enough to commit a slot and to release a message.
#[derive(Debug)]
pub(crate) struct Endpoint {
    pub(crate) state: State,
    pub(crate) terms: Terms,
    pub(crate) areas: Areas,
    pub(crate) queue_id: u32,
    pub(crate) stats: Stats,
    /// How often completions of requests have shown that the peer's device is there.
    pub(crate) answers: u64,
    pub(crate) fast_limits: FastLimits,
}

#[derive(Debug)]
pub(super) struct Engine<Q, C, T> {
    pub(super) end: Endpoint,
    pub(super) qp: Q,
    pub(super) cq: C,
    pub(super) bulk: T,
}

impl Endpoint {
    #[inline(always)]
    pub(super) fn is(&self, any_of: Phase) -> bool {
        self.state.phase.intersects(any_of)
    }

    /// Keeps the first cause. A flush is only a symptom, and may be reported ahead of its cause.
    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        self.state.phase.insert(Phase::FAILED);
        if matches!(self.state.failure, None | Some(Error::Device(Status::Flushed))) {
            self.state.failure = Some(error);
        }
    }

    #[cold]
    pub(super) fn distrust(&mut self, violation: Violation) {
        self.state.phase.insert(Phase::DISTRUSTED);
        self.fail(Error::Protocol(violation));
    }

    /// Why an operation cannot go on: the link's failure, or else the need to wait.
    #[inline]
    pub(super) fn obstacle(&self) -> Error {
        self.state.failure.unwrap_or(Error::WouldBlock)
    }

    /// Whether each end has consumed all of the other's messages, as far as the peer can say.
    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.state.phase.contains(Phase::FIN_RECEIVED | Phase::ACK_RECEIVED)
            && !self.is(Phase::DISTRUSTED)
    }

    /// The link's failure, unless it came too late to matter.
    #[inline]
    pub(super) fn health(&self) -> Result<(), Error> {
        match self.state.failure {
            Some(error) if !self.is_closed() => Err(error),
            _ => Ok(()),
        }
    }

    pub(super) fn is_send_queue_idle(&self) -> bool {
        self.state.queue.free == self.terms.send_depth && !self.is(Phase::PROBE_DUE)
    }
}

impl<Q: QueuePair, C: CompletionQueue, T: Bulk> Engine<Q, C, T> {
    /// Takes every completion, then posts all that is due.
    #[inline(never)]
    pub(super) fn progress(&mut self) {
        self.drain();
        self.post_due();
    }

    #[inline(never)]
    pub(super) fn poll_general(&mut self) -> Result<(), Error> {
        self.drain();
        // The caller may go on to wait for `is_readable`, and never try to receive.
        if self.end.state.inbox.arrived == 0 {
            self.unblock_peer();
        }
        self.post_due();
        self.end.health()
    }

    /// Posts all that is due, and looks at completions only if that takes more credits or slots.
    #[inline(never)]
    pub(super) fn flush_general(&mut self) -> Result<(), Error> {
        self.post_due();
        if self.has_due() {
            self.drain();
            if self.flush_fast() {
                return Ok(());
            }
            self.post_due();
        }
        self.end.health()?;
        if self.has_due() { Err(Error::WouldBlock) } else { Ok(()) }
    }

    pub(super) fn shutdown(&mut self) -> Result<(), Error> {
        if self.end.is(Phase::RESERVED) {
            return Err(Error::Reserved);
        }
        self.end.state.phase.insert(Phase::SHUTDOWN);
        self.post_due();
        Ok(())
    }

    pub(super) fn deliver_fin(&mut self) -> Result<(), Error> {
        self.shutdown()?;
        self.progress();
        let confirmed = self.end.is(Phase::FIN_SENT) && self.end.is_send_queue_idle();
        if confirmed || self.end.is(Phase::ACK_RECEIVED) {
            Ok(())
        } else {
            Err(self.end.obstacle())
        }
    }

    pub(super) fn close(&mut self) -> Result<(), Error> {
        self.shutdown()?;
        self.progress();
        if self.end.state.inbox.is_holding() || self.has_record() {
            return Err(Error::Unread);
        }
        let confirmed = self.end.is(Phase::ACK_SENT) && self.end.is_send_queue_idle();
        if self.end.is_closed() && (confirmed || self.end.is(Phase::FAILED)) {
            Ok(())
        } else {
            Err(self.end.obstacle())
        }
    }

    pub(super) fn stop(&mut self) -> Result<(), Error> {
        if !self.end.is(Phase::FAILED) {
            self.end.fail(Error::Stopped);
        }
        self.qp.stop().map_err(Error::Provider)
    }
}
