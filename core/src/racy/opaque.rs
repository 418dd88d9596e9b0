//! Machine code that the compiler cannot look into. The callers in `racy` state the contracts.
//!
//! To the compiler, assembly and a call to an unknown address may be any Rust code with the same
//! effect, and here that is `bytewise.rs`. A processor has no undefined races, and the control
//! flow of `memcpy` does not depend on the bytes that it moves.

use core::ffi::{c_int, c_void};
use core::sync::atomic::{AtomicU32, Ordering};

type Memcpy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
type Memset = unsafe extern "C" fn(*mut c_void, c_int, usize) -> *mut c_void;

// Rust's `core` needs these on every target, so they are always there.
unsafe extern "C" {
    fn memcpy(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void;
    fn memset(to: *mut c_void, value: c_int, len: usize) -> *mut c_void;
}

static MEMCPY: Memcpy = memcpy;
static MEMSET: Memset = memset;

/// The compiler may assume nothing about the result of a volatile read.
#[inline(always)]
fn unknown<F: Copy>(function: &'static F) -> F {
    // SAFETY: it is a reference.
    unsafe { core::ptr::read_volatile(function) }
}

#[inline(always)]
pub(super) unsafe fn copy<const TO_SHARED: bool>(from: *const u8, to: *mut u8, len: usize) {
    // Firmware is short of room for inline copies, and may trap on unaligned ones.
    #[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), target_os = "linux"))]
    if len <= short::MAX {
        // SAFETY: passed on to the caller.
        return unsafe { short::copy::<TO_SHARED>(from, to, len) };
    }
    // SAFETY: passed on to the caller.
    unsafe { unknown(&MEMCPY)(to.cast(), from.cast(), len) };
}

#[inline(always)]
pub(super) unsafe fn fill(to: *mut u8, value: u8, len: usize) {
    // SAFETY: passed on to the caller.
    unsafe { unknown(&MEMSET)(to.cast(), value.into(), len) };
}

#[inline(always)]
pub(super) unsafe fn load_u32(at: *const u8) -> u32 {
    // SAFETY: passed on to the caller. No store of another size is visible to the compiler.
    unsafe { AtomicU32::from_ptr(at.cast_mut().cast()) }.load(Ordering::Relaxed)
}

#[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), target_os = "linux"))]
#[path = "short.rs"]
mod short;
