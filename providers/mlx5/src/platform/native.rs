//! The barriers of x86-64, aarch64 and riscv64.

use super::Platform;

/// The [`Platform`] of a CPU that reaches the device over PCIe.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Native;

/// Issues this CPU's instruction. Without `nomem`, even an empty one stops the compiler.
macro_rules! barrier {
    (x86_64: $x86_64:literal, aarch64: $aarch64:literal, riscv64: $riscv64:literal) => {
        // SAFETY: a barrier changes no register and no memory.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            core::arch::asm!($x86_64, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            core::arch::asm!($aarch64, options(nostack, preserves_flags));
            #[cfg(target_arch = "riscv64")]
            core::arch::asm!($riscv64, options(nostack, preserves_flags));
        }
    };
}

// SAFETY: the write, read and flush barriers are the ones that rdma-core uses for DMA. The
// release barrier also covers earlier loads, which x86-64 never moves past a later store. All
// three CPUs store a doorbell in one piece.
unsafe impl Platform for Native {
    #[inline(always)]
    fn write_barrier(&self) {
        barrier!(x86_64: "", aarch64: "dmb oshst", riscv64: "fence ow,ow");
    }

    #[inline(always)]
    fn read_barrier(&self) {
        barrier!(x86_64: "lfence", aarch64: "dmb oshld", riscv64: "fence ir,ir");
    }

    #[inline(always)]
    fn release_barrier(&self) {
        barrier!(x86_64: "", aarch64: "dmb osh", riscv64: "fence iorw,ow");
    }

    #[inline(always)]
    fn flush_writes(&self) {
        barrier!(x86_64: "sfence", aarch64: "dsb st", riscv64: "fence ow,ow");
    }
}
