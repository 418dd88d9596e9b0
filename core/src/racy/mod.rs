//! Copying to and from memory that a peer or a device may be writing.
//!
//! A plain copy would be a data race, and would let the compiler read the source again in place
//! of a copy that has been checked. These calls act as relaxed atomic accesses of single bytes, in
//! no particular order, so a race causes wrong bytes and nothing worse. They order nothing: a
//! completion or a barrier does that.
//!
//! The work is done by `memcpy` and by single loads and stores, where the compiler cannot see
//! them. Miri and the sanitizers get the atomic accesses themselves, and so can check the callers.

#[cfg_attr(any(miri, sanitized), path = "bytewise.rs")]
#[cfg_attr(not(any(miri, sanitized)), path = "opaque.rs")]
mod access;

/// Copies `len` bytes. Either side may be written by others meanwhile.
///
/// # Safety
///
/// `from` is readable and initialised, and `to` writable, for `len` bytes. The two do not
/// overlap. Whatever else touches them meanwhile is a device, another process or this module, or
/// only reads `from`.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: passed on to the caller.
    unsafe { access::copy::<true>(from, to, len) }
}

/// Sets `len` bytes to `value`. They may be read or written by others meanwhile.
///
/// # Safety
///
/// As for the destination of [`copy`].
#[inline(always)]
pub unsafe fn fill(to: *mut u8, value: u8, len: usize) {
    // SAFETY: passed on to the caller.
    unsafe { access::fill(to, value, len) }
}

/// A [`copy`] into private memory, which the compiler may then keep in registers.
///
/// # Safety
///
/// As for [`copy`], and nothing else touches `to`.
#[inline(always)]
pub(crate) unsafe fn copy_out(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: passed on to the caller.
    unsafe { access::copy::<false>(from, to, len) }
}

/// # Safety
///
/// As for the source of [`copy`].
#[inline(always)]
pub(crate) unsafe fn load_u8(at: *const u8) -> u8 {
    // Miri refuses a reference to an atomic in memory that the caller may only read.
    #[cfg(miri)]
    {
        use core::intrinsics::{AtomicOrdering, atomic_load};
        // SAFETY: passed on to the caller.
        unsafe { atomic_load::<u8, { AtomicOrdering::Relaxed }>(at) }
    }
    #[cfg(not(miri))]
    {
        use core::sync::atomic::{AtomicU8, Ordering};
        // SAFETY: passed on to the caller.
        unsafe { AtomicU8::from_ptr(at.cast_mut()) }.load(Ordering::Relaxed)
    }
}

/// # Safety
///
/// As for the source of [`copy`], and `at` is a multiple of 4.
#[inline(always)]
pub(crate) unsafe fn load_u32(at: *const u8) -> u32 {
    // SAFETY: passed on to the caller.
    unsafe { access::load_u32(at) }
}
