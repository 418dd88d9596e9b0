//! Taking records out of the ring, and releasing them.
//!
//! The peer can rewrite the ring at any time. A length is therefore read once, and only the copy
//! is checked and used.

use core::hint::cold_path;
use core::slice;

use super::engine::{Endpoint, Engine};
use super::fast::LEAN;
use crate::error::{Error, Violation};
use crate::flow::{Inbox, Phase};
use crate::provider::{CompletionQueue, QueuePair};
use crate::racy;
use crate::terms::Mode;
use crate::transfer::Bulk;
use crate::wire::record;

/// A record that has been handed out.
#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub(super) payload: *const u8,
    pub(super) len: usize,
}

impl<Q: QueuePair, C: CompletionQueue, T: Bulk> Engine<Q, C, T> {
    /// Returns are posted on the way in and not on the way out, so that a reply can carry them.
    /// Credits come due only through completions, so this precedes the search for more records.
    #[inline(always)]
    pub(super) fn return_credits(&mut self) {
        if self.end.owes_credits() {
            cold_path();
            self.post_due_general();
        }
    }

    /// Takes completions only until a record has arrived.
    #[inline(never)]
    pub(super) fn receive_general(&mut self) -> Result<Option<Record>, Error> {
        while !self.has_record() {
            let Some(finished) = self.take_completion() else { return self.receive_nothing() };
            self.retire(finished);
        }
        if !LEAN && let Some(record) = self.end.hand_out_fast() {
            return Ok(Some(record));
        }
        if self.end.owes_bytes() {
            self.drain();
            self.post_due();
        }
        self.end.hand_out().map(Some)
    }

    /// Before waiting for a message: if the peer may lack the room for one, even a few freed bytes
    /// go back.
    #[inline]
    pub(super) fn unblock_peer(&mut self) {
        let end = &mut self.end;
        if end.state.inbox.freed() > 0
            && end.state.inbox.window(end.terms.ring_size) < end.largest_record()
        {
            end.state.phase.insert(Phase::RETURN_DUE);
        }
    }

    /// The ring and the completion queue were both empty just now.
    fn receive_nothing(&mut self) -> Result<Option<Record>, Error> {
        self.unblock_peer();
        self.post_due();
        if self.end.is(Phase::ENDED) && !self.end.is(Phase::DISTRUSTED) {
            Ok(None)
        } else if self.has_record() {
            // A polled record has landed since, and must not be hidden behind a failure.
            self.end.hand_out().map(Some)
        } else {
            Err(self.end.obstacle())
        }
    }

    #[inline(always)]
    pub(super) fn has_record(&mut self) -> bool {
        self.end.state.inbox.arrived > 0 || (self.end.terms.incoming.is_polled() && self.discover())
    }
}

impl Endpoint {
    #[inline(always)]
    pub(super) fn owes_credits(&self) -> bool {
        self.state.credits.owed >= self.terms.credit_threshold
    }

    #[inline(always)]
    pub(super) fn owes_bytes(&self) -> bool {
        self.state.inbox.freed() >= self.terms.byte_threshold
    }

    #[inline]
    fn largest_record(&self) -> u32 {
        self.terms.incoming.record_size(self.terms.max_message)
    }

    /// Whether held messages leave the peer too little room for a message of the largest size.
    pub(super) fn is_pinned(&self) -> bool {
        self.state.inbox.pinned + self.largest_record() > self.terms.ring_size
    }

    /// The length in the next record's header, unchecked.
    #[inline(always)]
    pub(super) fn peek_len(&self) -> u32 {
        let header =
            self.areas.payload(self.state.inbox.next).wrapping_sub(record::HEADER as usize);
        // SAFETY: `next` is a multiple of 8 within the ring, whose start is aligned too.
        u32::from_be(unsafe { racy::load_u32(header) })
    }

    /// Hands out the next record. Some bytes have arrived.
    #[inline]
    pub(super) fn hand_out(&mut self) -> Result<Record, Error> {
        let len = self.peek_len();
        let size = self.terms.incoming.record_size(len);
        if self.is_too_large(len as usize) || !self.state.inbox.has_arrived(size) {
            return Err(self.reject_record());
        }
        let offset = self.state.inbox.next;
        if self.state.inbox.is_holding() {
            self.with_marks(|_, marks| Inbox::set_mark(marks, offset));
        }
        self.state.inbox.hand_out(size, self.terms.ring_size);
        self.plan_reading();
        Ok(self.count_record(self.areas.payload(offset), len))
    }

    #[inline(always)]
    pub(super) fn count_record(&mut self, payload: *const u8, len: u32) -> Record {
        self.stats.messages_received += 1;
        self.stats.bytes_received += u64::from(len);
        Record { payload, len: len as usize }
    }

    /// Without one record's length, those behind it cannot be found.
    #[cold]
    fn reject_record(&mut self) -> Error {
        self.state.inbox.arrived = 0;
        self.distrust(Violation::RecordLength);
        Error::Protocol(Violation::RecordLength)
    }

    /// # Safety
    ///
    /// As for [`release`](Self::release).
    #[inline(never)]
    pub(super) unsafe fn release_general(&mut self, record: Record) {
        let offset = (record.payload.addr() - self.areas.payload(0).addr()) as u32;
        // Without any trailer, which is close enough for the search to start from.
        let size = record::size(record.len as u32, false);
        if self.state.inbox.also_held == 0 {
            self.state.inbox.release_only();
        } else {
            let ring_size = self.terms.ring_size;
            self.with_marks(|inbox, marks| inbox.release_among(offset, size, marks, ring_size));
        }
        if self.terms.incoming == Mode::Trailer {
            // SAFETY: passed on to the caller.
            unsafe { self.clear(record) };
        }
    }

    /// Any byte of a record with a trailer may be where a later header or trailer is awaited.
    ///
    /// # Safety
    ///
    /// As for [`release`](Self::release).
    #[inline(always)]
    pub(super) unsafe fn clear(&mut self, record: Record) {
        let start = record.payload.wrapping_sub(record::HEADER as usize).cast_mut();
        let size = Mode::Trailer.record_size(record.len as u32);
        // SAFETY: the record was checked to lie in the ring, and is no longer read.
        unsafe { racy::fill(start, 0, size as usize) };
    }

    #[cfg_attr(target_os = "none", inline(never))]
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn with_marks(&mut self, update: impl FnOnce(&mut Inbox, &mut [u8])) {
        let len = self.terms.ring_size / record::UNIT / u8::BITS;
        // SAFETY: the area is at least this long, and nothing else refers to it.
        update(&mut self.state.inbox, unsafe {
            slice::from_raw_parts_mut(self.areas.release_marks(), len as usize)
        });
    }
}
