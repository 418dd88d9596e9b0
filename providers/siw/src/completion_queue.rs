//! Reads siw's completion ring.

use core::sync::atomic::{Ordering, fence};

use immring_core::layout::siw::{CqControl, Cqe, flag, opcode, status};
use immring_core::provider::{self, Completion, Event, Fault, Report, Status, Ticket, Work};

use crate::ring::LiveRing;
use crate::{BadDescription, CompletionQueueDescription};

/// The completions of one or more siw queue pairs.
///
/// Nothing here needs a system call. `O` is whatever keeps the ring mapped, or `()`.
#[derive(Debug)]
pub struct CompletionQueue<O> {
    ring: LiveRing<Cqe>,
    polled: u32,
    pub(crate) owner: O,
}

impl<O> CompletionQueue<O> {
    /// Takes over a completion queue. This checks the description, and touches no ring.
    ///
    /// # Errors
    ///
    /// What is wrong with the description.
    ///
    /// # Safety
    ///
    /// If the description passes, it is true of a siw completion queue. The ring stays mapped
    /// while the result exists, and only it and the kernel use it.
    pub unsafe fn new(from: CompletionQueueDescription, owner: O) -> Result<Self, BadDescription> {
        from.check()?;
        // SAFETY: checked above, and kept mapped by the caller.
        let ring = unsafe { LiveRing::new(from.ring) };
        Ok(Self { ring, polled: from.polled, owner })
    }

    /// The ring and the counter as they are now, from which [`new`](Self::new) can carry on.
    pub fn description(&self) -> CompletionQueueDescription {
        CompletionQueueDescription { ring: self.ring.description(), polled: self.polled }
    }

    /// Gives up the ring, so that other code can take it over.
    pub fn into_parts(self) -> (CompletionQueueDescription, O) {
        (self.description(), self.owner)
    }

    #[inline(always)]
    fn take(&mut self) -> Option<Cqe> {
        let flags = self.ring.flags(self.polled);
        if u16::from(flags.load(Ordering::Acquire)) & flag::VALID == 0 {
            return None;
        }
        // SAFETY: the kernel writes to no entry until its flags are zero again.
        let entry = unsafe { self.ring.slot(self.polled).read() };
        flags.store(0, Ordering::Release);
        self.polled = self.polled.wrapping_add(1);
        Some(entry)
    }
}

// SAFETY: the kernel writes payload and entry before the valid flag, which `poll` acquires.
unsafe impl<O> provider::CompletionQueue for CompletionQueue<O> {
    #[inline]
    fn poll(&mut self) -> Option<Completion> {
        let entry = self.take()?;
        Some(Completion { queue: entry.queue.get() as u32, event: event(&entry) })
    }

    fn poll_report(&mut self) -> Option<Report> {
        let entry = self.take()?;
        let completion = Completion { queue: entry.queue.get() as u32, event: event(&entry) };
        let failed = (entry.status != status::SUCCESS).then(|| match entry.opcode {
            opcode::RECEIVE => Work::Receive,
            _ => Work::Request(Ticket(entry.id.get() as u32)),
        });
        Some(Report::of_failure(completion, failed, 0))
    }

    #[inline]
    fn arm(&mut self) -> Result<(), Fault> {
        self.ring.notify().store(CqControl::ARMED, Ordering::Relaxed);
        // The kernel publishes an entry, fences and looks at this word. With this fence, either
        // it sees the word or the next poll sees the entry.
        fence(Ordering::SeqCst);
        Ok(())
    }
}

#[inline]
fn event(entry: &Cqe) -> Event {
    if entry.status != status::SUCCESS {
        return Event::Failed(failure(entry.status.get()));
    }
    match entry.opcode {
        opcode::RECEIVE => Event::Received(entry.len.get()),
        opcode::WRITE | opcode::READ | opcode::SEND => {
            Event::Finished(Ticket(entry.id.get() as u32))
        }
        _ => Event::Failed(Status::Malformed),
    }
}

#[cold]
fn failure(code: u16) -> Status {
    match code {
        status::LOCAL_LENGTH => Status::LocalLength,
        status::LOCAL_PROTECTION => Status::LocalProtection,
        status::LOCAL_OPERATION => Status::LocalOperation,
        status::FLUSHED => Status::Flushed,
        status::BAD_RESPONSE => Status::BadResponse,
        status::LOCAL_ACCESS => Status::LocalAccess,
        status::REMOTE_ACCESS => Status::RemoteAccess,
        status::REMOTE_INVALID_REQUEST => Status::RemoteInvalidRequest,
        other => u8::try_from(other).map_or(Status::Malformed, Status::Other),
    }
}
