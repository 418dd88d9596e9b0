//! The NIC's only access to the driver's memory.

use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicU8, AtomicU32, Ordering};

/// A range of memory that the driver may be using at the same time.
///
/// Every access is checked against the range, so a bug in the model panics.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    start: *mut u8,
    len: usize,
}

impl Span {
    pub(crate) const EMPTY: Self = Self { start: NonNull::dangling().as_ptr(), len: 0 };

    /// # Safety
    /// The range stays valid, for the accesses made, while the span or a part of it is used.
    pub(crate) unsafe fn new(start: *mut u8, len: usize) -> Self {
        if len == 0 { Self::EMPTY } else { Self { start, len } }
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "DMA outside its range");
        Self { start: self.start.wrapping_add(offset), len }
    }

    pub(crate) fn read<const N: usize>(self, offset: usize) -> [u8; N] {
        // SAFETY: `part` checked the range, and bytes need no alignment.
        unsafe { self.part(offset, N).start.cast::<[u8; N]>().read() }
    }

    pub(crate) fn be32(self, offset: usize) -> u32 {
        u32::from_be_bytes(self.read(offset))
    }

    pub(crate) fn be64(self, offset: usize) -> u64 {
        u64::from_be_bytes(self.read(offset))
    }

    /// Reads a doorbell record, and with it whatever the driver wrote first.
    pub(crate) fn record(self, word: usize) -> u32 {
        let word = self.part(word * 4, 4).start.cast::<u32>();
        assert!(word.is_aligned(), "misaligned doorbell record");
        // SAFETY: in range and aligned.
        u32::from_be(unsafe { AtomicU32::from_ptr(word) }.load(Ordering::Acquire))
    }

    /// Stores one byte after everything written so far.
    pub(crate) fn publish(self, offset: usize, byte: u8) {
        // SAFETY: `part` checked the range.
        unsafe { AtomicU8::from_ptr(self.part(offset, 1).start) }.store(byte, Ordering::Release);
    }

    pub(crate) fn write(self, offset: usize, bytes: &[u8]) {
        // SAFETY: `part` checked the range. A loopback transfer may overlap, which `copy` allows.
        unsafe { ptr::copy(bytes.as_ptr(), self.part(offset, bytes.len()).start, bytes.len()) }
    }

    /// Like `write`, but no byte becomes visible before those below it.
    pub(crate) fn write_ascending(self, offset: usize, bytes: &[u8]) {
        for (at, &byte) in bytes.iter().enumerate() {
            self.publish(offset + at, byte);
        }
    }

    pub(crate) fn clear(self) {
        // SAFETY: the whole span is valid.
        unsafe { self.start.write_bytes(0, self.len) }
    }

    /// The bytes, to be copied or compared at once.
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the span is valid, and a driver leaves posted memory alone.
        unsafe { core::slice::from_raw_parts(self.start, self.len) }
    }
}
