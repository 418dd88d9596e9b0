//! Entries with several data segments, and finding an entry that has failed.

use immring_core::layout::mlx5::{BLOCK_BYTES, SEGMENT_BYTES};
use immring_core::provider::Local;

use super::{Operation, Segment, SendRing, blocks, data_segment, segments_at, store_segment};

const PER_BLOCK: usize = BLOCK_BYTES / SEGMENT_BYTES;

impl SendRing {
    /// Posts a control segment, `head`, and a data segment for each span that is not empty. The
    /// entry must be no longer than the ring.
    pub(crate) fn post_list<const N: usize>(
        &mut self,
        operation: Operation,
        head: [Segment; N],
        spans: &[Local],
    ) {
        let spans = spans.iter().filter(|span| span.len != 0);
        let (start, segments) = (self.posted, 1 + N + spans.clone().count());
        self.begin(operation, head, segments);
        if segments > PER_BLOCK {
            self.take_wide(start, blocks(segments));
        }
        for (index, &span) in (1 + N..).zip(spans) {
            let block = self.block(start.wrapping_add((index / PER_BLOCK) as u16));
            // SAFETY: the segment lies in that block.
            unsafe {
                store_segment(block.cast::<Segment>().add(index % PER_BLOCK), data_segment(span));
            }
        }
    }

    /// How many unfinished entries precede the one that starts at `counter`, if one does.
    pub(crate) fn position_of(&self, counter: u16) -> Option<u32> {
        let before = u32::from(counter.wrapping_sub(self.retired));
        if before >= self.posted.wrapping_sub(self.retired).into() {
            return None;
        }
        let (mut walked, mut entries) = (0, 0);
        while walked < before {
            let entry = self.block(self.retired.wrapping_add(walked as u16));
            // SAFETY: it is a block of this ring.
            walked += u32::from(blocks(unsafe { segments_at(entry) }).max(1));
            entries += 1;
        }
        (walked == before).then_some(entries)
    }
}
