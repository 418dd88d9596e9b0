//! The no_std crates in one static library, which `cargo xtask cross` links and measures.
//!
//! It has a panic handler and no allocator, so it builds only if nothing needs `std` or `alloc`.
//! Each exported function is one call of an mlx5 channel, as firmware would make it.

#![no_std]

mod additions;
mod port;

use core::mem::MaybeUninit;

use immring_core::Error;
use immring_core::handover::{Description, Invalid};
use immring_core::provider::{Completion, CompletionQueue};
use immring_mlx5::{Mlx5CompletionQueue, Mlx5QueuePair};
use {immring_iwarp as _, immring_rxe as _, immring_shm as _, immring_sim as _, immring_siw as _};

use self::port::Port;

type Own = Mlx5CompletionQueue<Port>;
#[cfg(not(feature = "shared"))]
type Completions = Own;
#[cfg(feature = "shared")]
type Completions = immring_core::demux::Member<'static, Own>;
#[cfg(not(feature = "transfers"))]
type Link = immring_core::Link<Mlx5QueuePair<Port>, Completions>;
#[cfg(feature = "transfers")]
type Link = immring_core::buffers::BufferedLink<Mlx5QueuePair<Port>, Completions, 4>;

cfg_select! {
    target_arch = "arm" => {
        /// A 32-bit CPU that the provider knows nothing of.
        struct Cpu;

        macro_rules! barriers {
            ($($method:ident => $instruction:literal,)*) => {$(
                fn $method(&self) {
                    // SAFETY: a barrier changes no register and no memory.
                    unsafe { core::arch::asm!($instruction, options(nostack, preserves_flags)) }
                }
            )*};
        }

        // SAFETY: these order all accesses, and nothing else shares the doorbell page.
        unsafe impl immring_mlx5::Platform for Cpu {
            barriers! {
                write_barrier => "dmb sy",
                read_barrier => "dmb sy",
                release_barrier => "dmb sy",
                flush_writes => "dsb sy",
            }
        }
    }
    _ => {
        use immring_mlx5::Native as Cpu;
    }
}

/// As large as a channel's fixed state.
#[unsafe(no_mangle)]
static mut CHANNEL_STATE: MaybeUninit<Link> = MaybeUninit::uninit();

#[unsafe(no_mangle)]
unsafe fn channel_attach(
    link: &mut MaybeUninit<Link>,
    bytes: &[u8],
    offset: u64,
    #[cfg(feature = "shared")] queue: &'static additions::shared::Queue,
) -> Result<(), Invalid> {
    let mut description = Description::from_bytes(bytes)?;
    description.translate(|_, address, _| address.checked_sub(offset))?;
    // SAFETY: this is measured, and never run.
    let attached = unsafe { immring_mlx5::attach(&description, Port) }?;
    #[cfg(feature = "shared")]
    // SAFETY: as above.
    let attached = unsafe { queue.adopt(attached, 0) }.map_err(|_| Invalid::Provider)?;
    #[cfg(feature = "transfers")]
    let attached = Link::new(attached, Default::default());
    link.write(attached);
    Ok(())
}

#[unsafe(no_mangle)]
fn channel_send(link: &Link, message: &[u8]) -> Result<(), Error> {
    link.try_send(message)
}

#[unsafe(no_mangle)]
fn channel_commit(link: &Link, len: usize, fill: u8) -> Result<(), Error> {
    let mut slot = link.try_reserve(len)?;
    slot.fill(fill);
    slot.commit();
    Ok(())
}

#[unsafe(no_mangle)]
fn channel_flush(link: &Link) -> Result<(), Error> {
    link.try_flush()
}

#[unsafe(no_mangle)]
fn channel_receive(link: &Link, into: &mut [u8]) -> Result<Option<usize>, Error> {
    Ok(link.try_recv()?.map(|message| message.copy_to(0, into)))
}

#[unsafe(no_mangle)]
fn channel_poll(link: &Link) -> Result<(), Error> {
    link.poll()
}

#[unsafe(no_mangle)]
fn channel_close(link: &Link) -> Result<(), Error> {
    link.try_close()
}

/// The calls that the footprint leaves out, but which must not panic either.
#[unsafe(no_mangle)]
fn channel_upkeep(link: &Link, cause: Error) -> Result<(u64, bool), Error> {
    link.probe();
    link.arm()?;
    link.shutdown()?;
    let ready = link.is_readable() || link.is_writable(0) || link.is_pinned();
    link.fail(cause);
    link.stop().map(|()| (link.signs_of_life(), ready))
}

/// One ring of the doorbell and nothing else, for reading its barriers.
#[unsafe(no_mangle)]
fn provider_ring(qp: &mut Mlx5QueuePair<Port>) {
    _ = immring_core::provider::QueuePair::ring(qp);
}

/// Likewise one poll.
#[unsafe(no_mangle)]
fn provider_poll(cq: &mut Own) -> Option<Completion> {
    cq.poll()
}

/// Shows that the check for panics can fail.
#[unsafe(no_mangle)]
fn may_panic(bytes: &[u8], index: usize) -> u8 {
    bytes[index]
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // Defined nowhere, so the link fails if the linker has to keep this.
    unsafe extern "C" {
        safe fn immring_a_panic_is_reachable() -> !;
    }
    immring_a_panic_is_reachable()
}
