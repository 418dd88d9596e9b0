//! The queues of any transport.
//!
//! Only mlx5 is fast enough for an indirect call to show, so only its code is inlined. Every
//! other doorbell is a system call or a library call.

use std::any::Any;
use std::fmt;
use std::os::fd::BorrowedFd;

#[cfg(mlx5)]
use immring_core::provider::Padded;
use immring_core::provider::{
    Atomic, Completion, CompletionQueue, Direction, Fault, Flags, Imm, Limits, Local, Page,
    QueuePair, Remote, Report, Request, ShapeError, Shapes, Source, Ticket,
};
use immring_verbs::{DeviceCq, DeviceQp};

use crate::Result;

/// A completion queue that can be slept on.
pub trait Completions: CompletionQueue + Any + fmt::Debug + Send {
    /// Takes the wake-up, once the queue's [`Watcher`](super::Watcher) has asked for attention.
    /// The queue then counts as not armed, and is polled.
    ///
    /// # Errors
    ///
    /// If the wake-up cannot be read.
    fn take_wakeup(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A queue pair, with its type erased.
#[derive(Debug)]
pub struct AnyQp(pub(super) Qp);

/// A completion queue, with its type erased.
#[derive(Debug)]
pub struct AnyCq(pub(super) Cq);

#[derive(Debug)]
#[repr(u8)]
#[allow(clippy::large_enum_variant, reason = "a box would cost mlx5 a load per message")]
pub(super) enum Qp {
    #[cfg(mlx5)]
    Mlx5(<immring_mlx5::Mlx5 as immring_verbs::Driver>::Qp),
    Rdma(Box<dyn DeviceQp>),
    Other(Box<dyn OtherQp>),
}

#[derive(Debug)]
#[repr(u8)]
#[allow(clippy::large_enum_variant, reason = "a box would cost mlx5 a load per message")]
pub(super) enum Cq {
    #[cfg(mlx5)]
    Mlx5(<immring_mlx5::Mlx5 as immring_verbs::Driver>::Cq),
    Rdma(Box<dyn DeviceCq>),
    Other(Box<dyn Completions>),
}

pub(super) trait OtherQp: QueuePair + Any + fmt::Debug + Send {}
impl<Q: QueuePair + Any + fmt::Debug + Send> OtherQp for Q {}

/// The queue itself, to be coerced to a trait object.
macro_rules! unwrap {
    ($queue:expr, $kind:ident $(, $mut:tt)?) => {
        match $queue {
            #[cfg(mlx5)]
            $kind::Mlx5(queue) => queue,
            $kind::Rdma(queue) => &$($mut)? **queue,
            $kind::Other(queue) => &$($mut)? **queue,
        }
    };
}

/// Evaluates `$call` with `$queue` as the mlx5 queue itself, or as a trait object.
macro_rules! dispatch {
    ($any:expr, $kind:ident::$erase:ident, |$queue:ident| $call:expr) => {
        match $any {
            #[cfg(mlx5)]
            $kind::Mlx5($queue) => $call,
            other => {
                std::hint::cold_path();
                let $queue = other.$erase();
                $call
            }
        }
    };
}

impl AnyQp {
    /// Wraps a transport's queue pair.
    pub fn new(qp: impl QueuePair + Any + fmt::Debug + Send) -> Self {
        Self(Qp::Other(Box::new(qp)))
    }

    /// What was wrapped, if it is a `Q`.
    pub fn downcast_mut<Q: Any>(&mut self) -> Option<&mut Q> {
        let any: &mut dyn Any = unwrap!(&mut self.0, Qp, mut);
        any.downcast_mut()
    }

    /// A NIC's own code for the first failure that was polled.
    pub(crate) fn vendor_syndrome(&self) -> Option<u32> {
        match &self.0 {
            #[cfg(mlx5)]
            Qp::Mlx5(qp) => qp.vendor_syndrome(),
            Qp::Rdma(qp) => qp.vendor_syndrome(),
            Qp::Other(_) => None,
        }
    }
}

impl Qp {
    fn erased(&self) -> &dyn QueuePair {
        unwrap!(self, Qp)
    }

    #[inline(never)]
    fn erased_mut(&mut self) -> &mut dyn QueuePair {
        self.erased_in_place()
    }

    #[inline(always)]
    fn erased_in_place(&mut self) -> &mut dyn QueuePair {
        unwrap!(self, Qp, mut)
    }
}

/// Indirect calls that take their operands in registers. Otherwise the caller would store them
/// ahead of the choice of provider, for mlx5 too. Each has its namesake's duties in [`QueuePair`].
impl AnyQp {
    #[cold]
    #[inline(never)]
    unsafe fn write_inline(&mut self, bytes: &[u8], to: Remote, imm: Imm, flags: Flags) -> Rung {
        // SAFETY: passed on to the caller.
        unsafe { self.0.erased_in_place().write_and_ring(Source::Inline(bytes), to, imm, flags) }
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
        unsafe { self.0.erased_in_place().write_and_ring(from, to, imm, flags) }
    }

    #[cold]
    #[inline(never)]
    unsafe fn post_receive(&mut self, addr: u64, len: u32, key: u32) {
        // SAFETY: passed on to the caller.
        unsafe { self.0.erased_in_place().post_recv(Local { addr, len, key }) }
    }
}

type Rung = Result<(), Fault>;

// SAFETY: every call goes to one provider's queue pair, with the caller's own promises.
unsafe impl QueuePair for AnyQp {
    fn id(&self) -> u32 {
        self.0.erased().id()
    }

    fn limits(&self) -> Limits {
        self.0.erased().limits()
    }

    #[inline(always)]
    unsafe fn write(&mut self, from: Source<'_>, to: Remote, imm: Option<Imm>, flags: Flags) {
        // SAFETY: passed on to the caller.
        unsafe { dispatch!(&mut self.0, Qp::erased_mut, |qp| qp.write(from, to, imm, flags)) }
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
            match (&mut self.0, from) {
                #[cfg(mlx5)]
                (Qp::Mlx5(qp), _) => qp.write_and_ring(from, to, imm, flags),
                (_, Source::Inline(bytes)) => self.write_inline(bytes, to, imm, flags),
                (_, Source::Registered(Local { addr, len, key })) => {
                    self.write_registered((addr, len), key, to, imm, flags)
                }
            }
        }
    }

    /// The others are not asked: an indirect call would cost them what it can save.
    #[inline(always)]
    #[cfg(mlx5)]
    unsafe fn write_padded(&mut self, from: Padded<'_>, to: Remote, flags: Flags) -> bool {
        let Qp::Mlx5(qp) = &mut self.0 else { return false };
        // SAFETY: passed on to the caller.
        unsafe { qp.write_padded(from, to, flags) }
    }

    #[inline(always)]
    #[cfg(mlx5)]
    unsafe fn write_padded_and_ring(
        &mut self,
        from: Padded<'_>,
        to: Remote,
        imm: Option<Imm>,
        flags: Flags,
    ) -> bool {
        let Qp::Mlx5(qp) = &mut self.0 else { return false };
        // SAFETY: passed on to the caller.
        unsafe { qp.write_padded_and_ring(from, to, imm, flags) }
    }

    #[inline]
    unsafe fn send(&mut self, from: Source<'_>, flags: Flags) {
        // SAFETY: passed on to the caller.
        unsafe { dispatch!(&mut self.0, Qp::erased_mut, |qp| qp.send(from, flags)) }
    }

    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        // SAFETY: passed on to the caller.
        unsafe { self.0.erased_mut().read(from, into, flags) }
    }

    #[inline]
    unsafe fn post_pages(&mut self, direction: Direction, grant: Remote, pages: &[Page]) {
        // SAFETY: passed on to the caller.
        unsafe { self.0.erased_mut().post_pages(direction, grant, pages) }
    }

    unsafe fn atomic(&mut self, operation: Atomic, at: Remote, into: Local, flags: Flags) {
        // SAFETY: passed on to the caller.
        unsafe { self.0.erased_mut().atomic(operation, at, into, flags) }
    }

    fn shapes(&self) -> Shapes {
        self.0.erased().shapes()
    }

    unsafe fn post_request(&mut self, request: Request<'_>) -> Result<(), ShapeError> {
        // SAFETY: passed on to the caller.
        unsafe { self.0.erased_mut().post_request(request) }
    }

    #[inline(always)]
    unsafe fn post_recv(&mut self, into: Local) {
        // SAFETY: passed on to the caller.
        unsafe {
            match &mut self.0 {
                #[cfg(mlx5)]
                Qp::Mlx5(qp) => qp.post_recv(into),
                _ => self.post_receive(into.addr, into.len, into.key),
            }
        }
    }

    #[inline]
    unsafe fn retire(&mut self, ticket: Ticket) -> u32 {
        // SAFETY: passed on to the caller.
        unsafe { dispatch!(&mut self.0, Qp::erased_mut, |qp| qp.retire(ticket)) }
    }

    fn position_of(&self, ticket: Ticket) -> Option<u32> {
        self.0.erased().position_of(ticket)
    }

    #[inline(always)]
    fn acquire_barrier(&self) {
        dispatch!(&self.0, Qp::erased, |qp| qp.acquire_barrier());
    }

    #[inline(always)]
    fn release_barrier(&self) {
        dispatch!(&self.0, Qp::erased, |qp| qp.release_barrier());
    }

    #[inline(always)]
    fn ring(&mut self) -> Result<(), Fault> {
        dispatch!(&mut self.0, Qp::erased_mut, |qp| qp.ring())
    }

    fn stop(&mut self) -> Result<(), Fault> {
        self.0.erased_mut().stop()
    }
}

impl AnyCq {
    /// Wraps a transport's completion queue.
    pub fn new(cq: impl Completions) -> Self {
        Self(Cq::Other(Box::new(cq)))
    }

    /// Where an RDMA device's wake-ups arrive.
    pub(crate) fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        match &self.0 {
            #[cfg(mlx5)]
            Cq::Mlx5(cq) => Some(cq.event_fd()),
            Cq::Rdma(cq) => Some(cq.event_fd()),
            Cq::Other(_) => None,
        }
    }

    /// What was wrapped, if it is a `C`.
    pub fn downcast_mut<C: Any>(&mut self) -> Option<&mut C> {
        let any: &mut dyn Any = unwrap!(&mut self.0, Cq, mut);
        any.downcast_mut()
    }
}

impl Cq {
    #[inline(never)]
    fn poll_immediate(&mut self, queue: u32) -> Option<Imm> {
        match self {
            #[cfg(mlx5)]
            Self::Mlx5(_) => None,
            Self::Rdma(cq) => cq.poll_immediate(queue),
            Self::Other(cq) => cq.poll_immediate(queue),
        }
    }

    #[inline(never)]
    fn erased_mut(&mut self) -> &mut dyn CompletionQueue {
        unwrap!(self, Cq, mut)
    }
}

// SAFETY: every call goes to one provider's completion queue.
unsafe impl CompletionQueue for AnyCq {
    #[inline(always)]
    fn poll(&mut self) -> Option<Completion> {
        dispatch!(&mut self.0, Cq::erased_mut, |cq| cq.poll())
    }

    fn poll_report(&mut self) -> Option<Report> {
        self.0.erased_mut().poll_report()
    }

    #[inline(always)]
    fn poll_immediate(&mut self, queue: u32) -> Option<Imm> {
        match &mut self.0 {
            #[cfg(mlx5)]
            Cq::Mlx5(cq) => cq.poll_immediate(queue),
            other => {
                std::hint::cold_path();
                // Taken apart, or mlx5's answer is put together to be tested again.
                let imm = other.poll_immediate(queue)?;
                Some(imm)
            }
        }
    }

    #[inline(always)]
    fn is_empty(&mut self) -> bool {
        dispatch!(&mut self.0, Cq::erased_mut, |cq| cq.is_empty())
    }

    fn arm(&mut self) -> Result<(), Fault> {
        self.0.erased_mut().arm()
    }
}

impl Completions for AnyCq {
    fn take_wakeup(&mut self) -> Result<()> {
        match &mut self.0 {
            #[cfg(mlx5)]
            Cq::Mlx5(cq) => cq.take_event()?,
            Cq::Rdma(cq) => cq.take_event()?,
            Cq::Other(cq) => cq.take_wakeup()?,
        }
        Ok(())
    }
}
