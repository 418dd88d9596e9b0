//! The queues of any provider.
//!
//! Only mlx5 is fast enough for an indirect call to show, so only its code is inlined. Every
//! other doorbell is a system call or a library call.

use std::any::Any;

use immring_core::provider::{
    Atomic, Completion, CompletionQueue, Fault, Flags, Imm, Limits, Local, QueuePair, Remote,
    Source, Ticket,
};
use immring_sim::{SimCompletionQueue, SimQueuePair};
use immring_verbs::{DeviceCq, DeviceQp};

use super::Loopback;
use crate::hub::Member;

#[derive(Debug)]
#[repr(u8)]
#[allow(clippy::large_enum_variant, reason = "a box would cost mlx5 a load per message")]
pub(crate) enum AnyQp {
    #[cfg(mlx5)]
    Mlx5(<immring_mlx5::Mlx5 as immring_verbs::Driver>::Qp),
    Boxed(Box<dyn DeviceQp>),
    Sim(SimQueuePair<Loopback>),
}

#[derive(Debug)]
#[repr(u8)]
#[allow(clippy::large_enum_variant, reason = "a box would cost mlx5 a load per message")]
pub(crate) enum AnyCq {
    #[cfg(mlx5)]
    Mlx5(<immring_mlx5::Mlx5 as immring_verbs::Driver>::Cq),
    Boxed(Box<dyn DeviceCq>),
    Sim(SimCompletionQueue<Loopback>),
    /// A hub's queue, as one channel sees it.
    Shared(Member),
}

/// Evaluates `$call` with `$queue` as the mlx5 queue itself, or as a trait object.
macro_rules! dispatch {
    ($any:expr, $erase:ident, |$queue:ident| $call:expr) => {
        match $any {
            #[cfg(mlx5)]
            Self::Mlx5($queue) => $call,
            other => {
                std::hint::cold_path();
                let $queue = other.$erase();
                $call
            }
        }
    };
}

impl AnyQp {
    pub(crate) fn device(&mut self) -> Option<&mut dyn DeviceQp> {
        match self {
            #[cfg(mlx5)]
            Self::Mlx5(qp) => Some(qp),
            Self::Boxed(qp) => Some(&mut **qp),
            Self::Sim(_) => None,
        }
    }

    fn erased(&self) -> &dyn QueuePair {
        match self {
            #[cfg(mlx5)]
            Self::Mlx5(qp) => qp,
            Self::Boxed(qp) => &**qp,
            Self::Sim(qp) => qp,
        }
    }

    #[inline(never)]
    fn erased_mut(&mut self) -> &mut dyn QueuePair {
        match self {
            #[cfg(mlx5)]
            Self::Mlx5(qp) => qp,
            Self::Boxed(qp) => &mut **qp,
            Self::Sim(qp) => qp,
        }
    }
}

/// Indirect calls that take their operands in registers. Otherwise the caller would store them
/// ahead of the choice of provider, for mlx5 too. Each has its namesake's duties in [`QueuePair`].
impl AnyQp {
    #[cold]
    #[inline(never)]
    unsafe fn write_inline(&mut self, bytes: &[u8], to: Remote, imm: Imm, flags: Flags) -> Rung {
        // SAFETY: passed on to the caller.
        unsafe { self.erased_mut().write_and_ring(Source::Inline(bytes), to, imm, flags) }
    }

    #[cold]
    #[inline(never)]
    unsafe fn write_registered(
        &mut self,
        (addr, len): (u64, u32),
        key: u32,
        to: Remote,
        imm: Imm,
        flags: Flags,
    ) -> Rung {
        let from = Source::Registered(Local { addr, len, key });
        // SAFETY: passed on to the caller.
        unsafe { self.erased_mut().write_and_ring(from, to, imm, flags) }
    }

    #[cold]
    #[inline(never)]
    unsafe fn post_receive(&mut self, addr: u64, len: u32, key: u32) {
        // SAFETY: passed on to the caller.
        unsafe { self.erased_mut().post_recv(Local { addr, len, key }) }
    }
}

type Rung = Result<(), Fault>;

// SAFETY: every call goes to one provider's queue pair, with the caller's own promises.
unsafe impl QueuePair for AnyQp {
    fn id(&self) -> u32 {
        self.erased().id()
    }

    fn limits(&self) -> Limits {
        self.erased().limits()
    }

    #[inline(always)]
    unsafe fn write(&mut self, from: Source<'_>, to: Remote, imm: Option<Imm>, flags: Flags) {
        // SAFETY: passed on to the caller.
        unsafe { dispatch!(self, erased_mut, |qp| qp.write(from, to, imm, flags)) }
    }

    #[inline(always)]
    unsafe fn write_and_ring(
        &mut self,
        from: Source<'_>,
        to: Remote,
        imm: Imm,
        flags: Flags,
    ) -> Result<(), Fault> {
        // SAFETY: passed on to the caller.
        unsafe {
            match (self, from) {
                #[cfg(mlx5)]
                (Self::Mlx5(qp), _) => qp.write_and_ring(from, to, imm, flags),
                (other, Source::Inline(bytes)) => other.write_inline(bytes, to, imm, flags),
                (other, Source::Registered(Local { addr, len, key })) => {
                    other.write_registered((addr, len), key, to, imm, flags)
                }
            }
        }
    }

    #[inline]
    unsafe fn send(&mut self, from: Source<'_>, flags: Flags) {
        // SAFETY: passed on to the caller.
        unsafe { dispatch!(self, erased_mut, |qp| qp.send(from, flags)) }
    }

    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        // SAFETY: passed on to the caller.
        unsafe { self.erased_mut().read(from, into, flags) }
    }

    unsafe fn atomic(&mut self, operation: Atomic, at: Remote, into: Local, flags: Flags) {
        // SAFETY: passed on to the caller.
        unsafe { self.erased_mut().atomic(operation, at, into, flags) }
    }

    #[inline(always)]
    unsafe fn post_recv(&mut self, into: Local) {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                #[cfg(mlx5)]
                Self::Mlx5(qp) => qp.post_recv(into),
                other => other.post_receive(into.addr, into.len, into.key),
            }
        }
    }

    #[inline]
    unsafe fn retire(&mut self, ticket: Ticket) -> u32 {
        // SAFETY: passed on to the caller.
        unsafe { dispatch!(self, erased_mut, |qp| qp.retire(ticket)) }
    }

    #[inline(always)]
    fn acquire_barrier(&self) {
        dispatch!(self, erased, |qp| qp.acquire_barrier());
    }

    #[inline(always)]
    fn release_barrier(&self) {
        dispatch!(self, erased, |qp| qp.release_barrier());
    }

    #[inline(always)]
    fn ring(&mut self) -> Result<(), Fault> {
        dispatch!(self, erased_mut, |qp| qp.ring())
    }

    fn stop(&mut self) -> Result<(), Fault> {
        self.erased_mut().stop()
    }
}

impl AnyCq {
    /// The device's queue, unless it is simulated or shared.
    pub(crate) fn device(&mut self) -> Option<&mut dyn DeviceCq> {
        match self {
            #[cfg(mlx5)]
            Self::Mlx5(cq) => Some(cq),
            Self::Boxed(cq) => Some(&mut **cq),
            Self::Sim(_) | Self::Shared(_) => None,
        }
    }

    pub(super) fn downcast<C: DeviceCq>(&mut self) -> Option<&C> {
        (self.device()? as &dyn Any).downcast_ref()
    }

    #[inline(never)]
    fn erased_mut(&mut self) -> &mut dyn CompletionQueue {
        match self {
            #[cfg(mlx5)]
            Self::Mlx5(cq) => cq,
            Self::Boxed(cq) => &mut **cq,
            Self::Sim(cq) => cq,
            Self::Shared(cq) => cq,
        }
    }
}

// SAFETY: every call goes to one provider's completion queue.
unsafe impl CompletionQueue for AnyCq {
    #[inline(always)]
    fn poll(&mut self) -> Option<Completion> {
        dispatch!(self, erased_mut, |cq| cq.poll())
    }

    #[inline(always)]
    #[cfg(mlx5)]
    fn poll_immediate(&mut self, queue: u32) -> Option<Imm> {
        if let Self::Mlx5(cq) = self { cq.poll_immediate(queue) } else { None }
    }

    fn arm(&mut self) -> Result<(), Fault> {
        self.erased_mut().arm()
    }
}
