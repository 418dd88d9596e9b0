//! A connection behind the two provider traits.

use core::mem;

use immring_core::provider::{
    Atomic, Capabilities, Completion, CompletionQueue, Fault, Flags, Imm, Limits, Local, QueuePair,
    Remote, Source, Ticket,
};

use crate::connection::Connection;
use crate::io::Io;
use crate::queues::{NO_BYTES, NOWHERE, Operation, Request, Slot};

/// Shares one [`Connection`] between its two queues, and supplies its [`Io`].
///
/// # Safety
///
/// Both methods, of this value and of its clones, always lend the same connection. Neither calls
/// back into the link that owns the queues.
pub unsafe trait Device {
    /// The connection's storage.
    type Slots: AsRef<[Slot]> + AsMut<[Slot]>;

    /// Lends the connection for a call that touches neither stream nor memory.
    fn with<R>(&self, call: impl FnOnce(&mut Connection<Self::Slots>) -> R) -> R;

    /// Lends it with its stream and memory.
    fn with_io<R>(&self, call: impl FnOnce(&mut Connection<Self::Slots>, Io<'_>) -> R) -> R;

    /// Serves [`CompletionQueue::arm`]. The default does nothing, which suits a caller that sleeps
    /// until the stream has input, or room for [output](Connection::has_output).
    ///
    /// # Errors
    ///
    /// If the wake-up cannot be arranged.
    fn arm(&self) -> Result<(), Fault> {
        Ok(())
    }
}

// SAFETY: it only passes each call on.
unsafe impl<D: Device> Device for &D {
    type Slots = D::Slots;

    fn with<R>(&self, call: impl FnOnce(&mut Connection<D::Slots>) -> R) -> R {
        D::with(self, call)
    }

    fn with_io<R>(&self, call: impl FnOnce(&mut Connection<D::Slots>, Io<'_>) -> R) -> R {
        D::with_io(self, call)
    }

    fn arm(&self) -> Result<(), Fault> {
        D::arm(self)
    }
}

/// The queues of a device's connection.
pub fn open<D: Device + Clone>(device: D) -> (IwarpQueuePair<D>, IwarpCompletionQueue<D>) {
    (IwarpQueuePair(device.clone()), IwarpCompletionQueue(device))
}

/// The send and receive queues of a [`Connection`]. Ringing writes to the stream.
///
/// It has immediates and atomics, which MPA does not negotiate and many peers lack. A link uses
/// them only if the peer's HELLO offers them too. It takes no inline bytes, which would only be one
/// more copy.
#[derive(Debug)]
pub struct IwarpQueuePair<D>(D);

/// The completions of a [`Connection`]. Polling reads the stream when none is waiting.
#[derive(Debug)]
pub struct IwarpCompletionQueue<D>(D);

impl<D: Device> IwarpQueuePair<D> {
    fn post(&mut self, operation: Operation, local: Local, remote: Remote, flags: Flags) {
        self.0.with(|it| it.queues.post(Request { operation, local, remote, flags }));
    }
}

fn registered(source: Source<'_>) -> Local {
    match source {
        Source::Inline(_) => NO_BYTES,
        Source::Registered(local) => local,
    }
}

// SAFETY: requests leave in order, and a fenced one waits for every response. A request is
// finished only once the stream has taken its bytes or its response is in place, and a stopped
// connection neither reads nor writes.
unsafe impl<D: Device> QueuePair for IwarpQueuePair<D> {
    fn id(&self) -> u32 {
        self.0.with(|it| it.id)
    }

    fn limits(&self) -> Limits {
        let depth = self.0.with(|it| it.queues.depth());
        Limits::new(depth, depth, 0, Capabilities::IMMEDIATE | Capabilities::ATOMICS)
    }

    unsafe fn write(&mut self, from: Source<'_>, to: Remote, imm: Option<Imm>, flags: Flags) {
        self.post(Operation::Write(imm), registered(from), to, flags);
    }

    unsafe fn write_and_ring(
        &mut self,
        from: Source<'_>,
        remote: Remote,
        imm: Imm,
        flags: Flags,
    ) -> Result<(), Fault> {
        let (operation, local) = (Operation::Write(Some(imm)), registered(from));
        self.0.with_io(|it, mut io| {
            it.queues.post(Request { operation, local, remote, flags });
            it.transmit(&mut io);
        });
        Ok(())
    }

    unsafe fn send(&mut self, from: Source<'_>, flags: Flags) {
        self.post(Operation::Send, registered(from), NOWHERE, flags);
    }

    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        self.post(Operation::Read, into, from, flags);
    }

    unsafe fn atomic(&mut self, operation: Atomic, at: Remote, into: Local, flags: Flags) {
        self.post(Operation::Atomic(operation), into, at, flags);
    }

    unsafe fn post_recv(&mut self, into: Local) {
        self.0.with(|it| it.queues.post_receive(into));
    }

    unsafe fn retire(&mut self, ticket: Ticket) -> u32 {
        self.0.with(|it| it.queues.retire(ticket))
    }

    fn ring(&mut self) -> Result<(), Fault> {
        self.0.with_io(|it, mut io| it.transmit(&mut io));
        Ok(())
    }

    fn stop(&mut self) -> Result<(), Fault> {
        self.0.with_io(Connection::stop);
        Ok(())
    }
}

// SAFETY: a receive or READ completes only after its last byte is in place.
unsafe impl<D: Device> CompletionQueue for IwarpCompletionQueue<D> {
    fn poll(&mut self) -> Option<Completion> {
        // A caller polls until it finds nothing. Asking the stream again for that last answer
        // would put a second read in the way of every message.
        let known = self.0.with(|it| match it.take_completion() {
            None if !mem::take(&mut it.is_caught_up) => None,
            answer => Some(answer),
        });
        known.unwrap_or_else(|| {
            self.0.with_io(|it, io| {
                let is_empty = it.serve(io);
                it.take_completion().inspect(|_| it.is_caught_up = is_empty)
            })
        })
    }

    fn arm(&mut self) -> Result<(), Fault> {
        self.0.with(|it| it.is_caught_up = false);
        self.0.arm()
    }
}
