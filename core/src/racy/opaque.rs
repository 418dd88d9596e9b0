//! Machine code that the compiler cannot look into. The callers in `racy` state the contracts.
//!
//! To the compiler, assembly and a call to an unknown address may be any Rust code with the same
//! effect, and here that is `bytewise.rs`. A processor has no undefined races, and the control
//! flow of `memcpy` does not depend on the bytes that it moves.

use core::ffi::{c_int, c_void};
use core::sync::atomic::{AtomicU32, Ordering};

// Rust's `core` needs these on every target, so they are always there.
unsafe extern "C" {
    fn memcpy(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void;
    fn memset(to: *mut c_void, value: c_int, len: usize) -> *mut c_void;
}

/// Calls one of them from assembly, which leaves firmware's call graph without unknown edges.
#[cfg(any(target_arch = "riscv32", target_arch = "riscv64"))]
macro_rules! call {
    ($function:ident($to:expr, $what:expr, $len:expr)) => {
        core::arch::asm!("call {}", sym $function, in("a0") $to, in("a1") $what, in("a2") $len,
            clobber_abi("C"))
    };
}

/// Calls one of them through a volatile read, of whose result the compiler may assume nothing.
#[cfg(not(any(target_arch = "riscv32", target_arch = "riscv64")))]
macro_rules! call {
    ($function:ident($to:expr, $what:expr, $len:expr)) => {{
        let function: &unsafe extern "C" fn(_, _, _) -> _ = const { &($function as _) };
        core::ptr::read_volatile(function)($to, $what, $len);
    }};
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
    unsafe { call!(memcpy(to.cast::<c_void>(), from.cast::<c_void>(), len)) };
}

#[inline(always)]
pub(super) unsafe fn fill(to: *mut u8, value: u8, len: usize) {
    // SAFETY: passed on to the caller.
    unsafe { call!(memset(to.cast::<c_void>(), c_int::from(value), len)) };
}

#[inline(always)]
pub(super) unsafe fn load_u32(at: *const u8) -> u32 {
    // SAFETY: passed on to the caller. No store of another size is visible to the compiler.
    unsafe { AtomicU32::from_ptr(at.cast_mut().cast()) }.load(Ordering::Relaxed)
}

#[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), target_os = "linux"))]
#[path = "short.rs"]
mod short;
