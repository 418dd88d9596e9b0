//! The send side of a queue pair: issues WQEs, retries them and completes them in order.

mod issue;
mod response;
mod retire;

use crate::wqe::Wqe;
use crate::{Host, Qp, State, Violation, syndrome};

/// Block counters, in ring order: `freed`, `oldest`, `accepted`, `next`, `posted`.
#[derive(Debug, Default)]
pub(crate) struct Requester {
    /// The driver has been told, by a completion, that slots before this are free.
    freed: u16,
    /// The first WQE that is not finished.
    oldest: u16,
    /// The first WQE that the responder has not accepted.
    accepted: u16,
    /// The WQE to issue, and how much of its payload has gone.
    next: u16,
    next_offset: u32,
    /// The doorbell record, as last read.
    pub(crate) posted: u16,
    /// Message numbers of `accepted` and `next`.
    accepted_sequence: u32,
    next_sequence: u32,
    attempt: u32,
    /// The end of the last READ or atomic issued, until it finishes.
    reads_end: Option<u16>,
    /// Progress of the oldest WQE's returned data.
    called_for: u32,
    arrived: u32,
    short_result: Option<[u8; 64]>,
    /// A WQE that fails once those before it have finished.
    failure: Option<(u16, u8)>,
    pub(crate) injected: Option<u8>,
    retries: u8,
    rnr_retries: u8,
    /// Set after a setback: when to go on.
    resume_at: Option<u64>,
}

impl Requester {
    pub(crate) fn after_reset(&self) -> Self {
        Self { attempt: self.attempt.wrapping_add(1), ..Self::default() }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.oldest == self.posted
    }

    /// Whether it waits for the responder.
    pub(crate) fn in_flight(&self) -> bool {
        self.next != self.oldest || self.next_offset > 0
    }
}

impl Qp {
    /// Reads the doorbell record.
    pub(crate) fn notice_sends(&mut self, host: &mut dyn Host) {
        let (record, state) = (self.send_record(), self.state());
        let sq = &mut self.requester;
        if record == sq.posted {
            return;
        }
        let (held, known) = (record.wrapping_sub(sq.freed), sq.posted.wrapping_sub(sq.freed));
        sq.posted = record;
        let violation = if held < known || u32::from(held) > self.config.send_blocks {
            Violation::SendQueueOverrun
        } else if matches!(state, State::Init | State::ReadyToReceive) {
            Violation::SendBeforeReady
        } else {
            return;
        };
        host.violation(violation, self.number);
        // The ring cannot be trusted, so not even flush errors come from it.
        (sq.freed, sq.oldest) = (record, record);
        self.attributes.state = State::Error;
    }

    /// Whether it may issue requests in this step.
    pub(crate) fn resume(&mut self, host: &dyn Host) -> bool {
        let sq = &mut self.requester;
        sq.resume_at = sq.resume_at.filter(|&time| host.now().is_some_and(|now| now < time));
        sq.resume_at.is_none()
    }

    fn decode(&self, index: u16) -> Result<Wqe, Violation> {
        Wqe::decode(self.raw_wqe(index), self.requester.posted, self.number, &self.config)
    }

    fn end_of(&self, index: u16) -> u16 {
        index.wrapping_add(self.raw_wqe(index).blocks(self.requester.posted))
    }

    fn fail(&mut self, index: u16, syndrome: u8) {
        let sq = &mut self.requester;
        let distance = |index: u16| index.wrapping_sub(sq.oldest);
        if sq.failure.is_none_or(|(other, _)| distance(index) < distance(other)) {
            sq.failure = Some((index, syndrome));
        }
    }

    fn reject(&mut self, index: u16, violation: Violation, host: &mut dyn Host) {
        use Violation::*;
        host.violation(violation, self.number);
        let syndrome = match violation {
            UnknownKey | WrongProtectionDomain | AccessDenied | OutOfBounds => {
                syndrome::LOCAL_PROTECTION
            }
            WrongLength | EmptySegment => syndrome::LOCAL_LENGTH,
            _ => syndrome::LOCAL_QP_OPERATION,
        };
        self.fail(index, syndrome);
    }

    fn failed_by(&self, index: u16) -> bool {
        let sq = &self.requester;
        let distance = |index: u16| index.wrapping_sub(sq.oldest);
        sq.failure.is_some_and(|(failed, _)| distance(failed) <= distance(index))
    }
}
