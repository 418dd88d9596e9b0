//! The platforms of queues that libmlx5 created. Each owns its queue's objects.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use immring_core::provider::{Fault, Status};
use immring_verbs::{Device, DeviceCq, DeviceQp, Error, LibraryCq, LibraryQp, Result, Watch, sys};

use super::register::Register;
use crate::{Mlx5CompletionQueue, Mlx5QueuePair, Platform};

/// Linux's `EACCES`, which the kernel gives a forked child.
const FORKED: i32 = 13;

/// Implements the barriers of [`Platform`] by those of `self.cpu`.
macro_rules! cpu_barriers {
    () => {
        cpu_barriers!(write_barrier, read_barrier, release_barrier, flush_writes);
    };
    ($($barrier:ident),*) => {$(
        #[inline(always)]
        fn $barrier(&self) {
            self.cpu.$barrier();
        }
    )*};
}

cfg_select! {
    any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64") => {
        use crate::Native as Cpu;

        pub(super) fn cpu(_: &Device) -> Result<Cpu> {
            Ok(Cpu)
        }
    }
    _ => {
        /// Has no value, so no queue can exist on this CPU.
        #[derive(Debug)]
        pub(super) enum Cpu {}

        // SAFETY: without a value, no method can be called.
        unsafe impl Platform for Cpu {
            fn write_barrier(&self) {}
            fn read_barrier(&self) {}
            fn release_barrier(&self) {}
            fn flush_writes(&self) {}
        }

        pub(super) fn cpu(device: &Device) -> Result<Cpu> {
            Err(device.unsupported(
                "the mlx5 provider has no barriers for this CPU: use the verbs provider",
            ))
        }
    }
}

/// The [`Platform`] of a completion queue that [`Mlx5`](super::Mlx5) created.
#[derive(Debug)]
pub struct HostedCq {
    pub(super) cpu: Cpu,
    pub(super) cq: Arc<LibraryCq>,
}

// SAFETY: these are the CPU's own barriers, and it stores a doorbell in one piece.
unsafe impl Platform for HostedCq {
    cpu_barriers!();

    #[inline(always)]
    fn note_failure(&self, queue_pair: u32, status: Status, vendor_syndrome: u8) {
        self.cq.note_failure(queue_pair, status, vendor_syndrome.into());
    }
}

impl DeviceCq for Mlx5CompletionQueue<HostedCq> {
    fn event_fd(&self) -> BorrowedFd<'_> {
        self.platform().cq.event_fd()
    }

    fn take_events(&mut self) -> Result<u32> {
        let events = self.platform().cq.take_events()?;
        (0..events).for_each(|_| self.event_received());
        Ok(events)
    }

    fn take_event(&mut self) -> Result<()> {
        if self.platform().cq.take_event()? {
            self.event_received();
        }
        Ok(())
    }

    fn capacity(&self) -> u32 {
        self.platform().cq.capacity()
    }

    fn watch(&self) -> &Watch {
        self.platform().cq.watch()
    }
}

/// The [`Platform`] of a queue pair that [`Mlx5`](super::Mlx5) created.
#[derive(Debug)]
pub struct HostedQp {
    pub(super) cpu: Cpu,
    // The queue pair is destroyed before the register that it uses is given up.
    pub(super) qp: LibraryQp,
    pub(super) register: Register,
}

impl HostedQp {
    /// # Safety
    ///
    /// As for [`Platform::write_doorbell`].
    #[cold]
    #[inline(never)]
    unsafe fn write_shared_doorbell(&self, register: NonNull<u64>, word: u64) {
        let _lock = self.register.lock();
        self.cpu.flush_writes();
        // SAFETY: the caller's promise.
        unsafe { self.cpu.write_doorbell(register, word) };
        // Or the next holder's doorbell could overtake this one, or merge with it.
        self.cpu.flush_writes();
    }
}

// SAFETY: these are the CPU's own barriers, and it stores a doorbell in one piece.
unsafe impl Platform for HostedQp {
    cpu_barriers!();

    #[inline]
    unsafe fn write_doorbell(&self, register: NonNull<u64>, word: u64) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.register.needs_lock() {
                self.write_shared_doorbell(register, word);
            } else {
                self.cpu.write_doorbell(register, word);
            }
        }
    }

    #[inline(always)]
    unsafe fn write_block(&self, register: NonNull<[u64; 8]>, block: NonNull<[u64; 8]>) {
        // SAFETY: the caller's promise.
        unsafe { self.cpu.write_block(register, block) };
    }

    #[inline(always)]
    unsafe fn copy_block(&self, register: NonNull<[u64; 8]>, block: NonNull<[u64; 8]>) {
        // SAFETY: the caller's promise.
        unsafe { self.cpu.copy_block(register, block) };
    }

    /// Resets the queue pair. Destroying it would free the send ring, which `retire` still reads.
    fn stop(&mut self, _: u32) -> Result<(), Fault> {
        let attr = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_RESET, ..Default::default() };
        let reset = self.qp.modify(&attr, sys::IBV_QP_STATE);
        reset.map_err(|error| Fault::Stop(error.raw_os_error().unwrap_or(FORKED)))
    }
}

impl DeviceQp for Mlx5QueuePair<HostedQp> {
    fn modify(&mut self, attr: &sys::ibv_qp_attr, mask: sys::ibv_qp_attr_mask) -> Result<()> {
        if self.stopped {
            return Err(Error::os(
                "change a queue pair's state",
                io::ErrorKind::NotConnected.into(),
            ));
        }
        self.platform.qp.modify(attr, mask)?;
        // A reset zeroes the device's counters and not ours, so nothing may follow it.
        self.stopped = mask & sys::IBV_QP_STATE != 0 && attr.qp_state == sys::IBV_QPS_RESET;
        Ok(())
    }

    fn established(&mut self) {
        self.capabilities |= self.platform.qp.placement().bits() as u8;
    }

    fn vendor_syndrome(&self) -> Option<u32> {
        self.platform.qp.vendor_syndrome()
    }

    fn watch(&self) -> &Watch {
        self.platform.qp.watch()
    }
}
