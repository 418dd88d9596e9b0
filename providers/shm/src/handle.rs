//! One port as the two queues that a link takes.

use core::cell::RefCell;

use immring_core::provider::{
    Atomic, Completion, CompletionQueue, Fault, Flags, Imm, Limits, Local, QueuePair, Remote,
    Source, Ticket,
};

/// A way for two handles to reach one [`Port`](crate::Port), such as `&RefCell<Port>`.
///
/// # Safety
///
/// [`with`](Self::with) always lends the same port.
pub unsafe trait SharedPort {
    /// The port's type.
    type Port: QueuePair + CompletionQueue;

    /// Lends the port. A [`Handle`] never nests these calls.
    fn with<T>(&self, call: impl FnOnce(&mut Self::Port) -> T) -> T;
}

// SAFETY: the reference never changes.
unsafe impl<P: QueuePair + CompletionQueue> SharedPort for &RefCell<P> {
    type Port = P;

    #[inline(always)]
    fn with<T>(&self, call: impl FnOnce(&mut P) -> T) -> T {
        call(&mut self.borrow_mut())
    }
}

/// A port's queue pair, or its completion queue.
#[derive(Clone, Copy, Debug)]
pub struct Handle<P>(pub P);

// SAFETY: every call goes to one port, with the caller's own promises.
unsafe impl<P: SharedPort> QueuePair for Handle<P> {
    fn id(&self) -> u32 {
        self.0.with(|port| port.id())
    }

    fn limits(&self) -> Limits {
        self.0.with(|port| port.limits())
    }

    #[inline]
    unsafe fn write(&mut self, from: Source<'_>, to: Remote, imm: Option<Imm>, flags: Flags) {
        // SAFETY: passed on to the caller.
        self.0.with(|port| unsafe { port.write(from, to, imm, flags) });
    }

    #[inline]
    unsafe fn write_and_ring(
        &mut self,
        from: Source<'_>,
        to: Remote,
        imm: Imm,
        flags: Flags,
    ) -> Result<(), Fault> {
        // SAFETY: passed on to the caller.
        self.0.with(|port| unsafe { port.write_and_ring(from, to, imm, flags) })
    }

    #[inline]
    unsafe fn send(&mut self, from: Source<'_>, flags: Flags) {
        // SAFETY: passed on to the caller.
        self.0.with(|port| unsafe { port.send(from, flags) });
    }

    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        // SAFETY: passed on to the caller.
        self.0.with(|port| unsafe { port.read(from, into, flags) });
    }

    unsafe fn atomic(&mut self, operation: Atomic, at: Remote, into: Local, flags: Flags) {
        // SAFETY: passed on to the caller.
        self.0.with(|port| unsafe { port.atomic(operation, at, into, flags) });
    }

    #[inline]
    unsafe fn post_recv(&mut self, into: Local) {
        // SAFETY: passed on to the caller.
        self.0.with(|port| unsafe { port.post_recv(into) });
    }

    #[inline]
    unsafe fn retire(&mut self, ticket: Ticket) -> u32 {
        // SAFETY: passed on to the caller.
        self.0.with(|port| unsafe { port.retire(ticket) })
    }

    #[inline]
    fn ring(&mut self) -> Result<(), Fault> {
        self.0.with(QueuePair::ring)
    }

    fn stop(&mut self) -> Result<(), Fault> {
        self.0.with(QueuePair::stop)
    }
}

// SAFETY: every call goes to one port.
unsafe impl<P: SharedPort> CompletionQueue for Handle<P> {
    #[inline]
    fn poll(&mut self) -> Option<Completion> {
        self.0.with(CompletionQueue::poll)
    }

    #[inline]
    fn poll_immediate(&mut self, queue: u32) -> Option<Imm> {
        self.0.with(|port| port.poll_immediate(queue))
    }

    #[inline]
    fn is_empty(&mut self) -> bool {
        self.0.with(CompletionQueue::is_empty)
    }

    fn arm(&mut self) -> Result<(), Fault> {
        self.0.with(CompletionQueue::arm)
    }
}
