//! The port: how this core sees the host's memory, orders its accesses and reaches its host.

use core::sync::atomic::{AtomicU32, Ordering};

use defmt::warn;
use immring_core::handover::{Description, Invalid};
use immring_core::provider::Fault;
use immring_mlx5::{Mlx5Link, Platform, Queues};

/// Where the host sees the address that is zero to this core.
pub const HOST_WINDOW: u64 = 0x7f00_0000_0000;

/// The queue pair that the firmware wants stopped, and the one that the host has stopped.
pub static STOP_WANTED: AtomicU32 = AtomicU32::new(0);
pub static STOPPED: AtomicU32 = AtomicU32::new(0);
/// Linux's `EAGAIN`.
const NOT_YET: i32 = 11;

/// A RISC-V core of either width.
#[derive(Clone, Copy)]
pub struct Core;

macro_rules! barriers {
    ($($method:ident => $instruction:literal,)*) => {$(
        fn $method(&self) {
            // SAFETY: a barrier changes no register and no memory.
            unsafe { core::arch::asm!($instruction, options(nostack, preserves_flags)) }
        }
    )*};
}

// SAFETY: these order memory and devices alike. No interrupt handler rings between the halves of a
// doorbell, and the host answers only once it has stopped the queue pair.
unsafe impl Platform for Core {
    barriers! {
        write_barrier => "fence ow,ow",
        read_barrier => "fence ir,ir",
        release_barrier => "fence iorw,ow",
        flush_writes => "fence ow,ow",
    }

    fn stop(&mut self, queue_pair: u32) -> Result<(), Fault> {
        STOP_WANTED.store(queue_pair, Ordering::Release);
        let is_stopped = STOPPED.load(Ordering::Acquire) == queue_pair;
        if is_stopped { Ok(()) } else { Err(Fault::Stop(NOT_YET)) }
    }
}

/// Reads a description that the host has sent.
pub fn read(bytes: &[u8]) -> Result<Description<Queues>, Invalid> {
    let mut description = Description::from_bytes(bytes)?;
    description.translate(|_, address, _| address.checked_sub(HOST_WINDOW))?;
    Ok(description)
}

/// # Safety
///
/// As for [`immring_mlx5::attach`], once the addresses are translated.
pub unsafe fn attach(bytes: &[u8]) -> Result<Mlx5Link<Core>, Invalid> {
    // SAFETY: passed on to the caller.
    let link = read(bytes).and_then(|it| unsafe { immring_mlx5::attach(&it, Core) });
    link.inspect_err(|reason| warn!("firmware: refused a description: {}", reason))
}

/// A description as the host would send it. The model's host has this core's addresses.
pub fn from_the_host(mut description: Description<Queues>) -> Description<Queues> {
    defmt::unwrap!(description.translate(|_, address, _| Some(address + HOST_WINDOW)));
    description
}
