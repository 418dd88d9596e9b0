//! Reads rxe's completion ring.

use immring_core::layout::rxe::{Cqe, completed, status};
use immring_core::provider::{self, Completion, Event, Fault, Imm, Report, Status, Ticket, Work};

use crate::queue_pair::RECEIVE_ID;
use crate::ring::LiveRing;
use crate::{BadDescription, CompletionQueueDescription};

/// The system call behind a [`CompletionQueue`]. An error is an `errno`.
pub trait Alarm {
    /// Asks for one wake-up at the next completion: `REQ_NOTIFY_CQ`.
    ///
    /// # Errors
    ///
    /// The `errno` of the command.
    fn arm(&mut self) -> Result<(), i32>;
}

/// The completions of one or more rxe queue pairs.
#[derive(Debug)]
pub struct CompletionQueue<A> {
    ring: LiveRing,
    polled: u32,
    pub(crate) alarm: A,
}

impl<A> CompletionQueue<A> {
    /// Takes over a completion queue. This checks the description, and touches no ring.
    ///
    /// # Errors
    ///
    /// What is wrong with the description.
    ///
    /// # Safety
    ///
    /// If the description passes, it is true of an rxe completion queue. The ring stays mapped
    /// while the result exists, and only it and the kernel use it. `alarm` never calls back into
    /// the link that owns the queue.
    pub unsafe fn new(from: CompletionQueueDescription, alarm: A) -> Result<Self, BadDescription> {
        from.check()?;
        // SAFETY: checked above, and kept mapped by the caller.
        let ring = unsafe { LiveRing::new(from.ring) };
        Ok(Self { ring, polled: from.polled, alarm })
    }

    /// The ring and the counter as they are now, from which [`new`](Self::new) can carry on.
    pub fn description(&self) -> CompletionQueueDescription {
        CompletionQueueDescription { ring: self.ring.description(), polled: self.polled }
    }

    /// Gives up the ring, so that other code can take it over.
    pub fn into_parts(self) -> (CompletionQueueDescription, A) {
        (self.description(), self.alarm)
    }

    #[inline(always)]
    fn take(&mut self) -> Option<Cqe> {
        if !self.ring.is_filled(self.polled) {
            return None;
        }
        // SAFETY: the kernel leaves a filled slot alone until it is consumed.
        let entry = unsafe { self.ring.slot::<Cqe>(self.polled).read() };
        self.polled = self.polled.wrapping_add(1);
        self.ring.consume_until(self.polled);
        Some(entry)
    }
}

// SAFETY: the kernel writes payload and entry before it releases the index that `poll` acquires.
unsafe impl<A: Alarm> provider::CompletionQueue for CompletionQueue<A> {
    #[inline]
    fn poll(&mut self) -> Option<Completion> {
        let entry = self.take()?;
        Some(Completion { queue: entry.queue.get(), event: event(&entry) })
    }

    fn poll_report(&mut self) -> Option<Report> {
        let entry = self.take()?;
        let completion = Completion { queue: entry.queue.get(), event: event(&entry) };
        if entry.status == status::SUCCESS {
            let imm = entry.has_immediate().then(|| Imm::from_wire(entry.immediate));
            return Some(Report::of_success(completion, entry.len.get(), imm));
        }
        let failed = match entry.id.get() {
            RECEIVE_ID => Work::Receive,
            id => Work::Request(Ticket(id as u32)),
        };
        Some(Report::of_failure(completion, Some(failed), 0))
    }

    #[inline]
    fn arm(&mut self) -> Result<(), Fault> {
        self.alarm.arm().map_err(Fault::Arm)
    }
}

#[inline]
fn event(entry: &Cqe) -> Event {
    if entry.status != status::SUCCESS {
        return Event::Failed(failure(entry.status.get()));
    }
    match entry.opcode.get() {
        completed::RECEIVE_IMMEDIATE => Event::Immediate(Imm::from_wire(entry.immediate)),
        completed::RECEIVE => Event::Received(entry.len.get()),
        completed::SEND
        | completed::WRITE
        | completed::READ
        | completed::COMPARE_SWAP
        | completed::FETCH_ADD => Event::Finished(Ticket(entry.id.get() as u32)),
        _ => Event::Failed(Status::Malformed),
    }
}

#[cold]
fn failure(code: u32) -> Status {
    match code {
        status::LOCAL_LENGTH => Status::LocalLength,
        status::LOCAL_OPERATION => Status::LocalOperation,
        status::LOCAL_PROTECTION => Status::LocalProtection,
        status::FLUSHED => Status::Flushed,
        status::BIND => Status::Bind,
        status::BAD_RESPONSE => Status::BadResponse,
        status::LOCAL_ACCESS => Status::LocalAccess,
        status::REMOTE_INVALID_REQUEST => Status::RemoteInvalidRequest,
        status::REMOTE_ACCESS => Status::RemoteAccess,
        status::REMOTE_OPERATION => Status::RemoteOperation,
        status::RETRIES_EXHAUSTED => Status::RetriesExhausted,
        status::RECEIVER_NOT_READY => Status::ReceiverNotReady,
        status::REMOTE_ABORTED => Status::RemoteAborted,
        other => u8::try_from(other).map_or(Status::Malformed, Status::Other),
    }
}
