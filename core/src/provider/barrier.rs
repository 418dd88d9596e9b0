//! Barriers that order the CPU's accesses as a device on PCIe sees them. Rust's fences cover only
//! other CPUs.
//!
//! On x86-64 and aarch64, the write and read barriers are those that Linux uses for coherent DMA,
//! and the flush is UCX's for a register that threads take turns at. riscv64 has rdma-core's. Other
//! CPUs get Rust's strongest fence, which may not be enough for a device there.

/// Issues this CPU's instruction. Without `nomem`, even an empty one stops the compiler.
macro_rules! barrier {
    (x86_64: $x86_64:literal, aarch64: $aarch64:literal, riscv64: $riscv64:literal) => {
        // SAFETY: a barrier changes no register and no memory.
        #[allow(unused_unsafe, reason = "the fence is safe")]
        unsafe {
            cfg_select! {
                target_arch = "x86_64" => core::arch::asm!($x86_64, options(nostack, preserves_flags)),
                target_arch = "aarch64" => core::arch::asm!($aarch64, options(nostack, preserves_flags)),
                target_arch = "riscv64" => core::arch::asm!($riscv64, options(nostack, preserves_flags)),
                _ => core::sync::atomic::fence(core::sync::atomic::Ordering::SeqCst),
            }
        }
    };
}

/// Keeps earlier stores to memory before later ones.
#[inline(always)]
pub fn write() {
    barrier!(x86_64: "", aarch64: "dmb oshst", riscv64: "fence ow,ow");
}

/// Keeps earlier loads from memory before later ones, as x86-64 always does.
#[inline(always)]
pub fn read() {
    barrier!(x86_64: "", aarch64: "dmb oshld", riscv64: "fence ir,ir");
}

/// Keeps earlier loads and stores before later stores, as x86-64 always does.
#[inline(always)]
pub fn release() {
    barrier!(x86_64: "", aarch64: "dmb osh", riscv64: "fence iorw,ow");
}

/// Keeps earlier stores, write-combined ones included, before any later store: to a register, or
/// the one that lets another thread at the register.
#[inline(always)]
pub fn flush_writes() {
    barrier!(x86_64: "sfence", aarch64: "dmb oshst", riscv64: "fence ow,ow");
}
