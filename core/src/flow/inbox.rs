//! The receiver's view of its own ring.
//!
//! ```text
//!   |     taken      |
//!   | freed | pinned | arrived | window |
//!                    ^ next
//! ```

use crate::error::Violation;
use crate::wire::record::UNIT;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Inbox {
    /// Where the next record to hand out starts.
    pub(crate) next: u32,
    /// Announced, but not handed out.
    pub(crate) arrived: u32,
    /// From the oldest message that the application holds up to `next`.
    pub(crate) pinned: u32,
    /// How many messages the application holds besides the oldest.
    pub(crate) also_held: u32,
    /// Handed out, and not returned to the peer.
    pub(crate) taken: u32,
    /// Records found by marker, modulo two passes over the array.
    pub(crate) marker: u32,
}

impl Inbox {
    /// Whether the application holds any message.
    #[inline(always)]
    pub(crate) fn is_holding(&self) -> bool {
        self.pinned > 0
    }

    /// Released, but not returned to the peer.
    #[inline(always)]
    pub(crate) fn freed(&self) -> u32 {
        self.taken - self.pinned
    }

    /// The most that the peer can have room for.
    #[inline(always)]
    pub(crate) fn window(&self, ring_size: u32) -> u32 {
        ring_size - self.arrived - self.taken
    }

    #[inline(always)]
    pub(crate) fn arrive(&mut self, written: u32, ring_size: u32) -> Result<(), Violation> {
        if written > self.window(ring_size) {
            return Err(Violation::BytesWritten);
        }
        self.arrived += written;
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn has_arrived(&self, size: u32) -> bool {
        size <= self.arrived
    }

    /// Hands out the next record, which takes `size` of the arrived bytes.
    #[inline(always)]
    pub(crate) fn hand_out(&mut self, size: u32, ring_size: u32) {
        self.next = (self.next + size) & (ring_size - 1);
        self.arrived -= size;
        self.also_held += u32::from(self.is_holding());
        self.pinned += size;
        self.taken += size;
    }

    /// The same while none is held, for a record that ends short of the ring's end.
    #[inline(always)]
    pub(crate) fn hand_out_only(&mut self, size: u32) {
        self.next += size;
        self.arrived -= size;
        self.pinned = size;
        self.taken += size;
    }

    #[inline(always)]
    pub(crate) fn release_only(&mut self) {
        self.pinned = 0;
    }

    /// Releases the record of at least `size` at `offset` while others are held too.
    #[inline]
    pub(crate) fn release_among(
        &mut self,
        offset: u32,
        size: u32,
        marks: &mut [u8],
        ring_size: u32,
    ) {
        self.also_held -= 1;
        if offset != self.next.wrapping_sub(self.pinned) & (ring_size - 1) {
            take_mark(marks, offset);
            return;
        }
        // That was the oldest. The next mark is its successor, which needs none from now on.
        let mut passed = size;
        while passed < self.pinned {
            let at = (offset + passed) & (ring_size - 1);
            if take_mark(marks, at) {
                break;
            }
            let skippable = at.is_multiple_of(MARK_BYTE_SPAN) && marks.get(mark(at).0) == Some(&0);
            passed += if skippable { MARK_BYTE_SPAN } else { UNIT };
        }
        // A forked child has lost the marks, and must still be able to drop its messages.
        self.pinned = self.pinned.saturating_sub(passed);
    }

    /// Notes that the record at `offset` is held and is not the oldest. The marks have one bit
    /// for each place where a record can start, outside the ring and so out of the peer's reach.
    #[inline]
    pub(crate) fn set_mark(marks: &mut [u8], offset: u32) {
        let (index, bit) = mark(offset);
        if let Some(byte) = marks.get_mut(index) {
            *byte |= bit;
        }
    }
}

/// The ring bytes that one byte of marks covers.
const MARK_BYTE_SPAN: u32 = UNIT * u8::BITS;

#[inline]
fn mark(offset: u32) -> (usize, u8) {
    ((offset / MARK_BYTE_SPAN) as usize, 1 << (offset / UNIT % u8::BITS))
}

#[inline]
fn take_mark(marks: &mut [u8], offset: u32) -> bool {
    let (index, bit) = mark(offset);
    marks.get_mut(index).is_some_and(|byte| core::mem::replace(byte, *byte & !bit) & bit != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_freed_up_to_the_oldest_held_record() {
        let mut marks = [0; 8];
        let mut inbox = Inbox { next: 400, ..Inbox::default() };
        inbox.arrive(512, 512).unwrap();
        for size in [200, 8, 296, 8] {
            if inbox.is_holding() {
                Inbox::set_mark(&mut marks, inbox.next);
            }
            inbox.hand_out(size, 512);
        }
        inbox.release_among(88, 8, &mut marks, 512);
        assert_eq!(inbox.freed(), 0);
        inbox.release_among(400, 200, &mut marks, 512);
        assert_eq!(inbox.freed(), 208);
        inbox.release_among(96, 296, &mut marks, 512);
        assert_eq!(inbox.freed(), 504);
        inbox.release_only();
        assert_eq!((inbox, marks), (Inbox { next: 400, taken: 512, ..Inbox::default() }, [0; 8]));
    }
}
