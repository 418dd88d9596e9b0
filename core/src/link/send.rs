//! Putting records into the mirror.

use super::engine::{Endpoint, Engine};
use crate::error::Error;
use crate::flow::Phase;
use crate::provider::{CompletionQueue, QueuePair};
use crate::terms::Mode;
use crate::transfer::Bulk;
use crate::wire::record;

pub(super) const NO_WRITING: Phase = Phase::RESERVED.union(Phase::SHUTDOWN).union(Phase::FAILED);

impl<Q: QueuePair, C: CompletionQueue, T: Bulk> Engine<Q, C, T> {
    /// Either commits and announces the message, or does neither.
    #[inline(never)]
    pub(super) fn send_in_turn(&mut self, message: &[u8]) -> Result<(), Error> {
        self.end.check_writing(message.len())?;
        if !self.can_send(message.len() as u32) {
            self.progress();
            if !self.can_send(message.len() as u32) {
                return Err(self.end.obstacle());
            }
        }
        // SAFETY: the record has room at the tail, and no slot is open.
        unsafe { self.end.append(message) };
        self.flush_once();
        self.end.health()
    }

    /// Whether a record would have room, and could be announced at once.
    pub(super) fn can_send(&self, len: u32) -> bool {
        let (state, mode) = (&self.end.state, self.end.terms.outgoing);
        let slots = if matches!(mode, Mode::Send | Mode::Marker) { 2 } else { 1 };
        !self.end.is(Phase::FAILED | Phase::PROBE_DUE)
            && mode.record_size(len) <= state.outbox.room
            && state.outbox.unsent | state.outbox.unannounced == 0
            && (mode.is_polled() || state.credits.can_spend())
            && state.queue.free >= slots
    }

    /// Succeeds if a record of `len` may be put at the tail.
    #[inline(never)]
    pub(super) fn make_room_in_turn(&mut self, len: usize) -> Result<(), Error> {
        self.end.check_writing(len)?;
        let len = len as u32;
        if !self.end.has_room(len) {
            self.progress();
        }
        if self.end.has_room(len) && !self.end.is(Phase::FAILED) {
            Ok(())
        } else {
            Err(self.end.obstacle())
        }
    }
}

impl Endpoint {
    #[inline(always)]
    pub(super) fn check_writing(&self, len: usize) -> Result<(), Error> {
        if self.is(NO_WRITING) || len > self.terms.max_message as usize {
            Err(self.why_not_writing())
        } else {
            Ok(())
        }
    }

    #[cold]
    fn why_not_writing(&self) -> Error {
        if self.is(Phase::SHUTDOWN) {
            Error::Shutdown
        } else if self.is(Phase::RESERVED) {
            Error::Reserved
        } else {
            self.state.failure.unwrap_or(Error::TooLarge { max: self.terms.max_message })
        }
    }

    #[inline(always)]
    fn has_room(&self, len: u32) -> bool {
        self.terms.outgoing.record_size(len) <= self.state.outbox.room
    }

    /// Where the next record's payload goes.
    #[inline(always)]
    pub(super) fn payload(&self) -> *mut u8 {
        self.areas.mirror(self.state.outbox.tail).wrapping_add(record::HEADER as usize)
    }

    #[inline(always)]
    pub(super) fn count_message(&mut self, len: u32) {
        self.stats.messages_sent += 1;
        self.stats.bytes_sent += u64::from(len);
    }

    /// Makes a record of the `len` bytes at [`payload`](Self::payload), for a later flush.
    ///
    /// # Safety
    ///
    /// `len` is at most the largest message, its record has room, and no slot covers it.
    #[inline(never)]
    pub(super) unsafe fn commit_in_turn(&mut self, len: u32) {
        let size = self.terms.outgoing.record_size(len);
        // SAFETY: passed on to the caller. The trailer is the record's last byte.
        unsafe {
            write_header(self.payload(), len);
            if self.terms.outgoing == Mode::Trailer {
                self.areas.mirror(self.state.outbox.tail + size - 1).write(record::PRESENT);
            }
        }
        self.state.outbox.append(size, self.terms.ring_size);
        self.count_message(len);
        self.plan_writing();
    }

    /// Copies a message in and commits it.
    ///
    /// # Safety
    ///
    /// As for [`commit_in_turn`](Self::commit_in_turn).
    pub(super) unsafe fn append(&mut self, message: &[u8]) {
        // SAFETY: passed on to the caller.
        unsafe {
            self.payload().copy_from_nonoverlapping(message.as_ptr(), message.len());
            self.commit_in_turn(message.len() as u32);
        }
    }
}

/// # Safety
///
/// `payload` is that of a record at the tail, which has room.
#[inline(always)]
pub(super) unsafe fn write_header(payload: *mut u8, len: u32) {
    // SAFETY: a record with room lies within the mirror and its overhang.
    unsafe { payload.cast::<[u8; 8]>().sub(1).write(record::header(len)) };
}
