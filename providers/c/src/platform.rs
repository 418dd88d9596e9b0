//! The caller's callbacks, as the providers' platform.

use core::ffi::{c_int, c_void};
use core::mem::offset_of;
use core::ptr::NonNull;

use immring_core::handover;
use immring_core::provider::{Cache, Fault};
use immring_mlx5::IndexDoorbell;

use crate::arguments::sized;
use crate::status::Status;

/// Linux's `EOPNOTSUPP`, which stands for a callback that is null.
pub(crate) const NOT_SUPPORTED: i32 = 95;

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

/// A span of memory or a register that a description names. Later releases may add more.
#[repr(C)]
pub enum Area {
    /// The ring that the peer writes.
    ImmringAreaExposed = 0,
    /// The mirror of the peer's ring, and the control buffers.
    ImmringAreaPrivate = 1,
    /// The device's send queue.
    ImmringAreaSendRing = 2,
    /// Its receive queue.
    ImmringAreaRecvRing = 3,
    /// Its completion queue.
    ImmringAreaCompletionRing = 4,
    /// The queue pair's counters, which the device reads from memory.
    ImmringAreaQueuePairRecord = 5,
    /// The completion queue's.
    ImmringAreaCompletionRecord = 6,
    /// The register that announces requests. It must not be cached.
    ImmringAreaDoorbell = 7,
    /// The register that asks for a wake-up. Nor must this.
    ImmringAreaArmRegister = 8,
}

/// How this CPU reaches memory and the device. Each callback may be null, unless it says
/// otherwise, and must not use the channel.
#[repr(C)]
pub struct Platform {
    /// `sizeof(immring_platform)`, or the size of an `immring_platform_v2` that starts with it. A
    /// later release's is accepted too, if the members that this library lacks are null.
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

/// A platform with more callbacks. Set `base.size` to the size of the whole, and pass `&base`.
#[repr(C)]
pub struct PlatformV2 {
    /// It keeps its members, so that a program which lists them all still compiles cleanly.
    pub base: Platform,
    /// Replaces `translate`, and is also told which area it is asked about.
    pub translate_area: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            area: Area,
            address: u64,
            len: u64,
        ) -> *mut c_void,
    >,
    /// On mlx5, for a cache that the device does not snoop: writes the dirty lines of a range to
    /// memory, and returns once they are there. A line has 32 or 64 bytes.
    pub clean: Option<unsafe extern "C" fn(context: *mut c_void, start: *const c_void, len: usize)>,
    /// Forgets the lines of a range, none of which is dirty. Required with `clean`, and that with it.
    pub invalidate:
        Option<unsafe extern "C" fn(context: *mut c_void, start: *const c_void, len: usize)>,
    /// On mlx5, in place of the registers, which are then not translated: announces a queue pair's
    /// send blocks up to `producer`.
    pub ring_index:
        Option<unsafe extern "C" fn(context: *mut c_void, queue_pair: u32, producer: u16)>,
    /// Asks for one event once a completion queue has more than `consumer` entries. `sequence`
    /// counts its events, modulo 4. Required with `ring_index`, and that with it.
    pub arm_index:
        Option<unsafe extern "C" fn(context: *mut c_void, queue: u32, consumer: u32, sequence: u8)>,
    /// On rxe, where sleeping requires it: has the host arm, and returns zero or an errno.
    pub arm: Option<unsafe extern "C" fn(context: *mut c_void) -> c_int>,
    /// Has the host stop a queue pair. It returns zero only once the device has ended its work, and
    /// is otherwise called again later. Transfers require it.
    pub stop: Option<unsafe extern "C" fn(context: *mut c_void, queue_pair: u32) -> c_int>,
}

/// A platform that has been checked. It may be shorter than a [`PlatformV2`].
#[derive(Clone, Copy)]
pub(crate) struct Hooks(NonNull<PlatformV2>);

/// A callback of a [`Hooks`], if its struct is long enough to have it and it is not null.
macro_rules! callback {
    ($hooks:expr, $($name:ident).+) => {{
        let platform = $hooks.0.as_ptr();
        let end = offset_of!(PlatformV2, $($name).+) + size_of::<usize>();
        // SAFETY: `check` was promised as many bytes as the struct says.
        unsafe { if end <= (*platform).base.size { (*platform).$($name).+ } else { None } }
    }};
}

/// Calls one with its context, if it is there.
macro_rules! call {
    ($hooks:expr, $($name:ident).+($($argument:expr),*)) => {
        // SAFETY: `check` was promised the callbacks.
        callback!($hooks, $($name).+).map(|it| unsafe { it((*$hooks.0.as_ptr()).base.context $(, $argument)*) })
    };
}

impl Hooks {
    /// # Safety
    ///
    /// `platform` is null, or as long as it says. It stays unchanged while the result is used, and
    /// its callbacks do what they should.
    pub(crate) unsafe fn check(platform: *const Platform) -> Result<Self, Status> {
        // SAFETY: the caller's promise.
        unsafe { sized(platform.cast(), size_of::<Platform>()) }.map(Self)
    }

    pub(crate) fn locate(self, area: handover::Area, address: u64, len: u64) -> Option<u64> {
        use handover::Area::*;
        let area = match area {
            Doorbell | ArmRegister if callback!(self, ring_index).is_some() => {
                return Some(address);
            }
            Exposed => Area::ImmringAreaExposed,
            Private => Area::ImmringAreaPrivate,
            SendRing => Area::ImmringAreaSendRing,
            RecvRing => Area::ImmringAreaRecvRing,
            CompletionRing => Area::ImmringAreaCompletionRing,
            QueuePairRecord => Area::ImmringAreaQueuePairRecord,
            CompletionRecord => Area::ImmringAreaCompletionRecord,
            Doorbell => Area::ImmringAreaDoorbell,
            ArmRegister => Area::ImmringAreaArmRegister,
            _ => return None,
        };
        let start = call!(self, translate_area(area, address, len));
        let Some(start) = start.or_else(|| call!(self, base.translate(address, len))) else {
            return Some(address);
        };
        Some(NonNull::new(start)?.expose_provenance().get() as u64)
    }

    /// Whether it has barriers, and both or neither of each pair of callbacks.
    pub(crate) fn suit_mlx5(self) -> bool {
        let is_native =
            cfg!(any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64"));
        (is_native || callback!(self, base.barrier).is_some())
            && callback!(self, clean).is_some() == callback!(self, invalidate).is_some()
            && callback!(self, ring_index).is_some() == callback!(self, arm_index).is_some()
    }

    pub(crate) fn has_doorbell(self) -> bool {
        callback!(self, base.doorbell).is_some()
    }

    pub(crate) fn require_stop(self) -> Result<(), Status> {
        callback!(self, stop).map(drop).ok_or(Status::ImmringMissingCallback)
    }
}

/// The result of a callback that returns an errno.
fn outcome(errno: Option<c_int>) -> Result<(), i32> {
    match errno.unwrap_or(NOT_SUPPORTED) {
        0 => Ok(()),
        errno => Err(errno),
    }
}

macro_rules! barriers {
    ($($method:ident => $kind:ident,)*) => {$(
        #[inline]
        fn $method(&self) {
            call!(self, base.barrier(Barrier::$kind)).unwrap_or_else(|| Cpu.$method());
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
    fn cache(&self) -> Option<&dyn Cache> {
        callback!(self, clean).map(|_| self as _)
    }

    #[inline]
    fn index_doorbell(&self) -> Option<&dyn IndexDoorbell> {
        callback!(self, ring_index).map(|_| self as _)
    }

    #[inline]
    unsafe fn write_doorbell(&self, register: NonNull<u64>, word: u64) {
        if call!(self, base.doorbell(register.as_ptr().cast(), word)).is_none() {
            // SAFETY: the caller gives the register.
            unsafe { Cpu.write_doorbell(register, word) };
        }
    }

    fn stop(&mut self, queue_pair: u32) -> Result<(), Fault> {
        outcome(call!(self, stop(queue_pair))).map_err(Fault::Stop)
    }
}

// SAFETY: `check` was promised the callbacks, and the compiler cannot see into them.
unsafe impl Cache for Hooks {
    #[inline]
    unsafe fn clean(&self, start: *const u8, len: usize) {
        call!(self, clean(start.cast(), len));
    }

    #[inline]
    unsafe fn invalidate(&self, start: *const u8, len: usize) {
        call!(self, invalidate(start.cast(), len));
    }
}

impl IndexDoorbell for Hooks {
    fn ring(&self, queue_pair: u32, producer: u16) {
        call!(self, ring_index(queue_pair, producer));
    }

    fn arm(&self, completion_queue: u32, consumer: u32, sequence: u8) {
        call!(self, arm_index(completion_queue, consumer, sequence));
    }
}

cfg_select! {
    any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64") => {
        use immring_mlx5::Native as Cpu;
    }
    _ => {
        /// Lends its doorbell to a CPU whose barriers are the caller's.
        struct Cpu;

        // SAFETY: `suit_mlx5` keeps these from being called.
        unsafe impl immring_mlx5::Platform for Cpu {
            fn write_barrier(&self) {}
            fn read_barrier(&self) {}
            fn release_barrier(&self) {}
            fn flush_writes(&self) {}
        }
    }
}

#[cfg(feature = "rxe")]
pub(crate) mod rxe {
    use core::mem::offset_of;

    use super::{Hooks, PlatformV2, outcome};

    pub(crate) type Qp = immring_rxe::QueuePair<Doorbell>;
    pub(crate) type Cq = immring_rxe::CompletionQueue<Hooks>;

    pub(crate) struct Doorbell {
        pub(crate) hooks: Hooks,
        pub(crate) queue_pair: u32,
    }

    impl immring_rxe::Doorbell for Doorbell {
        fn ring(&mut self) -> Result<(), i32> {
            outcome(call!(self.hooks, base.doorbell(core::ptr::null_mut(), 0)))
        }

        fn stop(&mut self) -> Result<(), i32> {
            outcome(call!(self.hooks, stop(self.queue_pair)))
        }
    }

    impl immring_rxe::Alarm for Hooks {
        fn arm(&mut self) -> Result<(), i32> {
            outcome(call!(self, arm()))
        }
    }
}
