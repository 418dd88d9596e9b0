//! Polled delivery: announcing records in memory, and finding them there.

use super::engine::Engine;
use crate::error::Violation;
use crate::flow::Phase;
use crate::provider::{CompletionQueue, QueuePair};
use crate::racy::load_u8;
use crate::terms::Mode;
use crate::transfer::Bulk;
use crate::wire::record;

impl<Q: QueuePair, C: CompletionQueue, T: Bulk> Engine<Q, C, T> {
    /// Writes one marker for each record already written, up to the end of the marker array.
    /// Takes a slot.
    pub(super) fn post_markers(&mut self) {
        let (outbox, terms, areas) = (&mut self.end.state.outbox, &self.end.terms, &self.end.areas);
        let first = outbox.marker & (terms.markers() - 1);
        let mut count = 0;
        while outbox.unannounced > 0 && first + count < terms.markers() {
            let offset = outbox.head(terms.ring_size).wrapping_sub(outbox.unannounced)
                & (terms.ring_size - 1);
            // SAFETY: this is the header of a committed record, in private memory.
            let len = u32::from_be(unsafe { areas.mirror(offset).cast::<u32>().read() });
            outbox.unannounced = outbox.unannounced.saturating_sub(Mode::Marker.record_size(len));
            count += 1;
        }
        let source = areas.markers_offset() + first;
        let value = record::marker(outbox.marker >= terms.markers());
        // SAFETY: the run lies within the markers' mirror.
        unsafe { areas.mirror(source).write_bytes(value, count as usize) };
        outbox.marker = (outbox.marker + count) & (2 * terms.markers() - 1);
        self.write(source, count, terms.peer_markers_offset.wrapping_add(first));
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
        let (marker, markers) = (self.end.state.inbox.marker, self.end.terms.markers());
        // SAFETY: the index is within the marker array.
        if unsafe { load_u8(self.end.areas.marker(marker & (markers - 1))) }
            != record::marker(marker >= markers)
        {
            return Ok(None);
        }
        self.end.state.inbox.marker = (marker + 1) & (2 * markers - 1);
        self.announced_size().map(Some)
    }

    /// Bytes land in ascending order on cleared memory. So the header's last byte vouches for
    /// the length, and the record's last byte for the payload.
    fn find_trailer(&mut self) -> Result<Option<u32>, Violation> {
        let start = self.end.state.inbox.next;
        // SAFETY: a header at `next` lies within the ring.
        if unsafe { load_u8(self.end.areas.ring(start + record::HEADER - 1)) } != record::PRESENT {
            return Ok(None);
        }
        let size = self.announced_size()?;
        // SAFETY: a record of a checked size lies within the ring and its overhang.
        if unsafe { load_u8(self.end.areas.ring(start + size - 1)) } != record::PRESENT {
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
