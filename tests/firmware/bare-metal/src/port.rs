//! A platform with the hooks that the features ask for.

use core::ptr::NonNull;

use immring_core::provider::Cache;
use immring_mlx5::{IndexDoorbell, Platform};

use crate::Cpu;

#[derive(Clone)]
pub(crate) struct Port;

macro_rules! barriers {
    ($($method:ident),*) => {$(
        #[inline(always)]
        fn $method(&self) {
            Cpu.$method();
        }
    )*};
}

// SAFETY: the barriers are the CPU's, and the rest is measured and never run.
unsafe impl Platform for Port {
    barriers!(write_barrier, read_barrier, release_barrier, flush_writes);

    #[inline(always)]
    unsafe fn write_block(&self, register: NonNull<[u64; 8]>, block: NonNull<[u64; 8]>) {
        // SAFETY: passed on to the caller.
        unsafe { Cpu.write_block(register, block) };
    }

    fn cache(&self) -> Option<&dyn Cache> {
        cfg!(feature = "cache").then_some(self)
    }

    fn index_doorbell(&self) -> Option<&dyn IndexDoorbell> {
        cfg!(feature = "index-doorbell").then_some(self)
    }

    #[cfg(feature = "transfers")]
    fn stop(&mut self, queue_pair: u32) -> Result<(), immring_core::provider::Fault> {
        command(0, queue_pair as usize);
        Ok(())
    }
}

/// Stands for whatever the platform does with one word.
#[inline(always)]
fn command(register: usize, word: usize) {
    // SAFETY: this is measured, and never run.
    unsafe { (0x4000_0000 as *mut usize).add(register).write_volatile(word) };
}

#[inline(never)]
fn for_each_line(register: usize, start: *const u8, len: usize) {
    let mut line = start.addr() & !63;
    while line < start.addr() + len {
        command(register, line);
        line += 64;
    }
}

// SAFETY: this is measured, and never run.
unsafe impl Cache for Port {
    #[inline(always)]
    unsafe fn clean(&self, start: *const u8, len: usize) {
        for_each_line(1, start, len);
    }

    #[inline(always)]
    unsafe fn invalidate(&self, start: *const u8, len: usize) {
        for_each_line(2, start, len);
    }
}

impl IndexDoorbell for Port {
    fn ring(&self, queue_pair: u32, producer: u16) {
        command(3, queue_pair as usize);
        command(4, producer.into());
    }

    fn arm(&self, completion_queue: u32, consumer: u32, sequence: u8) {
        command(5, completion_queue as usize);
        command(6, consumer as usize | usize::from(sequence) << 28);
    }
}
