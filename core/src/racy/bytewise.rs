//! The definition, one atomic byte at a time. The callers in `racy` state the contracts.

use core::sync::atomic::{AtomicU8, Ordering};

pub(super) unsafe fn copy<const TO_SHARED: bool>(from: *const u8, to: *mut u8, len: usize) {
    for at in 0..len {
        // SAFETY: the byte lies within both spans.
        unsafe { fill(to.add(at), super::load_u8(from.add(at)), 1) };
    }
}

pub(super) unsafe fn fill(to: *mut u8, value: u8, len: usize) {
    for at in 0..len {
        // SAFETY: the byte lies within the span.
        unsafe { AtomicU8::from_ptr(to.add(at)) }.store(value, Ordering::Relaxed);
    }
}

pub(super) unsafe fn load_u32(at: *const u8) -> u32 {
    // SAFETY: each byte lies within the word.
    u32::from_ne_bytes(core::array::from_fn(|nth| unsafe { super::load_u8(at.add(nth)) }))
}
