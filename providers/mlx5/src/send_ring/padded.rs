//! Building an inline WRITE straight from the parts of its payload.

use core::ptr::NonNull;

use immring_core::provider::Padded;
use zerocopy::transmute;

use super::{
    BLOCK_BYTES, Block, Operation, SHORT_INLINE, Segment, SendRing, first_inline_segment,
    inline_segments, load, store_segment,
};

/// The longest body that is taken in parts. It is all that the default inline limit allows.
pub(crate) const LONGEST_BODY: usize = 192;

/// Whether a WRITE of it takes at most so many blocks. In these terms, the compiler learns how long
/// the body is.
#[inline(always)]
pub(crate) fn fits(from: Padded<'_>, blocks: usize) -> bool {
    let whole_words = (SHORT_INLINE + (blocks - 1) * BLOCK_BYTES) & !7;
    from.body.len() <= whole_words - from.head.len() - usize::from(from.trailer.is_some())
}

impl SendRing {
    /// Posts an entry if it takes at most two blocks that lie in a row, and returns whether.
    #[inline(always)]
    pub(crate) fn post_padded(
        &mut self,
        operation: Operation,
        head: Segment,
        from: Padded<'_>,
    ) -> bool {
        let entry = self.block(self.posted);
        if fits(from, 1) {
            self.post_padded_block(operation, head, from);
        } else if fits(from, 2) && self.is_unbroken(self.posted, 2) {
            // SAFETY: both were just checked.
            unsafe { self.post_padded_blocks(operation, head, from, 2) };
        } else {
            return false;
        }
        self.newest = entry;
        true
    }

    /// Posts a payload that fits one block, as [`post_words`](Self::post_words) does.
    #[inline(always)]
    pub(crate) fn post_padded_block(
        &mut self,
        operation: Operation,
        head: Segment,
        from: Padded<'_>,
    ) -> Block {
        let ([mut first, mut second], len) = (words_of(from.body), from.size());
        *(if len > 16 { &mut second } else { &mut first }) |= last_word(from);
        self.post_block(operation, head, len, [u64::from_le_bytes(from.head), first, second])
    }

    /// Posts a longer one, and returns its entry and a copy of its first block, to ring with at
    /// once: it does not become the [newest](Self::newest).
    ///
    /// # Safety
    ///
    /// The entry takes `blocks`, which are at least two and [lie in a row](Self::is_unbroken). The
    /// body is no longer than [`LONGEST_BODY`].
    #[inline(always)]
    pub(crate) unsafe fn post_padded_blocks(
        &mut self,
        operation: Operation,
        head: Segment,
        from: Padded<'_>,
        blocks: u16,
    ) -> (NonNull<Block>, Block) {
        let (entry, len) = (self.block(self.posted), from.size());
        let control = self.control(operation, 2 + inline_segments(len));
        self.take_wide(self.posted, blocks);
        // SAFETY: the caller's promise. A body that needs a second block has at least 16 bytes.
        unsafe {
            let segments = entry.cast::<Segment>();
            let payload = segments.add(2).cast::<u8>().add(4);
            payload.add(len - 8).cast().write(last_word(from).to_le_bytes());
            copy_body(from.body, payload.add(8), fits(from, 2));
            let start = u32::from_le_bytes(load(from.body, 0)).into();
            let third = first_inline_segment(len, u64::from_le_bytes(from.head), start);
            store_segment(segments, control);
            store_segment(segments.add(1), head);
            store_segment(segments.add(2), third);
            (entry, transmute!([control, head, third, segments.add(3).read()]))
        }
    }
}

/// What the last word holds besides the body, as a little-endian number.
#[inline(always)]
fn last_word(from: Padded<'_>) -> u64 {
    u64::from(from.trailer.unwrap_or(0)) << 56
}

/// At most 16 bytes and then zeros, as little-endian numbers.
#[inline(always)]
fn words_of(body: &[u8]) -> [u64; 2] {
    let len = body.len();
    if let (9.., Some(first), Some(last)) = (len, body.first_chunk(), body.last_chunk()) {
        let overlap = len.wrapping_neg() % 8;
        [u64::from_le_bytes(*first), u64::from_le_bytes(*last) >> (8 * overlap)]
    } else if let (Some(first), Some(last)) = (body.first_chunk(), body.last_chunk()) {
        let [first, last] = [first, last].map(|half| u64::from(u32::from_le_bytes(*half)));
        [first | last << (8 * (len - 4)), 0]
    } else {
        let byte = |at: usize| body.get(at).map_or(0, |&byte| u64::from(byte) << (8 * at));
        [byte(0) | byte(1) | byte(2), 0]
    }
}

/// Copies all of a body, except perhaps its first four bytes.
///
/// # Safety
///
/// `body` has from 16 to [`LONGEST_BODY`] bytes, and `to` room for them. It has at most 80 if it
/// `is_short`, and otherwise at least 80.
#[inline(always)]
unsafe fn copy_body(body: &[u8], to: NonNull<u8>, is_short: bool) {
    let len = body.len();
    // SAFETY: the caller's promise. The pieces overlap, and each lies within the body.
    unsafe {
        let piece = |at: usize| to.add(at).cast().write(load::<16>(body, at));
        let four = |at: usize| to.add(at).cast().write(load::<64>(body, at));
        if !is_short {
            four(0);
            if len > 128 {
                four(64);
            }
            return four(len - 64);
        }
        piece(len - 16);
        // Whole segments come last, since a load that spans several stores has to wait for them.
        if len >= 52 {
            [4, 20, 36].into_iter().for_each(piece);
            if len >= 68 {
                piece(52);
            }
        } else if len >= 36 {
            [4, 20].into_iter().for_each(piece);
        } else if len >= 20 {
            piece(4);
        }
    }
}
