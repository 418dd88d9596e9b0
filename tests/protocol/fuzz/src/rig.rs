//! A real link on a device that the fuzzer scripts.
//!
//! The device is honest: it holds the link to the posting rules, and reports only what a device
//! could. The peer behind it is not. Each region is an allocation of exactly its size, so that
//! AddressSanitizer sees any access beyond it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::{self, NonNull};

use arbitrary::{Result, Unstructured};
use immring_core::provider::{
    Atomic, Capabilities, Completion, CompletionQueue, Event, Fault, Flags, Imm, Limits, Local,
    QueuePair, Remote, Source, Status, Ticket,
};
use immring_core::{Link, Memory, Notify, Params, Region, Role, Setup};

/// Every ability, and nothing that rules a mode out.
pub(crate) const ABLE: Capabilities = Capabilities::IMMEDIATE
    .union(Capabilities::ATOMICS)
    .union(Capabilities::ACKNOWLEDGED)
    .union(Capabilities::IN_ORDER_PLACEMENT);
/// The local key of transfers, whose memory this device never touches.
pub(crate) const TRANSFER_KEY: u32 = 7;
/// The remote key of the peer's ring.
pub(crate) const RING_KEY: u32 = 9;
/// The peer's R.
pub(crate) const PEER_RECEIVES: u32 = 5;

pub(crate) struct Rig {
    pub(crate) params: Params,
    capabilities: Capabilities,
    memory: Memory,
    queues: RefCell<Queues>,
}

#[derive(Default)]
struct Queues {
    receives: VecDeque<Local>,
    completions: VecDeque<Event>,
    unfinished: u32,
    unreported: u32,
    stopped: bool,
    remote_spans: Vec<(Remote, u32)>,
}

impl Rig {
    /// An end with any valid small parameters, on any kind of device.
    pub(crate) fn arbitrary(input: &mut Unstructured<'_>) -> Result<Self> {
        let mut params = Params::new(256 << input.int_in_range(0..=2)?)
            .with_send_depth(input.int_in_range(2..=5)?);
        params.max_message = params.ring_size / 4 * 3 - 9 - u32::from(input.arbitrary::<u8>()? / 2);
        params.receives = input.int_in_range(3..=6)?;
        params.max_inline = *input.choose(&[0, 92])?;
        params.notify = *input.choose(&[Notify::Auto, Notify::Send, Notify::Poll])?;
        let capabilities = Capabilities::from_bits_truncate(input.arbitrary::<u8>()?.into());
        Ok(Self::new(params, capabilities & ABLE))
    }

    pub(crate) fn new(params: Params, capabilities: Capabilities) -> Self {
        let region = |len: usize| {
            let words = Box::into_raw(vec![u64::MAX; len / 8].into_boxed_slice());
            Region { start: NonNull::new(words.cast()).unwrap(), len, addr: 0, key: 1 }
        };
        let (exposed, private) = (region(params.exposed_bytes()), region(params.private_bytes()));
        let memory = Memory { exposed, private };
        Self { params, capabilities, memory, queues: RefCell::default() }
    }

    /// Call it once.
    pub(crate) fn setup(&self, role: Role) -> Setup<&Self, &Self> {
        // SAFETY: the queues are fresh, and the setup borrows the owner of the memory.
        unsafe { Setup::new(self, self, self.memory, &self.params, role) }.unwrap()
    }

    /// A valid HELLO from a peer of the same sizes, which offers every mode.
    pub(crate) fn peer_hello(&self, in_order: bool) -> Vec<u8> {
        let offer = 0x17 | u32::from(in_order) << 3;
        let Params { ring_size, max_message, .. } = self.params;
        let words = [offer, 0, 0, RING_KEY, ring_size, max_message, PEER_RECEIVES, 2 * ring_size];
        [b"immring\0\x01\x01\0\0", words.map(u32::to_be_bytes).as_flattened()].concat()
    }

    /// A link past its handshake, with an idle send queue.
    pub(crate) fn link(&self, peer_in_order: bool) -> Link<&Self, &Self> {
        let mut setup = self.setup(Role::Acceptor);
        self.deliver_send(&self.peer_hello(peer_in_order));
        assert_eq!(setup.poll(), Ok(true));
        let link = setup.finish();
        self.finish_requests(u32::MAX);
        link.poll().unwrap();
        link
    }

    /// Without a receive waiting, nothing arrives.
    pub(crate) fn deliver_send(&self, bytes: &[u8]) {
        let queues = &mut *self.queues.borrow_mut();
        let Some(into) = queues.receives.pop_front() else { return };
        if bytes.len() > into.len as usize {
            return queues.fail(Status::LocalLength);
        }
        // SAFETY: `post_recv` checked the span, and the link leaves a posted buffer alone.
        unsafe { copy(bytes, self.memory.private, into.addr as usize) };
        queues.completions.push_back(Event::Received(bytes.len() as u32));
    }

    pub(crate) fn deliver_immediate(&self, value: u32) {
        let queues = &mut *self.queues.borrow_mut();
        if queues.receives.pop_front().is_some() {
            queues.completions.push_back(Event::Immediate(Imm::new(value)));
        }
    }

    /// A WRITE to any place that the ring's key opens.
    pub(crate) fn deliver_write(&self, offset: usize, bytes: &[u8]) {
        let exposed = self.memory.exposed;
        let offset = offset % exposed.len;
        // SAFETY: the span is cut to the region, which no reference covers.
        unsafe { copy(&bytes[..bytes.len().min(exposed.len - offset)], exposed, offset) };
    }

    pub(crate) fn finish_requests(&self, most: u32) {
        let queues = &mut *self.queues.borrow_mut();
        let count = most.min(queues.unreported);
        queues.unreported -= count;
        queues.completions.extend((count > 0).then_some(Event::Finished(Ticket(count))));
    }

    pub(crate) fn fail(&self, status: Status) {
        self.queues.borrow_mut().fail(status);
    }

    pub(crate) fn exposed(&self) -> Range<usize> {
        let start = self.memory.exposed.start.addr().get();
        start..start + self.memory.exposed.len
    }

    /// The peer's memory that requests have named since the last call.
    pub(crate) fn take_remote_spans(&self) -> Vec<(Remote, u32)> {
        std::mem::take(&mut self.queues.borrow_mut().remote_spans)
    }

    fn check(&self, span: Local) {
        let end = span.addr + u64::from(span.len);
        assert!(span.key == TRANSFER_KEY || end <= self.memory.private.len as u64, "{span:?}");
    }

    fn post(&self, local: Source<'_>, remote: Option<Remote>) {
        let len = match local {
            Source::Inline(bytes) => {
                assert!(bytes.len() <= self.params.max_inline as usize);
                bytes.len() as u32
            }
            Source::Registered(span) => {
                self.check(span);
                span.len
            }
        };
        let queues = &mut *self.queues.borrow_mut();
        assert!(!queues.stopped && queues.unfinished < self.params.send_depth);
        queues.unfinished += 1;
        queues.unreported += 1;
        queues.remote_spans.extend(remote.filter(|_| len > 0).map(|remote| (remote, len)));
    }
}

impl Queues {
    fn fail(&mut self, status: Status) {
        self.completions.push_back(Event::Failed(status));
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        for Region { start, len, .. } in [self.memory.exposed, self.memory.private] {
            let words = ptr::slice_from_raw_parts_mut(start.as_ptr().cast::<u64>(), len / 8);
            // SAFETY: this is the allocation of `new`, and the link that borrowed it is gone.
            drop(unsafe { Box::from_raw(words) });
        }
    }
}

/// # Safety
///
/// The span lies within `region`, and no reference covers it.
unsafe fn copy(bytes: &[u8], region: Region, offset: usize) {
    // SAFETY: passed on to the caller.
    unsafe { region.start.as_ptr().add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
}

// SAFETY: it writes only to posted receives and to the ring, and never calls the link.
unsafe impl QueuePair for &Rig {
    fn id(&self) -> u32 {
        0
    }

    fn limits(&self) -> Limits {
        let Params { send_depth, receives, max_inline, .. } = self.params;
        Limits::new(send_depth, receives, max_inline, self.capabilities)
    }

    unsafe fn write(&mut self, from: Source<'_>, to: Remote, imm: Option<Imm>, _: Flags) {
        assert!(imm.is_none() || self.capabilities.contains(Capabilities::IMMEDIATE));
        self.post(from, Some(to));
    }

    unsafe fn send(&mut self, from: Source<'_>, _: Flags) {
        self.post(from, None);
    }

    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        assert!(!flags.contains(Flags::FENCE));
        self.post(Source::Registered(into), Some(from));
    }

    unsafe fn atomic(&mut self, _: Atomic, at: Remote, into: Local, _: Flags) {
        assert!(self.capabilities.contains(Capabilities::ATOMICS));
        assert!(at.addr.is_multiple_of(8) && into.len == 8);
        self.post(Source::Registered(into), Some(at));
    }

    unsafe fn post_recv(&mut self, into: Local) {
        self.check(into);
        let queues = &mut *self.queues.borrow_mut();
        assert!(!queues.stopped && queues.receives.len() < self.params.receives as usize);
        assert!(!queues.receives.contains(&into), "a buffer was posted twice");
        queues.receives.push_back(into);
    }

    unsafe fn retire(&mut self, Ticket(count): Ticket) -> u32 {
        self.queues.borrow_mut().unfinished -= count;
        count
    }

    fn ring(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    fn stop(&mut self) -> Result<(), Fault> {
        let queues = &mut *self.queues.borrow_mut();
        queues.stopped = true;
        queues.unreported = 0;
        queues.receives.clear();
        Ok(())
    }
}

// SAFETY: every completion is queued after its bytes are in place, on the same thread.
unsafe impl CompletionQueue for &Rig {
    fn poll(&mut self) -> Option<Completion> {
        self.queues.borrow_mut().completions.pop_front().map(|event| Completion { queue: 0, event })
    }

    fn arm(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}
