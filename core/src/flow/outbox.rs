//! The sender's view of the peer's ring.
//!
//! ```text
//!   | with the peer | unannounced | unsent | room |
//!                                          ^ tail ^ limit
//! ```
//!
//! A record that crosses the end of the ring goes on into the overhang. The next one starts as
//! far into the ring as that went past it, so the bytes charged are the bytes written.

use crate::error::Violation;

// Fields that change together lie apart, or the compiler would update them as one vector, which
// takes longer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Outbox {
    /// Where the next record starts.
    pub(crate) tail: u32,
    /// How far the unsent record that crosses the end of the ring goes past it.
    pub(crate) overhang: u32,
    /// Where the room ends, counted on past the end of the ring. Committing leaves it alone.
    pub(crate) limit: u32,
    /// Records announced by marker, modulo two passes over the array.
    pub(crate) marker: u32,
    /// Committed, but in no WRITE yet.
    pub(crate) unsent: u32,
    /// In a WRITE, but in no notification yet.
    pub(crate) unannounced: u32,
}

impl Outbox {
    pub(crate) fn new(ring_size: u32) -> Self {
        Self { limit: ring_size, ..Self::default() }
    }

    #[inline(always)]
    pub(crate) fn room(&self) -> u32 {
        self.limit - self.tail
    }

    /// Takes room for one record that ends short of the ring's end.
    #[inline(always)]
    pub(crate) fn advance(&mut self, size: u32) {
        self.tail += size;
    }

    /// The same, for a record that is to be sent later.
    #[inline(always)]
    pub(crate) fn append_unwrapped(&mut self, size: u32) {
        self.advance(size);
        self.unsent += size;
    }

    /// Takes room for any record that is to be sent later.
    pub(crate) fn append(&mut self, size: u32, ring_size: u32) {
        self.append_unwrapped(size);
        if self.tail >= ring_size {
            self.tail -= ring_size;
            self.limit -= ring_size;
            self.overhang = self.tail;
        }
    }

    /// Gives back the room of the unsent records from `offset` on, and returns their size.
    pub(crate) fn rewind(&mut self, offset: u32, ring_size: u32) -> u32 {
        if offset >= self.tail {
            (self.tail, self.limit) = (self.tail + ring_size, self.limit + ring_size);
            self.overhang = 0;
        }
        let size = core::mem::replace(&mut self.tail, offset) - offset;
        self.unsent -= size;
        size
    }

    /// Whether every committed record has been written and announced.
    #[inline(always)]
    pub(crate) fn is_flushed(&self) -> bool {
        self.unsent | self.unannounced == 0
    }

    /// Where the unsent records start.
    #[inline(always)]
    pub(crate) fn head(&self, ring_size: u32) -> u32 {
        self.tail.wrapping_sub(self.unsent) & (ring_size - 1)
    }

    /// Takes the longest contiguous run among the first `limit` unsent bytes, as offset and
    /// length. `limit` ends on a record's boundary.
    #[inline(always)]
    pub(crate) fn take_run(&mut self, limit: u32, ring_size: u32) -> (u32, u32) {
        let head = self.head(ring_size);
        let len = if head + limit < ring_size {
            limit
        } else {
            ring_size + core::mem::take(&mut self.overhang) - head
        };
        self.unsent -= len;
        (head, len)
    }

    #[inline(always)]
    pub(crate) fn take_back(&mut self, freed: u32, ring_size: u32) -> Result<(), Violation> {
        if freed > ring_size - self.room() - self.unsent - self.unannounced {
            return Err(Violation::BytesReturned);
        }
        self.limit += freed;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_that_passes_the_wrap_is_two_runs() {
        let mut outbox = Outbox { tail: 200, limit: 456, ..Outbox::default() };
        for size in [40, 48, 16] {
            outbox.append(size, 256);
        }
        assert_eq!(outbox.take_run(104, 256), (200, 88));
        assert_eq!(outbox.take_run(16, 256), (32, 16));
        assert_eq!(outbox, Outbox { tail: 48, limit: 200, ..Outbox::default() });
    }

    #[test]
    fn only_announced_bytes_can_come_back() {
        let mut outbox = Outbox::new(256);
        outbox.advance(64);
        outbox.append(32, 256);
        assert_eq!(outbox.take_back(72, 256), Err(Violation::BytesReturned));
        assert_eq!(outbox.take_back(64, 256), Ok(()));
    }
}
