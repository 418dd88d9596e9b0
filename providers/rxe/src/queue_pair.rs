//! Fills rxe's send and receive rings.

use immring_core::layout::rxe::{
    AtomicOperands, MAX_GATHER, RdmaOperands, RecvWqe, Segment, SendWqe, Transfer, flag, opcode,
};
use immring_core::provider::{
    self, Atomic, Fault, Flags, Gather, Imm, Limits, Local, Remote, Request, ShapeError, Shapes,
    Source, Ticket,
};
use zerocopy::{FromZeros, transmute};

use crate::ring::LiveRing;
use crate::{BadDescription, QueuePairDescription};

/// A failure does not say what kind of work it is about, so receives have an id that no request has.
pub(crate) const RECEIVE_ID: u64 = u64::MAX;

/// The system calls behind a [`QueuePair`]. An error is an `errno`.
pub trait Doorbell {
    /// Makes the kernel look at the send queue: `POST_SEND` with no requests.
    ///
    /// # Errors
    ///
    /// The `errno` of the command.
    fn ring(&mut self) -> Result<(), i32>;

    /// Ends the kernel's work on the queue pair and waits for that: `DESTROY_QP`. The error state
    /// is not enough, as rxe enters it while a packet may still be being copied.
    ///
    /// # Errors
    ///
    /// The `errno` of the command.
    fn stop(&mut self) -> Result<(), i32>;
}

/// The send and receive queues of an rxe connection.
#[derive(Debug)]
pub struct QueuePair<D> {
    send: LiveRing,
    recv: LiveRing,
    posted: u32,
    rung: u32,
    finished: u32,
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
    /// If the description passes, it is true of a reliable rxe queue pair. The rings stay mapped
    /// while the result exists, and only it and the kernel use them. `doorbell` does what
    /// [`Doorbell`] says, to that queue pair, and never calls back into the link that owns it.
    pub unsafe fn new(from: QueuePairDescription, doorbell: D) -> Result<Self, BadDescription> {
        from.check()?;
        // SAFETY: checked above, and kept mapped by the caller.
        let (send, recv) = unsafe { (LiveRing::new(from.send), LiveRing::new(from.recv)) };
        Ok(Self {
            send,
            recv,
            posted: from.posted,
            rung: from.rung,
            finished: from.finished,
            receives: from.receives,
            id: from.id,
            limits: from.limits(),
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
            max_inline: self.limits.max_inline,
            posted: self.posted,
            rung: self.rung,
            finished: self.finished,
            receives: self.receives,
        }
    }

    /// The doorbell, which a host can ring for whoever carries on.
    pub fn doorbell(&mut self) -> &mut D {
        &mut self.doorbell
    }

    /// Gives up the rings, so that other code can take them over.
    pub fn into_parts(self) -> (QueuePairDescription, D) {
        (self.description(), self.doorbell)
    }

    /// Writes `request` and its payload to the next slot.
    ///
    /// # Safety
    ///
    /// The posting rules.
    #[inline(always)]
    unsafe fn post(&mut self, mut request: SendWqe, payload: Source<'_>, flags: Flags) {
        let slot = self.send.slot::<SendWqe>(self.posted);
        self.posted = self.posted.wrapping_add(1);
        request.id = u64::from(self.posted).into();
        request.flags = request_flags(flags).into();
        // SAFETY: the kernel retires a slot before it reports the request, so with fewer than
        // `send_depth` unfinished this one is free. It has room for a segment or `max_inline`
        // bytes after the request.
        unsafe {
            let tail = slot.add(1);
            match payload {
                Source::Inline([]) | Source::Registered(Local { len: 0, .. }) => {}
                Source::Inline(bytes) => {
                    request.flags |= flag::INLINE;
                    request.transfer = Transfer::new(bytes.len() as u32, 0);
                    tail.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                }
                Source::Registered(span) => {
                    request.transfer = Transfer::new(span.len, 1);
                    tail.cast::<Segment>().write(segment(span));
                }
            }
            slot.write(request);
        }
    }

    /// The same for spans that add up to `len`.
    ///
    /// # Safety
    ///
    /// The posting rules, and the list is within the limit.
    unsafe fn post_list(&mut self, mut request: SendWqe, spans: &[Local], len: u32, flags: Flags) {
        let (slot, mut count) = (self.send.slot::<SendWqe>(self.posted), 0);
        for &span in spans.iter().filter(|span| span.len != 0) {
            // SAFETY: the slot is free, and the limit is what it has room for.
            unsafe { slot.add(1).cast::<Segment>().add(count as usize).write(segment(span)) };
            count += 1;
        }
        request.transfer = Transfer::new(len, count);
        // SAFETY: the caller's duty.
        unsafe { self.post(request, Source::Inline(&[]), flags) }
    }
}

// SAFETY: the kernel executes the ring in order and touches only the segments in it. It reports
// a request once it and all before it are acknowledged, and `Doorbell::stop` waits for it to end.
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
    unsafe fn write(&mut self, from: Source<'_>, to: Remote, imm: Option<Imm>, flags: Flags) {
        // SAFETY: the caller's duty.
        unsafe { self.post(writing(to, imm), from, flags) }
    }

    #[inline]
    unsafe fn send(&mut self, from: Source<'_>, flags: Flags) {
        // SAFETY: the caller's duty.
        unsafe { self.post(sending(None), from, flags) }
    }

    #[inline]
    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        // SAFETY: the caller's duty.
        unsafe { self.post(rdma(opcode::READ, from), Source::Registered(into), flags) }
    }

    #[inline]
    unsafe fn atomic(&mut self, operation: Atomic, at: Remote, into: Local, flags: Flags) {
        let (opcode, compare_or_add, swap) = match operation {
            Atomic::FetchAdd(addend) => (opcode::FETCH_ADD, addend, 0),
            Atomic::CompareSwap { expected, new } => (opcode::COMPARE_SWAP, expected, new),
        };
        let operands = AtomicOperands {
            compare_or_add: compare_or_add.into(),
            swap: swap.into(),
            remote_key: at.key.into(),
            reserved: 0.into(),
        };
        let request = SendWqe { operands: transmute!(operands), ..rdma(opcode, at) };
        // SAFETY: the caller's duty.
        unsafe { self.post(request, Source::Registered(into), flags) }
    }

    /// The kernel grants as many segments as fit the room for inline payload.
    #[inline]
    fn shapes(&self) -> Shapes {
        let spans = self.limits.max_inline / size_of::<Segment>() as u32;
        Shapes::new(spans.clamp(1, MAX_GATHER), true)
    }

    unsafe fn post_request(&mut self, request: Request<'_>) -> Result<(), ShapeError> {
        let len = request.check(self.limits, self.shapes())?;
        let Request { to, imm, flags, .. } = request;
        let head = to.map_or_else(|| sending(imm), |to| writing(to, imm));
        // SAFETY: the payload has just been checked, and the rest is the caller's duty.
        unsafe {
            match request.from {
                Gather::Inline(bytes) => self.post(head, Source::Inline(bytes), flags),
                Gather::List(spans) => self.post_list(head, spans, len, flags),
            }
        }
        Ok(())
    }

    #[inline]
    unsafe fn post_recv(&mut self, into: Local) {
        let receive = RecvWqe {
            id: RECEIVE_ID.into(),
            transfer: Transfer::new(into.len, 1),
            segment: segment(into),
            ..RecvWqe::new_zeroed()
        };
        // SAFETY: fewer than `recv_depth` receives are outstanding, so the slot is free.
        unsafe { self.recv.slot::<RecvWqe>(self.receives).write(receive) };
        self.receives = self.receives.wrapping_add(1);
        self.recv.produce_until(self.receives);
    }

    #[inline]
    unsafe fn retire(&mut self, Ticket(finished): Ticket) -> u32 {
        finished.wrapping_sub(core::mem::replace(&mut self.finished, finished))
    }

    fn position_of(&self, Ticket(through): Ticket) -> Option<u32> {
        let before = through.wrapping_sub(1).wrapping_sub(self.finished);
        (before < self.posted.wrapping_sub(self.finished)).then_some(before)
    }

    #[inline]
    fn ring(&mut self) -> Result<(), Fault> {
        if self.rung != self.posted {
            self.send.produce_until(self.posted);
            self.doorbell.ring().map_err(Fault::Doorbell)?;
            self.rung = self.posted;
        }
        Ok(())
    }

    fn stop(&mut self) -> Result<(), Fault> {
        if !self.stopped {
            self.doorbell.stop().map_err(Fault::Stop)?;
            self.stopped = true;
            self.rung = self.posted;
        }
        Ok(())
    }
}

#[inline(always)]
fn writing(to: Remote, imm: Option<Imm>) -> SendWqe {
    let opcode = if imm.is_some() { opcode::WRITE_WITH_IMMEDIATE } else { opcode::WRITE };
    SendWqe { immediate: imm.map_or([0; 4], Imm::to_wire), ..rdma(opcode, to) }
}

#[inline(always)]
fn sending(imm: Option<Imm>) -> SendWqe {
    let opcode = if imm.is_some() { opcode::SEND_WITH_IMMEDIATE } else { opcode::SEND };
    let immediate = imm.map_or([0; 4], Imm::to_wire);
    SendWqe { opcode: opcode.into(), immediate, ..SendWqe::new_zeroed() }
}

/// A request that addresses the peer's memory.
#[inline(always)]
fn rdma(opcode: u32, at: Remote) -> SendWqe {
    SendWqe {
        opcode: opcode.into(),
        remote_addr: at.addr.into(),
        iova: at.addr.into(),
        operands: transmute!(RdmaOperands { remote_key: at.key.into(), reserved: [0; 20] }),
        ..SendWqe::new_zeroed()
    }
}

#[inline]
fn segment(span: Local) -> Segment {
    Segment { addr: span.addr.into(), len: span.len.into(), key: span.key.into() }
}

#[inline]
fn request_flags(flags: Flags) -> u32 {
    let bit = |ours, theirs| if flags.contains(ours) { theirs } else { 0 };
    bit(Flags::SIGNALLED, flag::SIGNALLED) | bit(Flags::FENCE, flag::FENCE)
}
