//! Putting records into the mirror.

use super::engine::{Endpoint, Engine};
use super::fast::Path;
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
    pub(super) fn send_general(&mut self, message: &[u8]) -> Result<(), Error> {
        self.prepare_to_send_general(message.len())?;
        // SAFETY: the record has room at the tail, and no slot is open.
        unsafe { self.end.append(message, Path::General) };
        self.send_committed()
    }

    pub(super) fn prepare_to_send_general(&mut self, len: usize) -> Result<(), Error> {
        self.end.check_writing(len)?;
        if !self.end.can_send(len as u32) {
            self.progress();
            if !self.end.can_send(len as u32) {
                return Err(self.end.obstacle());
            }
        }
        Ok(())
    }

    pub(super) fn send_committed_general(&mut self) -> Result<(), Error> {
        if self.end.terms.outgoing != Mode::Imm {
            self.post_due();
        } else if self.post_next() {
            // The immediate has carried the returns, so whatever else is due can wait.
            _ = self.ring();
        }
        self.end.health()
    }

    #[inline(never)]
    pub(super) fn make_room_general(&mut self, len: usize) -> Result<(), Error> {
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
    pub(super) fn is_too_large(&self, len: usize) -> bool {
        len > self.terms.max_message as usize
    }

    /// Whether a record would have room, and could be announced at once.
    #[inline]
    pub(super) fn can_send(&self, len: u32) -> bool {
        !self.is(Phase::FAILED | Phase::PROBE_DUE)
            && self.has_room(len)
            && self.state.outbox.is_flushed()
            && self.can_announce(self.terms.outgoing)
    }

    /// Whether there are the credit and the slots for one WRITE, announced in this mode.
    #[inline(always)]
    pub(super) fn can_announce(&self, mode: Mode) -> bool {
        let slots = if matches!(mode, Mode::Send | Mode::Marker) { 2 } else { 1 };
        (mode.is_polled() || self.state.credits.can_spend()) && self.state.queue.free >= slots
    }

    #[inline(always)]
    pub(super) fn check_writing(&self, len: usize) -> Result<(), Error> {
        if self.is(NO_WRITING) || self.is_too_large(len) {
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
        self.terms.outgoing.record_size(len) <= self.state.outbox.room()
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

    /// # Safety
    ///
    /// As for [`commit`](Self::commit).
    #[inline(never)]
    pub(super) unsafe fn commit_general(&mut self, len: u32) {
        let size = self.terms.outgoing.record_size(len);
        if self.terms.outgoing == Mode::Trailer {
            // SAFETY: passed on to the caller. The trailer is the record's last byte.
            unsafe { self.areas.mirror(self.state.outbox.tail + size - 1).write(record::PRESENT) };
        }
        self.state.outbox.append(size, self.terms.ring_size);
        self.count_message(len);
        self.plan_writing();
    }

    /// Takes a record back, moves those behind it up, and returns by how much.
    ///
    /// # Safety
    ///
    /// An unsent record starts at `offset`, and no slot is open.
    pub(super) unsafe fn withdraw(&mut self, mut offset: u32) -> u32 {
        let ring_size = self.terms.ring_size;
        let (mut left, mut gap) = (self.state.outbox.rewind(offset, ring_size), 0);
        while left > 0 {
            let record = self.areas.mirror(offset);
            // SAFETY: this is the header of a record that was committed, in private memory.
            let len = u32::from_be(unsafe { record.cast::<u32>().read() });
            let size = self.terms.outgoing.record_size(len);
            self.stats.messages_sent -= 1;
            self.stats.bytes_sent -= u64::from(len);
            if gap == 0 {
                gap = size;
            } else {
                // SAFETY: the tail lags behind, so the record has room there, and covers none of
                // those that are still to be moved.
                unsafe {
                    record.copy_to(self.areas.mirror(self.state.outbox.tail), size as usize);
                    self.commit_general(len);
                }
            }
            (offset, left) = ((offset + size) & (ring_size - 1), left - size);
        }
        self.plan_writing();
        gap
    }

    /// Puts a header, a message and zeros in the `size` bytes at `offset`.
    ///
    /// # Safety
    ///
    /// That is the message's record, which has room there, and no slot is open.
    #[inline(always)]
    pub(super) unsafe fn copy_in(&mut self, offset: u32, size: u32, message: &[u8]) {
        let record = self.areas.mirror(offset);
        // SAFETY: passed on to the caller. A record has at least one word, and is aligned.
        unsafe {
            record.add(size as usize).cast::<u64>().sub(1).write(0);
            let payload = record.add(record::HEADER as usize);
            write_header(payload, message.len() as u32);
            payload.copy_from_nonoverlapping(message.as_ptr(), message.len());
        }
    }

    /// Copies a message in and commits it.
    ///
    /// # Safety
    ///
    /// `path` has found room for it, and no slot is open.
    #[inline(always)]
    pub(super) unsafe fn append(&mut self, message: &[u8], path: Path) {
        let size = self.terms.outgoing.record_size(message.len() as u32);
        // SAFETY: passed on to the caller.
        unsafe {
            self.copy_in(self.state.outbox.tail, size, message);
            self.commit(message.len() as u32, path);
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
