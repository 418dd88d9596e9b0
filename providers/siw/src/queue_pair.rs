//! Fills siw's send and receive rings.

use core::sync::atomic::{Ordering, fence};

use immring_core::layout::siw::{MAX_GATHER, MAX_INLINE, RecvWqe, Segment, SendWqe, flag, opcode};
use immring_core::provider::{
    self, Capabilities, Fault, Flags, Gather, Imm, Limits, Local, Remote, Request, ShapeError,
    Shapes, Source, Ticket,
};
use zerocopy::FromZeros;

use crate::ring::LiveRing;
use crate::{BadDescription, Progress, QueuePairDescription};

/// From one page up, siw lends an unsignalled request's pages to TCP, which may read them long
/// after later requests have completed. It copies a signalled one. No page is smaller than this.
const LENT_FROM: u32 = 4096;

/// Where a SEND goes.
const NOWHERE: Remote = Remote { addr: 0, key: 0 };

/// The system calls behind a [`QueuePair`]. An error is an `errno`.
pub trait Doorbell {
    /// Makes the kernel look at the send queue: `POST_SEND` with no requests.
    ///
    /// siw answers `ENOTCONN` both without a connection and while the queue pair is locked for a
    /// moment, so try again for a short while before reporting that.
    ///
    /// # Errors
    ///
    /// The `errno` of the command.
    fn ring(&mut self) -> Result<(), i32>;

    /// Ends the kernel's work on the queue pair and waits for that: `DESTROY_QP`.
    ///
    /// # Errors
    ///
    /// The `errno` of the command.
    fn stop(&mut self) -> Result<(), i32>;
}

/// The send and receive queues of a siw connection.
///
/// Every READ, and every other request of 4 KiB or more, is signalled whatever its flags say.
#[derive(Debug)]
pub struct QueuePair<D> {
    send: LiveRing<SendWqe>,
    recv: LiveRing<RecvWqe>,
    progress: Progress,
    rung: u32,
    receives: u32,
    id: u32,
    limits: Limits,
    stopped: bool,
    pub(crate) doorbell: D,
}

impl<D> QueuePair<D> {
    /// Takes over a queue pair. This checks the description, and touches no ring.
    ///
    /// # Errors
    ///
    /// What is wrong with the description.
    ///
    /// # Safety
    ///
    /// If the description passes, it is true of a siw queue pair. The rings stay mapped while the
    /// result exists, and only it and the kernel use them. `doorbell` does what [`Doorbell`]
    /// says, to that queue pair, and never calls back into the link that owns it.
    pub unsafe fn new(from: QueuePairDescription, doorbell: D) -> Result<Self, BadDescription> {
        from.check()?;
        // SAFETY: checked above, and kept mapped by the caller.
        let (send, recv) = unsafe { (LiveRing::new(from.send), LiveRing::new(from.recv)) };
        Ok(Self {
            send,
            recv,
            progress: from.progress,
            rung: from.rung,
            receives: from.receives,
            id: from.id,
            limits: Limits::new(
                from.send_depth,
                from.recv_depth,
                MAX_INLINE,
                Capabilities::empty(),
            ),
            stopped: false,
            doorbell,
        })
    }

    /// The rings and the counters as they are now, from which [`new`](Self::new) can carry on.
    pub fn description(&self) -> QueuePairDescription {
        QueuePairDescription {
            send: self.send.description(),
            recv: self.recv.description(),
            id: self.id,
            send_depth: self.limits.send_depth,
            recv_depth: self.limits.recv_depth,
            progress: self.progress,
            rung: self.rung,
            receives: self.receives,
        }
    }

    /// Gives up the rings, so that other code can take them over.
    pub fn into_parts(self) -> (QueuePairDescription, D) {
        (self.description(), self.doorbell)
    }

    /// Fills the next slot. A kernel that is already at work may fetch it at once.
    ///
    /// # Safety
    ///
    /// The posting rules.
    #[inline(always)]
    unsafe fn post(&mut self, opcode: u8, payload: Source<'_>, at: Remote, flags: Flags) {
        let slot = self.send.slot(self.progress.posted);
        // SAFETY: the kernel fetches a request before it reports it, so with fewer than
        // `send_depth` unfinished this slot is free, and only its flags are being read. Inline
        // bytes are at most `MAX_INLINE`.
        unsafe {
            let (span, bits) = match payload {
                // The kernel reads the first segment of a READ even if there is none.
                Source::Inline([]) | Source::Registered(Local { len: 0, .. }) => {
                    (Segment::new_zeroed(), 0)
                }
                Source::Inline(bytes) => {
                    let inline = (&raw mut (*slot).inline).cast::<u8>();
                    inline.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                    let len = (bytes.len() as u32).into();
                    (Segment { len, ..Segment::new_zeroed() }, flag::INLINE)
                }
                Source::Registered(span) => (segment(span), against_lending(span.len)),
            };
            (*slot).segments = u8::from(span.len != 0);
            (*slot).segment = span;
            self.publish(opcode, bits, at, flags);
        }
    }

    /// The same for spans that add up to `len`.
    ///
    /// # Safety
    ///
    /// The posting rules, and there are at most [`MAX_GATHER`] spans.
    unsafe fn post_list(
        &mut self,
        opcode: u8,
        spans: &[Local],
        len: u32,
        at: Remote,
        flags: Flags,
    ) {
        let (slot, mut count) = (self.send.slot(self.progress.posted), 0);
        // SAFETY: as in `post`. The other segments follow the first, in place of inline bytes.
        unsafe {
            let segments = &raw mut (*slot).segment;
            segments.write(Segment::new_zeroed());
            for &span in spans.iter().filter(|span| span.len != 0) {
                segments.add(usize::from(count)).write(segment(span));
                count += 1;
            }
            (*slot).segments = count;
            self.publish(opcode, against_lending(len), at, flags);
        }
    }

    /// Completes the next slot, and passes it to the kernel with at least the flags in `bits`.
    ///
    /// # Safety
    ///
    /// The slot is free, and has its payload.
    #[inline(always)]
    unsafe fn publish(&mut self, opcode: u8, mut bits: u16, at: Remote, flags: Flags) {
        let position = self.progress.posted;
        let slot = self.send.slot(position);
        let is_read = opcode == opcode::READ;
        let Ticket(ticket) = self.progress.post(is_read);
        if is_read || flags.contains(Flags::SIGNALLED) {
            bits |= flag::SIGNALLED;
        }
        if flags.contains(Flags::FENCE) {
            bits |= flag::FENCE;
        }
        // SAFETY: the caller's promise.
        unsafe {
            (*slot).id = u64::from(ticket).into();
            (*slot).opcode = opcode;
            (*slot).remote_key = at.key.into();
            (*slot).remote_addr = at.addr.into();
        }
        self.send.flags(position).store(bits | flag::VALID, Ordering::Release);
    }

    /// Whether the kernel has yet to fetch the request before this batch. It then goes on to the
    /// batch by itself.
    ///
    /// After a failed doorbell the answer stays no, because `rung` has not moved.
    #[inline]
    fn kernel_is_behind(&self) -> bool {
        let batch = self.progress.posted.wrapping_sub(self.rung);
        if batch >= self.send.description().slots {
            // The batch itself has reused that slot.
            return false;
        }
        // The kernel clears a slot, fences and looks at the next. With this fence, either it sees
        // the batch or we see the slot clear.
        fence(Ordering::SeqCst);
        self.send.flags(self.rung.wrapping_sub(1)).load(Ordering::Relaxed) & flag::VALID != 0
    }
}

// SAFETY: the kernel executes the ring in order and touches only the segments in it. It has
// copied a SEND or WRITE before it starts the next request (see `LENT_FROM`), `Progress` holds
// back whatever overtakes a READ, and `Doorbell::stop` waits for the kernel to end.
unsafe impl<D: Doorbell> provider::QueuePair for QueuePair<D> {
    #[inline]
    fn id(&self) -> u32 {
        self.id
    }

    #[inline]
    fn limits(&self) -> Limits {
        self.limits
    }

    #[inline]
    unsafe fn write(&mut self, from: Source<'_>, to: Remote, _: Option<Imm>, flags: Flags) {
        // SAFETY: the caller's duty, which also rules out an immediate.
        unsafe { self.post(opcode::WRITE, from, to, flags) }
    }

    #[inline]
    unsafe fn send(&mut self, from: Source<'_>, flags: Flags) {
        // SAFETY: the caller's duty.
        unsafe { self.post(opcode::SEND, from, NOWHERE, flags) }
    }

    #[inline]
    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        // SAFETY: the caller's duty.
        unsafe { self.post(opcode::READ, Source::Registered(into), from, flags) }
    }

    fn shapes(&self) -> Shapes {
        Shapes::new(MAX_GATHER, false)
    }

    unsafe fn post_request(&mut self, request: Request<'_>) -> Result<(), ShapeError> {
        let len = request.check(self.limits, self.shapes())?;
        let (opcode, at) = request.to.map_or((opcode::SEND, NOWHERE), |to| (opcode::WRITE, to));
        // SAFETY: the payload has just been checked, and the rest is the caller's duty.
        unsafe {
            match request.from {
                Gather::Inline(bytes) => {
                    self.post(opcode, Source::Inline(bytes), at, request.flags)
                }
                Gather::List(spans) => self.post_list(opcode, spans, len, at, request.flags),
            }
        }
        Ok(())
    }

    #[inline]
    unsafe fn post_recv(&mut self, into: Local) {
        let slot = self.recv.slot(self.receives);
        // SAFETY: fewer than `recv_depth` receives are outstanding, so the slot is free.
        unsafe {
            (*slot).segments = 1;
            (*slot).segment = segment(into);
        }
        self.recv.flags(self.receives).store(flag::VALID, Ordering::Release);
        self.receives = self.receives.wrapping_add(1);
    }

    #[inline]
    unsafe fn retire(&mut self, ticket: Ticket) -> u32 {
        self.progress.retire(ticket)
    }

    fn position_of(&self, ticket: Ticket) -> Option<u32> {
        self.progress.position_of(ticket)
    }

    #[inline]
    fn ring(&mut self) -> Result<(), Fault> {
        if self.rung != self.progress.posted {
            if !self.kernel_is_behind() {
                self.doorbell.ring().map_err(Fault::Doorbell)?;
            }
            self.rung = self.progress.posted;
        }
        Ok(())
    }

    fn stop(&mut self) -> Result<(), Fault> {
        if !self.stopped {
            self.doorbell.stop().map_err(Fault::Stop)?;
            self.stopped = true;
            self.rung = self.progress.posted;
        }
        Ok(())
    }
}

/// The flag that keeps siw from [lending](LENT_FROM) a payload of `len` bytes.
#[inline]
fn against_lending(len: u32) -> u16 {
    if len >= LENT_FROM { flag::SIGNALLED } else { 0 }
}

#[inline]
fn segment(span: Local) -> Segment {
    Segment { addr: span.addr.into(), len: span.len.into(), key: span.key.into() }
}
