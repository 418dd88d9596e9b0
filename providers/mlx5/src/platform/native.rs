//! The platform of x86-64, aarch64 and riscv64.

#[allow(unused_imports, reason = "some CPUs override no copy")]
use core::ptr::NonNull;

use immring_core::provider::barrier;

use super::Platform;

/// The [`Platform`] of a CPU that reaches the device over PCIe.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Native;

// SAFETY: on these three CPUs core's barriers reach a device, and a doorbell is one store.
unsafe impl Platform for Native {
    #[inline(always)]
    fn write_barrier(&self) {
        barrier::write();
    }

    #[inline(always)]
    fn read_barrier(&self) {
        barrier::read();
    }

    #[inline(always)]
    fn release_barrier(&self) {
        barrier::release();
    }

    #[inline(always)]
    fn flush_writes(&self) {
        barrier::flush_writes();
    }

    /// Some cores combine a block's stores only if they are one instruction.
    #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
    #[inline(always)]
    unsafe fn write_block(&self, register: NonNull<[u64; 8]>, block: NonNull<[u64; 8]>) {
        // SAFETY: the caller gives 64 bytes on each side, aligned to these elements.
        unsafe {
            core::arch::asm!(
                "ld1 {{v0.2d-v3.2d}}, [{block}]",
                "st1 {{v0.2d-v3.2d}}, [{register}]",
                block = in(reg) block.as_ptr(),
                register = in(reg) register.as_ptr(),
                out("v0") _, out("v1") _, out("v2") _, out("v3") _,
                options(nostack, preserves_flags),
            );
        }
    }

    /// As UCX does it. A write-combining buffer keeps no order among its stores anyway.
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    #[inline(always)]
    unsafe fn copy_block(&self, register: NonNull<[u64; 8]>, block: NonNull<[u64; 8]>) {
        type Vector = core::arch::x86_64::__m128i;
        // SAFETY: the caller gives 64 aligned bytes on each side.
        unsafe {
            for (index, part) in block.cast::<[Vector; 4]>().read().into_iter().enumerate() {
                register.cast::<Vector>().add(index).write_volatile(part);
            }
        }
    }
}
