//! The provider traits, for handles that share a fabric.

use core::cell::RefCell;

use immring_core::provider::{
    Atomic, Completion, CompletionQueue, Fault, Flags, Imm, Limits, Local, QueuePair, Remote,
    Report, Request, ShapeError, Shapes, Source, Ticket,
};

use crate::endpoint::State;
use crate::send_queue::Operation;
use crate::{Fabric, Side};

/// A way for several handles to reach one [`Fabric`].
///
/// An implementation that lets threads sleep asks [`Fabric::take_wakeup`] about both sides after
/// each use.
///
/// # Safety
///
/// A value and its clones always lend the same fabric. Lending it calls
/// nothing that uses a link over that fabric.
pub unsafe trait SharedFabric {
    /// Lends the fabric to `use_it`.
    fn with<R>(&self, use_it: impl FnOnce(&mut Fabric) -> R) -> R;
}

// SAFETY: it only borrows the one cell.
unsafe impl SharedFabric for &RefCell<Fabric> {
    #[inline]
    fn with<R>(&self, use_it: impl FnOnce(&mut Fabric) -> R) -> R {
        use_it(&mut self.borrow_mut())
    }
}

/// The queues of one side. Open each side once.
pub fn open<F: SharedFabric + Clone>(
    fabric: F,
    side: Side,
) -> (SimQueuePair<F>, SimCompletionQueue<F>) {
    (SimQueuePair { fabric: fabric.clone(), side }, SimCompletionQueue { fabric, side })
}

/// One side's queue pair. Dropping it stops it.
#[derive(Debug)]
pub struct SimQueuePair<F: SharedFabric> {
    fabric: F,
    side: Side,
}

/// One side's completion queue.
#[derive(Debug)]
pub struct SimCompletionQueue<F> {
    fabric: F,
    side: Side,
}

impl<F: SharedFabric> SimQueuePair<F> {
    fn post(&self, operation: Operation, local: Source<'_>, flags: Flags) {
        self.fabric.with(|fabric| fabric.end_mut(self.side).post(operation, local, flags));
    }
}

// SAFETY: every access is checked against a request or receive that is outstanding and against
// its registration. None happens once a side has left `State::Ready`. Packets keep their order,
// apart from what `Options::reorder_writes` is asked to break.
unsafe impl<F: SharedFabric> QueuePair for SimQueuePair<F> {
    fn id(&self) -> u32 {
        self.fabric.with(|fabric| fabric.id(self.side))
    }

    fn limits(&self) -> Limits {
        self.fabric.with(|fabric| fabric.end(self.side).limits)
    }

    unsafe fn write(&mut self, from: Source<'_>, to: Remote, imm: Option<Imm>, flags: Flags) {
        self.post(Operation::Write(to, imm), from, flags);
    }

    unsafe fn send(&mut self, from: Source<'_>, flags: Flags) {
        self.post(Operation::Send(None), from, flags);
    }

    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        self.post(Operation::Read(from), Source::Registered(into), flags);
    }

    unsafe fn atomic(&mut self, operation: Atomic, at: Remote, into: Local, flags: Flags) {
        self.post(Operation::Atomic(at, operation), Source::Registered(into), flags);
    }

    fn shapes(&self) -> Shapes {
        self.fabric.with(|fabric| fabric.end(self.side).shapes())
    }

    unsafe fn post_request(&mut self, request: Request<'_>) -> Result<(), ShapeError> {
        self.fabric.with(|fabric| fabric.end_mut(self.side).post_request(request))
    }

    unsafe fn post_recv(&mut self, into: Local) {
        self.fabric.with(|fabric| fabric.end_mut(self.side).post_recv(into));
    }

    unsafe fn retire(&mut self, ticket: Ticket) -> u32 {
        self.fabric.with(|fabric| fabric.end_mut(self.side).retire(ticket))
    }

    fn position_of(&self, ticket: Ticket) -> Option<u32> {
        self.fabric.with(|fabric| fabric.end(self.side).sends.position_of(ticket))
    }

    fn ring(&mut self) -> Result<(), Fault> {
        self.fabric.with(|fabric| {
            fabric.end_mut(self.side).ring()?;
            fabric.catch_up();
            Ok(())
        })
    }

    fn stop(&mut self) -> Result<(), Fault> {
        self.fabric.with(|fabric| {
            fabric.end_mut(self.side).state = State::Stopped;
            fabric.catch_up();
        });
        Ok(())
    }
}

impl<F: SharedFabric> Drop for SimQueuePair<F> {
    fn drop(&mut self) {
        // Stopping a simulated queue pair cannot fail.
        let _ = self.stop();
    }
}

// SAFETY: a completion is queued only after its bytes are placed, and whatever shares the fabric
// among threads orders the two.
unsafe impl<F: SharedFabric> CompletionQueue for SimCompletionQueue<F> {
    fn poll(&mut self) -> Option<Completion> {
        self.poll_report().map(|report| report.completion)
    }

    fn poll_report(&mut self) -> Option<Report> {
        self.fabric.with(|fabric| {
            let queue = fabric.id(self.side);
            fabric.end_mut(self.side).poll(queue)
        })
    }

    fn arm(&mut self) -> Result<(), Fault> {
        self.fabric.with(|fabric| fabric.end_mut(self.side).armed = true);
        Ok(())
    }
}
