//! How the CPU orders its accesses for the device, and writes the device's registers.

mod index;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64"))]
mod native;

use core::ptr::NonNull;

use immring_core::layout::mlx5::BLOCK_BYTES;
use immring_core::provider::{Cache, Fault, Status};
pub use index::IndexDoorbell;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64"))]
pub use native::Native;
use volatile::VolatilePtr;

/// Linux's `EOPNOTSUPP`.
const NOT_SUPPORTED: i32 = 95;

/// Barriers and register writes. Each queue owns one value, which may carry state.
///
/// `Native` serves x86-64, aarch64 and riscv64. Other CPUs, cores behind a
/// [cache](Self::cache) and processors on the NIC that have [their own way](Self::index_doorbell) to
/// ring implement this trait.
///
/// # Safety
///
/// Each barrier orders what it says as the *device* sees it, which Rust's fences do not promise,
/// and stops the compiler from moving memory accesses across it. [`stop`](Self::stop) succeeds
/// only once the device has ended its work, since memory is then freed. No method calls back into
/// the link that owns the queue, nor does what it returns.
///
/// On a 32-bit CPU, the provided [`write_doorbell`](Self::write_doorbell) is two stores, and no
/// other write to the same doorbell page may come between them. If other cores or interrupt
/// handlers ring through that page, override it with one that excludes them.
pub unsafe trait Platform {
    /// Keeps earlier stores to memory before later ones.
    fn write_barrier(&self);

    /// Keeps earlier loads from memory before later ones.
    fn read_barrier(&self);

    /// Keeps earlier loads and stores before later stores.
    fn release_barrier(&self);

    /// Keeps earlier stores, write-combined ones included, before any later store: to a register,
    /// or the one that lets another thread at the register.
    fn flush_writes(&self);

    /// The CPU's data cache, if the device does not snoop it. The answer never changes.
    ///
    /// Each ring then has its lines to itself, and a doorbell record shares its line only with
    /// other records that this CPU writes.
    #[inline(always)]
    fn cache(&self) -> Option<&dyn Cache> {
        None
    }

    /// What rings in place of the registers, if anything does. The answer never changes.
    #[inline(always)]
    fn index_doorbell(&self) -> Option<&dyn IndexDoorbell> {
        None
    }

    /// Hears of each failure that a completion queue reports, with the code that only the vendor
    /// can explain. A link keeps the status alone, so this is the place to log the rest.
    #[inline(always)]
    fn note_failure(&self, queue_pair: u32, status: Status, vendor_syndrome: u8) {
        let _ = (queue_pair, status, vendor_syndrome);
    }

    /// Writes eight bytes to a register. `word` holds them in memory order: do not swap it.
    ///
    /// # Safety
    ///
    /// `register` is a doorbell register from the queue's description.
    #[inline(always)]
    unsafe fn write_doorbell(&self, register: NonNull<u64>, word: u64) {
        // SAFETY: the caller gives a mapped, aligned register.
        unsafe {
            if usize::BITS >= 64 {
                VolatilePtr::new(register).write(word);
            } else {
                write_halves(register, word);
            }
        }
    }

    /// Copies one 64-byte block of a request to a BlueFlame buffer, in ascending order. Never
    /// called if the description's `blueflame_bytes` is zero.
    ///
    /// # Safety
    ///
    /// `register` lies in the queue pair's BlueFlame buffer, and `block` can be read.
    #[inline(always)]
    unsafe fn write_block(&self, register: NonNull<[u64; 8]>, block: NonNull<[u64; 8]>) {
        // Machine words, since the halves of a wider store may leave in either order.
        let (register, block) = (register.cast::<usize>(), block.cast::<usize>());
        for word in 0..BLOCK_BYTES / size_of::<usize>() {
            // SAFETY: the caller gives 64 aligned bytes on each side.
            unsafe { VolatilePtr::new(register.add(word)).write(block.add(word).read()) };
        }
    }

    /// The same for a block that lies in memory. `write_block` may be given one that is still in
    /// the CPU's registers, so the two may be best done with different instructions.
    ///
    /// # Safety
    ///
    /// As for [`write_block`](Self::write_block), and `block` is aligned to 64.
    #[inline(always)]
    unsafe fn copy_block(&self, register: NonNull<[u64; 8]>, block: NonNull<[u64; 8]>) {
        // SAFETY: passed on to the caller.
        unsafe { self.write_block(register, block) };
    }

    /// Makes the device stop work on a queue pair, and returns once it has. That takes a command
    /// to the device, which only the creator of the queues can give, so the default refuses with
    /// `EOPNOTSUPP`.
    ///
    /// A link that has failed reports no unfinished transfer until this has succeeded, and calls it
    /// at each attempt. So firmware can ask its host, and refuse until the answer has come.
    ///
    /// # Errors
    ///
    /// [`Fault::Stop`] if the device may still be at work.
    fn stop(&mut self, queue_pair: u32) -> Result<(), Fault> {
        let _ = queue_pair;
        Err(Fault::Stop(NOT_SUPPORTED))
    }
}

/// Writes a doorbell as two 32-bit stores, the lower address first, as the device requires.
///
/// # Safety
///
/// `register` is mapped and aligned.
#[inline(always)]
unsafe fn write_halves(register: NonNull<u64>, word: u64) {
    let [first, second]: [u32; 2] = zerocopy::transmute!(word);
    // SAFETY: both halves lie within the caller's register.
    unsafe {
        VolatilePtr::new(register.cast()).write(first);
        VolatilePtr::new(register.cast().add(1)).write(second);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doorbell_in_halves_keeps_its_byte_order() {
        let bytes = [1, 2, 3, 4, 5, 6, 7, 8];
        let mut register = 0;
        // SAFETY: the register is a local variable.
        unsafe { write_halves(NonNull::from(&mut register), u64::from_ne_bytes(bytes)) };
        assert_eq!(register.to_ne_bytes(), bytes);
    }
}
