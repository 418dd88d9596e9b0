//! The caller's callbacks, as the providers' platform.

use core::ffi::{c_int, c_void};
use core::ptr::NonNull;

use crate::status::Status;

/// What a barrier has to order, as the device sees it.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Barrier {
    /// Earlier stores to memory, before later ones.
    ImmringBarrierWrite = 0,
    /// Earlier loads from memory, before later ones.
    ImmringBarrierRead = 1,
    /// Earlier loads and stores, before later stores.
    ImmringBarrierRelease = 2,
    /// Earlier stores, write-combined ones included, before a later store to a register.
    ImmringBarrierFlush = 3,
}

/// How this CPU reaches memory and the device. Each callback may be null, unless it says
/// otherwise, and must not use the channel.
#[repr(C)]
pub struct Platform {
    /// `sizeof(immring_platform)`, so that later releases can add members.
    pub size: usize,
    /// Passed to every callback.
    pub context: *mut c_void,
    /// Returns where this CPU sees the `len` bytes that the host has at `address`, or null if it
    /// cannot. Only attaching calls it. Without it, the two see memory alike.
    pub translate:
        Option<unsafe extern "C" fn(context: *mut c_void, address: u64, len: u64) -> *mut c_void>,
    /// On mlx5: stores `word`, unswapped, in the register `reg`. The result is ignored. Without
    /// it, the library writes the register itself and uses BlueFlame.
    ///
    /// On rxe, where it is required: has the host ring, and returns zero or an errno.
    pub doorbell:
        Option<unsafe extern "C" fn(context: *mut c_void, reg: *mut c_void, word: u64) -> c_int>,
    /// Replaces the CPU's barriers on mlx5. Required except on x86-64, aarch64 and riscv64.
    pub barrier: Option<unsafe extern "C" fn(context: *mut c_void, barrier: Barrier)>,
}

impl Platform {
    /// # Safety
    ///
    /// `platform` is null, or as long as it says. It stays unchanged while the result is used, and
    /// its callbacks do what they should.
    pub(crate) unsafe fn check(platform: *const Self) -> Result<&'static Self, Status> {
        // SAFETY: the caller's promise. The size is read before the whole is borrowed.
        unsafe {
            if platform.is_null() || !platform.is_aligned() || (*platform).size < size_of::<Self>()
            {
                return Err(Status::ImmringBadArgument);
            }
            Ok(&*platform)
        }
    }

    pub(crate) fn locate(&self, address: u64, len: u64) -> Option<u64> {
        let Some(translate) = self.translate else { return Some(address) };
        // SAFETY: `check` was promised the callbacks.
        let start = NonNull::new(unsafe { translate(self.context, address, len) })?;
        Some(start.expose_provenance().get() as u64)
    }

    pub(crate) fn has_barriers(&self) -> bool {
        self.barrier.is_some()
            || cfg!(any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64"))
    }
}

/// A platform that [`Platform::check`] has accepted.
#[derive(Clone, Copy)]
pub(crate) struct Hooks(pub(crate) &'static Platform);

macro_rules! barriers {
    ($($method:ident => $kind:ident,)*) => {$(
        #[inline]
        fn $method(&self) {
            match self.0.barrier {
                // SAFETY: `check` was promised the callbacks.
                Some(barrier) => unsafe { barrier(self.0.context, Barrier::$kind) },
                None => Cpu.$method(),
            }
        }
    )*};
}

// SAFETY: the barriers and the doorbell are the caller's or the CPU's own. Attaching has refused
// a CPU that has neither.
unsafe impl immring_mlx5::Platform for Hooks {
    barriers! {
        write_barrier => ImmringBarrierWrite,
        read_barrier => ImmringBarrierRead,
        release_barrier => ImmringBarrierRelease,
        flush_writes => ImmringBarrierFlush,
    }

    #[inline]
    unsafe fn write_doorbell(&self, register: NonNull<u64>, word: u64) {
        // SAFETY: the caller gives the register, and `check` was promised the callbacks.
        unsafe {
            match self.0.doorbell {
                Some(doorbell) => _ = doorbell(self.0.context, register.as_ptr().cast(), word),
                None => Cpu.write_doorbell(register, word),
            }
        }
    }
}

cfg_select! {
    any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64") => {
        use immring_mlx5::Native as Cpu;
    }
    _ => {
        /// Lends its doorbell to a CPU whose barriers are the caller's.
        struct Cpu;

        // SAFETY: `has_barriers` keeps these from being called.
        unsafe impl immring_mlx5::Platform for Cpu {
            fn write_barrier(&self) {}
            fn read_barrier(&self) {}
            fn release_barrier(&self) {}
            fn flush_writes(&self) {}
        }
    }
}

#[cfg(feature = "rxe")]
mod rxe {
    use super::Hooks;

    /// Linux's `EOPNOTSUPP`. Stopping and sleeping stay with the host.
    const NOT_SUPPORTED: i32 = 95;

    impl immring_rxe::Doorbell for Hooks {
        fn ring(&mut self) -> Result<(), i32> {
            let doorbell = self.0.doorbell.ok_or(NOT_SUPPORTED)?;
            // SAFETY: `check` was promised the callbacks.
            match unsafe { doorbell(self.0.context, core::ptr::null_mut(), 0) } {
                0 => Ok(()),
                errno => Err(errno),
            }
        }

        fn stop(&mut self) -> Result<(), i32> {
            Err(NOT_SUPPORTED)
        }
    }

    impl immring_rxe::Alarm for Hooks {
        fn arm(&mut self) -> Result<(), i32> {
            Err(NOT_SUPPORTED)
        }
    }
}
