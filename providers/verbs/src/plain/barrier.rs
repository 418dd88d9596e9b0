//! Orders the CPU's accesses against a NIC's. Rust's fences cover only other CPUs.

#[allow(unused_imports, reason = "each architecture needs only some")]
use std::{
    arch::asm,
    sync::atomic::{Ordering, fence},
};

/// Keeps later loads after earlier ones.
#[inline]
pub(super) fn acquire() {
    // SAFETY: a barrier changes no register and no memory.
    #[allow(unused_unsafe, reason = "the fallback is safe")]
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => asm!("lfence", options(nostack, preserves_flags)),
            target_arch = "aarch64" => asm!("dmb oshld", options(nostack, preserves_flags)),
            target_arch = "riscv64" => asm!("fence ir, ir", options(nostack, preserves_flags)),
            _ => fence(Ordering::SeqCst),
        }
    }
}

/// Finishes earlier loads and stores before later stores.
#[inline]
pub(super) fn release() {
    // SAFETY: a barrier changes no register and no memory.
    #[allow(unused_unsafe, reason = "the fallback is safe")]
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => fence(Ordering::Release),
            target_arch = "aarch64" => asm!("dmb osh", options(nostack, preserves_flags)),
            target_arch = "riscv64" => asm!("fence iorw, ow", options(nostack, preserves_flags)),
            _ => fence(Ordering::SeqCst),
        }
    }
}
