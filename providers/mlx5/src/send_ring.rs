//! Building send entries in place, and counting them when they finish.
//!
//! Short entries are stored as whole 64-bit words. The BlueFlame copy reads them straight back, and a
//! load that spans several narrower stores has to wait for all of them.

mod gather;
mod padded;

use core::hint::cold_path;
use core::mem::offset_of;
use core::ptr::NonNull;

use immring_core::layout::mlx5::{
    BLOCK_BYTES, Control, Data, INLINE, MAX_SEGMENTS, RemoteAddress, SEGMENT_BYTES, flag,
};
use immring_core::provider::{Flags, Local, Page, Remote};
use zerocopy::big_endian::{U32, U64};
use zerocopy::transmute;

pub(crate) use self::padded::{LONGEST_BODY, fits};

/// Sixteen bytes of an entry, in memory order.
pub(crate) type Segment = [u64; 2];
/// Sixty-four bytes of the ring.
pub(crate) type Block = [u64; 8];

/// The longest inline payload with which a WRITE fits one block.
const SHORT_INLINE: usize = BLOCK_BYTES - 2 * SEGMENT_BYTES - 4;
/// RISC-V assembles an unaligned word from bytes, which would add some 300 bytes to every
/// caller. There, all inline payload goes through `memcpy`.
const UNALIGNED_LOADS: bool = !cfg!(any(target_arch = "riscv32", target_arch = "riscv64"));
/// Firmware has no room for that shortcut.
const COUNTS_RUNS: bool = !cfg!(target_os = "none");
/// Where in an entry its length in segments is.
const SEGMENTS_OFFSET: usize = offset_of!(Control, segments) + 3;
/// One more in the counter, in the first word of a control segment taken as big-endian.
const COUNTER_STEP: u64 = 1 << 40;

// The trait's flags go to the device as they are.
const _: () = assert!(Flags::SIGNALLED.bits() == flag::SIGNALLED);
const _: () = assert!(Flags::FENCE.bits() == flag::FENCE);

/// The parts of a control segment that the caller chooses.
#[derive(Clone, Copy)]
pub(crate) struct Operation {
    pub(crate) imm: u32,
    pub(crate) opcode: u8,
    pub(crate) flags: Flags,
}

/// The send ring and its counters, which count blocks modulo 2^16.
#[derive(Debug)]
pub(crate) struct SendRing {
    start: NonNull<Block>,
    /// The first block of the newest entry.
    newest: NonNull<Block>,
    /// The queue pair's number, shifted to its place in a control segment.
    number: u32,
    mask: u16,
    posted: u16,
    retired: u16,
    /// Where the newest entry of several blocks ends. Once that is retired, blocks and requests
    /// count alike. A value left from an earlier lap of the counter only costs a walk.
    wide_end: u16,
    /// From here to there, every entry has `run_width` blocks, so that counting them takes no walk.
    run_start: u16,
    run_width: u16,
}

impl SendRing {
    /// # Safety
    ///
    /// `start` has `blocks` blocks, a power of two, which only this value writes while it lives.
    pub(crate) unsafe fn new(
        start: NonNull<Block>,
        blocks: u16,
        number: u32,
        posted: u16,
        retired: u16,
    ) -> Self {
        let (number, mask) = (number << 8, blocks.wrapping_sub(1));
        Self {
            start,
            newest: start,
            number,
            mask,
            posted,
            retired,
            wide_end: posted,
            run_start: posted,
            run_width: 2,
        }
    }

    #[inline(always)]
    pub(crate) fn number(&self) -> u32 {
        self.number >> 8
    }

    #[inline(always)]
    pub(crate) fn posted(&self) -> u16 {
        self.posted
    }

    pub(crate) fn retired(&self) -> u16 {
        self.retired
    }

    #[inline(always)]
    pub(crate) fn blocks(&self) -> u32 {
        u32::from(self.mask) + 1
    }

    #[inline(always)]
    pub(crate) fn newest(&self) -> NonNull<Block> {
        self.newest
    }

    /// Whether `count` blocks from `counter` on lie in a row.
    #[inline(always)]
    pub(crate) fn is_unbroken(&self, counter: u16, count: u16) -> bool {
        u32::from(counter & self.mask) + u32::from(count) - 1 <= u32::from(self.mask)
    }

    /// The block that a counter names.
    #[inline(always)]
    pub(crate) fn block(&self, counter: u16) -> NonNull<Block> {
        // SAFETY: the mask keeps the index within the ring.
        unsafe { self.start.add(usize::from(counter & self.mask)) }
    }

    /// Posts an entry of one block: a control segment, `head`, and `data` unless it is empty.
    #[inline(always)]
    pub(crate) fn post_registered<const N: usize>(
        &mut self,
        operation: Operation,
        head: [Segment; N],
        data: Local,
    ) {
        const { assert!(N <= 2) };
        let entry = self.begin(operation, head, 1 + N + usize::from(data.len != 0));
        if data.len != 0 {
            // SAFETY: a block has four segments.
            unsafe { store_segment(entry.cast::<Segment>().add(1 + N), data_segment(data)) };
        }
    }

    /// Posts what [`post_registered`](Self::post_registered) would for each page. None is empty.
    #[inline(never)]
    pub(crate) fn post_pages(&mut self, operation: Operation, grant: Remote, mut pages: &[Page]) {
        while !pages.is_empty() {
            // Up to the end of the ring neither the address nor the counter wraps.
            let room = usize::from(!self.posted & self.mask) + 1;
            let run;
            (run, pages) = pages.split_at(room.min(pages.len()));
            let [first, second] = self.control(operation, 3);
            let (mut first, mut entry) = (u64::from_be(first), self.block(self.posted));
            for page in run {
                // SAFETY: the run's blocks lie in the ring, and each has four segments.
                unsafe {
                    let segments = entry.cast::<Segment>();
                    store_segment(segments, [first.to_be(), second]);
                    store_segment(segments.add(1), remote_segment(grant.offset(page.offset)));
                    store_segment(segments.add(2), data_segment(page.local()));
                    entry = entry.add(1);
                }
                first = first.wrapping_add(COUNTER_STEP);
            }
            self.posted = self.posted.wrapping_add(run.len() as u16);
            self.newest = self.block(self.posted.wrapping_sub(1));
        }
    }

    /// Posts a control segment, `head`, and `payload` unless it is empty.
    ///
    /// # Safety
    ///
    /// The entry is no longer than the ring.
    #[inline(always)]
    pub(crate) unsafe fn post_inline<const N: usize>(
        &mut self,
        operation: Operation,
        head: [Segment; N],
        payload: &[u8],
    ) {
        const { assert!(N <= 1) };
        let len = payload.len();
        let entry = self.begin(operation, head, 1 + N + inline_segments(len));
        if UNALIGNED_LOADS && let [marker] = *payload {
            // SAFETY: the word is in the entry's first block.
            let word = unsafe { entry.cast::<u64>().add(2 + 2 * N) };
            // SAFETY: as above.
            return unsafe { word.write_volatile(first_word(len, [marker, 0, 0, 0])) };
        }
        if !UNALIGNED_LOADS || !(8..=SHORT_INLINE).contains(&len) {
            // SAFETY: the caller's promise.
            return unsafe { self.finish_inline(1 + N, payload) };
        }
        // SAFETY: the length word and at most 28 bytes fill at most the block's last four words.
        // Each load is within the payload, which has at least eight bytes.
        unsafe {
            let words = entry.cast::<u64>().add(2 + 2 * N);
            words.write_volatile(first_word(len, load(payload, 0)));
            if len > 12 {
                words.add(1).write_volatile(u64::from_ne_bytes(load(payload, 4)));
                if len > 20 {
                    words.add(2).write_volatile(u64::from_ne_bytes(load(payload, 12)));
                }
            }
            words.add((len + 3) / 8).write_volatile(last_word(payload));
        }
    }

    /// Posts an inline payload of one to three whole words, as a ring's records are, and returns a
    /// copy of the block, to ring with at once: it does not become the [newest](Self::newest).
    /// With any other length it does nothing.
    #[inline(always)]
    pub(crate) fn post_words(
        &mut self,
        operation: Operation,
        head: Segment,
        payload: &[u8],
    ) -> Option<Block> {
        let (words @ ([_] | [_, _] | [_, _, _]), []) = payload.as_chunks::<8>() else {
            return None;
        };
        let word = |index| words.get(index).map_or(0, |bytes| u64::from_le_bytes(*bytes));
        Some(self.post_block(operation, head, payload.len(), [word(0), word(1), word(2)]))
    }

    /// The same for `len` bytes, which `words` hold as little-endian numbers, and then zeros.
    #[inline(always)]
    fn post_block(
        &mut self,
        operation: Operation,
        head: Segment,
        len: usize,
        words: [u64; 3],
    ) -> Block {
        self.store_block([
            self.control(operation, 2 + inline_segments(len)),
            head,
            first_inline_segment(len, words[0], words[1]),
            [join(words[1], words[2]), join(words[2], 0)],
        ])
    }

    /// The same for registered memory that is not empty.
    #[inline(always)]
    pub(crate) fn post_data_block(
        &mut self,
        operation: Operation,
        head: Segment,
        data: Local,
    ) -> Block {
        self.store_block([self.control(operation, 3), head, data_segment(data), [0; 2]])
    }

    #[inline(always)]
    fn store_block(&mut self, segments: [Segment; 4]) -> Block {
        let entry = self.take_block().cast::<Segment>();
        for (index, &segment) in segments.iter().enumerate() {
            // SAFETY: a block has four segments.
            unsafe { store_segment(entry.add(index), segment) };
        }
        transmute!(segments)
    }

    /// Adds a payload of any length to the newest entry, after its first `head` segments.
    ///
    /// # Safety
    ///
    /// The entry is no longer than the ring.
    #[inline(never)]
    unsafe fn finish_inline(&mut self, head: usize, payload: &[u8]) {
        let (entry, len) = (self.newest.cast::<u8>(), payload.len());
        if len == 0 {
            // SAFETY: the byte is in the entry's first block. It counted a segment for the payload.
            unsafe { entry.add(SEGMENTS_OFFSET).write(head as u8) };
            return;
        }
        let more = blocks(head + inline_segments(len)) - 1;
        if more != 0 {
            self.take_wide(self.posted.wrapping_sub(1), more + 1);
        }
        // SAFETY: the length word is in the entry's first block, and the first copy stops at the
        // end of the ring. The rest fits at its start, as the largest entry fits the ring.
        unsafe {
            let length_word = entry.add(head * SEGMENT_BYTES);
            length_word.cast().write(length_word_for(len));
            let to = length_word.add(4);
            let room = self.start.add(self.blocks() as usize).cast::<u8>().offset_from_unsigned(to);
            if len <= room {
                to.as_ptr().copy_from_nonoverlapping(payload.as_ptr(), len);
            } else {
                copy_in_two(payload, to, room, self.start.cast());
            }
        }
    }

    /// Takes a block, and writes the control segment and `head` into it.
    #[inline(always)]
    fn begin<const N: usize>(
        &mut self,
        operation: Operation,
        head: [Segment; N],
        segments: usize,
    ) -> NonNull<Block> {
        const { assert!(N <= 3) };
        let control = self.control(operation, segments);
        let entry = self.take_block();
        self.newest = entry;
        // SAFETY: a block has four segments.
        unsafe {
            store_segment(entry.cast(), control);
            for (index, segment) in head.iter().enumerate() {
                store_segment(entry.cast::<Segment>().add(1 + index), *segment);
            }
        }
        entry
    }

    /// The control segment of the next entry.
    #[inline(always)]
    fn control(&self, operation: Operation, segments: usize) -> Segment {
        transmute!(Control {
            opcode: U32::new(u32::from(self.posted) << 8 | u32::from(operation.opcode)),
            segments: U32::new(self.number | segments as u32),
            reserved: [0; 3],
            flags: operation.flags.bits(),
            imm: U32::new(operation.imm),
        })
    }

    #[inline(always)]
    fn take_block(&mut self) -> NonNull<Block> {
        let block = self.block(self.posted);
        self.posted = self.posted.wrapping_add(1);
        block
    }

    /// Counts the newest entry, of several `blocks` from `start` on.
    #[inline(always)]
    fn take_wide(&mut self, start: u16, blocks: u16) {
        if COUNTS_RUNS && (start != self.wide_end || blocks != self.run_width) {
            cold_path();
            (self.run_start, self.run_width) = (start, blocks);
        }
        self.posted = start.wrapping_add(blocks);
        self.wide_end = self.posted;
    }

    /// Retires every entry up to the one that starts at `counter`, and returns how many those
    /// are. A counter that starts no unfinished entry retires nothing.
    #[inline(always)]
    pub(crate) fn retire(&mut self, counter: u16) -> u32 {
        let unfinished = self.posted.wrapping_sub(self.retired);
        let before = counter.wrapping_sub(self.retired);
        if before >= unfinished {
            return 0;
        }
        if self.posted.wrapping_sub(self.wide_end) < unfinished {
            return self.retire_among_wide(before);
        }
        if COUNTS_RUNS {
            // The run is over, and must not be taken for part of a later lap.
            self.run_start = self.wide_end;
        }
        self.retired = counter.wrapping_add(1);
        u32::from(before) + 1
    }

    /// Retires up to the entry that has `before` unfinished blocks before it.
    #[inline(never)]
    fn retire_among_wide(&mut self, before: u16) -> u32 {
        let until_end = self.wide_end.wrapping_sub(self.retired);
        if COUNTS_RUNS
            && before < until_end
            && until_end <= self.wide_end.wrapping_sub(self.run_start)
            && before.checked_rem(self.run_width) == Some(0)
        {
            self.retired = self.retired.wrapping_add(before + self.run_width);
            return u32::from(before / self.run_width) + 1;
        }
        self.retire_by_walking(before)
    }

    /// The same, by following the entries' own lengths.
    fn retire_by_walking(&mut self, before: u16) -> u32 {
        // This counts in bytes, which saves each step two shifts.
        let bytes = |blocks: u16| usize::from(blocks) * BLOCK_BYTES;
        let (start, mask) = (bytes(self.retired), bytes(self.mask));
        let next = |at: usize| {
            // SAFETY: the mask keeps the block in the ring.
            let segments = unsafe { segments_at(self.start.byte_add(at & mask)) };
            at + (segments.wrapping_sub(1) & MAX_SEGMENTS & !3) * SEGMENT_BYTES + BLOCK_BYTES
        };
        let (mut at, mut requests) = (start, 1);
        while at < start + bytes(before) {
            (at, requests) = (next(at), requests + 1);
        }
        let walked = next(at) - start;
        if at != start + bytes(before) || walked > bytes(self.posted.wrapping_sub(self.retired)) {
            return 0;
        }
        self.retired = self.retired.wrapping_add((walked / BLOCK_BYTES) as u16);
        requests
    }
}

/// The length in segments of the entry that starts at `entry`.
///
/// # Safety
///
/// `entry` is a block of a send ring.
#[inline(always)]
pub(crate) unsafe fn segments_at(entry: NonNull<Block>) -> usize {
    // SAFETY: the byte is within the block, and the device only reads this ring.
    let low_byte = unsafe { entry.cast::<u8>().add(SEGMENTS_OFFSET).read() };
    usize::from(low_byte) & MAX_SEGMENTS
}

/// The blocks that an entry of this many segments takes.
#[inline(always)]
pub(crate) fn blocks(segments: usize) -> u16 {
    segments.div_ceil(BLOCK_BYTES / SEGMENT_BYTES) as u16
}

/// The segments that inline payload takes, with its length word.
#[inline(always)]
pub(crate) fn inline_segments(len: usize) -> usize {
    (len + 3) / SEGMENT_BYTES + 1
}

// Plain RISC-V cannot swap bytes in one instruction, so there each copy of these two would take
// some 150 bytes of a firmware image.
#[cfg_attr(all(target_arch = "riscv64", not(target_feature = "zbb")), inline(never))]
#[cfg_attr(not(all(target_arch = "riscv64", not(target_feature = "zbb"))), inline(always))]
pub(crate) fn remote_segment(remote: Remote) -> Segment {
    let (addr, key) = (U64::new(remote.addr), U32::new(remote.key));
    transmute!(RemoteAddress { addr, key, reserved: U32::ZERO })
}

#[cfg_attr(all(target_arch = "riscv64", not(target_feature = "zbb")), inline(never))]
#[cfg_attr(not(all(target_arch = "riscv64", not(target_feature = "zbb"))), inline(always))]
pub(crate) fn data_segment(local: Local) -> Segment {
    let (len, key) = (U32::new(local.len), U32::new(local.key));
    transmute!(Data { len, key, addr: U64::new(local.addr) })
}

/// # Safety
///
/// `at` is a segment of a ring that the caller may write.
#[inline(always)]
pub(crate) unsafe fn store_segment(at: NonNull<Segment>, [first, second]: Segment) {
    // SAFETY: the caller's promise. Volatile stores are neither split nor merged.
    unsafe {
        at.cast::<u64>().write_volatile(first);
        at.cast::<u64>().add(1).write_volatile(second);
    }
}

/// Copies `room` bytes to `first`, and the rest to `second`.
///
/// # Safety
///
/// The payload is longer than `room`, and both places can take their part.
#[cold]
#[inline(never)]
unsafe fn copy_in_two(payload: &[u8], first: NonNull<u8>, room: usize, second: NonNull<u8>) {
    // SAFETY: the caller's promise.
    unsafe {
        first.as_ptr().copy_from_nonoverlapping(payload.as_ptr(), room);
        second.as_ptr().copy_from_nonoverlapping(payload.as_ptr().add(room), payload.len() - room);
    }
}

#[inline(always)]
fn length_word_for(len: usize) -> [u8; 4] {
    (len as u32 | INLINE).to_be_bytes()
}

/// The length word moves a payload on by four bytes, so each word of the entry joins halves of two
/// of the payload's. Those are little-endian numbers.
#[inline(always)]
fn join(before: u64, after: u64) -> u64 {
    (before >> 32 | after << 32).to_le()
}

#[inline(always)]
fn first_inline_segment(len: usize, first: u64, second: u64) -> Segment {
    let length = u64::from(u32::from_le_bytes(length_word_for(len))) << 32;
    [join(length, first), join(first, second)]
}

/// The length word, followed by the payload's first four bytes.
#[inline(always)]
fn first_word(len: usize, start: [u8; 4]) -> u64 {
    transmute!([length_word_for(len), start])
}

/// The word in which the payload ends, padded with zeros.
///
/// # Safety
///
/// The payload has at least eight bytes.
#[inline(always)]
unsafe fn last_word(payload: &[u8]) -> u64 {
    let padding = 4_usize.wrapping_sub(payload.len()) % 8;
    // SAFETY: the caller's promise.
    let end = u64::from_le_bytes(unsafe { load(payload, payload.len() - 8) });
    (end >> (8 * padding)).to_le()
}

/// # Safety
///
/// `payload` has `N` bytes at `offset`.
#[inline(always)]
unsafe fn load<const N: usize>(payload: &[u8], offset: usize) -> [u8; N] {
    // SAFETY: the caller's promise; bytes need no alignment.
    unsafe { payload.as_ptr().add(offset).cast::<[u8; N]>().read() }
}
