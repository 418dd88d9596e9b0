//! The platform of x86-64, aarch64 and riscv64.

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
}
