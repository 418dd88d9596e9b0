//! Polled delivery: announcing records in memory, and finding them there.

use super::engine::{Endpoint, Engine};
use super::fast::LEAN;
use crate::error::Violation;
use crate::flow::Phase;
use crate::provider::{CompletionQueue, Limits, QueuePair};
use crate::racy::load_u8;
use crate::terms::Mode;
use crate::transfer::Bulk;
use crate::wire::record;

impl<Q: QueuePair, C: CompletionQueue, T: Bulk> Engine<Q, C, T> {
    /// Writes one marker for each record already written, up to the end of the marker array or the
    /// longest request. Takes a slot.
    pub(super) fn post_markers(&mut self) {
        let (outbox, terms, areas) = (&mut self.end.state.outbox, &self.end.terms, &self.end.areas);
        let first = outbox.marker & (terms.markers() - 1);
        let mut count = 0;
        let end =
            terms.markers().min(if LEAN { u32::MAX } else { first + Limits::LONGEST_REQUEST });
        while outbox.unannounced > 0 && first + count < end {
            let offset = outbox.head(terms.ring_size).wrapping_sub(outbox.unannounced)
                & (terms.ring_size - 1);
            // SAFETY: this is the header of a committed record, in private memory.
            let len = u32::from_be(unsafe { areas.mirror(offset).cast::<u32>().read() });
            outbox.unannounced = outbox.unannounced.saturating_sub(Mode::Marker.record_size(len));
            count += 1;
        }
        let (source, to) = self.end.set_markers(count);
        self.write(source, count, to);
    }

    /// Looks for the next record in memory, and counts it as arrived if it is whole. Every
    /// earlier one has been handed out.
    #[inline(never)]
    pub(super) fn discover(&mut self) -> bool {
        // In a ring that is all held, `next` is the oldest record and not a new one.
        if self.end.is(Phase::DISTRUSTED)
            || self.end.state.inbox.window(self.end.terms.ring_size) == 0
        {
            return false;
        }
        let found = if self.end.terms.incoming == Mode::Trailer {
            self.find_trailer()
        } else {
            self.find_marker()
        };
        match found {
            Ok(None) => return false,
            Ok(Some(size)) if !self.end.is(Phase::ENDED) => {
                self.end.state.inbox.arrived = size;
                return true;
            }
            Ok(Some(_)) => self.end.distrust(Violation::AfterFin),
            Err(violation) => self.end.distrust(violation),
        }
        false
    }

    fn find_marker(&mut self) -> Result<Option<u32>, Violation> {
        if !self.end.has_marker() {
            return Ok(None);
        }
        self.end.pass_marker();
        self.announced_size().map(Some)
    }

    /// Bytes land in ascending order on cleared memory. So the header's last byte vouches for
    /// the length, and the record's last byte for the payload.
    fn find_trailer(&mut self) -> Result<Option<u32>, Violation> {
        // SAFETY: a header at `next` lies within the ring.
        if !unsafe { self.end.is_present(record::HEADER) } {
            return Ok(None);
        }
        let size = self.announced_size()?;
        // SAFETY: a record of a checked size lies within the ring and its overhang.
        if !unsafe { self.end.is_present(size) } {
            // All WRITEs are placed before FIN completes, so after it this one never will be.
            return if self.end.is(Phase::FIN_RECEIVED) {
                Err(Violation::RecordLength)
            } else {
                Ok(None)
            };
        }
        self.qp.acquire_barrier();
        Ok(Some(size))
    }

    /// The checked size of the next record, whose header has just been seen to be in place.
    fn announced_size(&self) -> Result<u32, Violation> {
        self.qp.acquire_barrier();
        let (len, terms) = (self.end.peek_len(), &self.end.terms);
        let size = terms.incoming.record_size(len);
        if len > terms.max_message || size > self.end.state.inbox.window(terms.ring_size) {
            return Err(Violation::RecordLength);
        }
        Ok(size)
    }
}

impl Endpoint {
    /// Whether the next record's marker is set.
    #[inline(always)]
    pub(super) fn has_marker(&self) -> bool {
        let (marker, markers) = (self.state.inbox.marker, self.terms.markers());
        // SAFETY: the index is within the marker array.
        let value = unsafe { load_u8(self.areas.marker(marker & (markers - 1))) };
        value == record::marker(marker >= markers)
    }

    #[inline(always)]
    pub(super) fn pass_marker(&mut self) {
        self.state.inbox.marker = (self.state.inbox.marker + 1) & (2 * self.terms.markers() - 1);
    }

    /// Whether the last of the next record's first `len` bytes says that they have landed.
    ///
    /// # Safety
    ///
    /// They lie within the ring and its overhang.
    #[inline(always)]
    pub(super) unsafe fn is_present(&self, len: u32) -> bool {
        let end = self.areas.ring(self.state.inbox.next + len);
        // SAFETY: passed on to the caller.
        unsafe { load_u8(end.sub(1)) == record::PRESENT }
    }

    /// Sets the next `count` markers, which do not pass the end of the array, in their mirror.
    /// Returns where they start there, and at the peer.
    #[inline(always)]
    pub(super) fn set_markers(&mut self, count: u32) -> (u32, u32) {
        let (outbox, markers) = (&mut self.state.outbox, self.terms.markers());
        let first = outbox.marker & (markers - 1);
        let source = self.areas.markers_offset() + first;
        let value = record::marker(outbox.marker >= markers);
        outbox.marker = (outbox.marker + count) & (2 * markers - 1);
        // SAFETY: the run lies within the markers' mirror.
        unsafe { self.areas.mirror(source).write_bytes(value, count as usize) };
        (source, self.terms.peer_markers_offset.wrapping_add(first))
    }
}
