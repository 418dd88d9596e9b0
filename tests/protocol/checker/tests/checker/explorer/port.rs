//! A link's memory, and the provider traits over a [`Device`].

use std::cell::{Cell, RefCell};
use std::num::NonZeroU32;
use std::ops::Range;
use std::ptr::NonNull;
use std::slice;

use super::subject::provider::{
    self, Atomic, Capabilities, CompletionQueue, Event, Fault, Flags, Imm, Limits, Local, Padded,
    QueuePair, Remote, Source, Status, Ticket,
};
use super::subject::transfer::Transfers;
use super::subject::{self, Link, Memory, Notify, Params, Region, Setup};
use crate::config::{Config, Form, Role, Service, Transport, payload_len};
use crate::device::{Completion, Device, Fragment, Payload, Request, Work, pieces};

pub(super) type PortLink<'a> = Link<&'a Port, &'a Port, Transfers>;

pub(super) const FRAGMENT: u32 = 8;
const LINK_KEY: u32 = 1;
/// The keys of grants tell the peer whether a note follows.
pub(super) const SILENT_KEY: u32 = 2;
pub(super) const NOTED_KEY: u32 = 3;

pub(super) struct Port {
    pub(super) role: Role,
    pub(super) device: RefCell<Device>,
    pub(super) exposed: Arena,
    pub(super) private: Arena,
    /// Whether the calls that a provider may decline do anything.
    pub(super) offers_shortcuts: Cell<bool>,
    /// Whether the calls that only the fast path makes have had any effect.
    pub(super) fast_sent: Cell<bool>,
    pub(super) fast_received: Cell<bool>,
    /// Whether the link has broken a rule of the provider traits.
    misused: Cell<bool>,
    unrung: Cell<bool>,
    form: Form,
    params: Params,
    capabilities: Capabilities,
    /// The receive buffers in the order first posted, and how often each end of that ring moved.
    buffers: RefCell<Vec<Local>>,
    filled: Cell<usize>,
    posted: Cell<usize>,
}

/// Shakes hands. The completion of each HELLO is still to come.
pub(super) fn connect(ports: &[Port; 2]) -> [PortLink<'_>; 2] {
    let mut setups =
        [ports[0].setup(subject::Role::Connector), ports[1].setup(subject::Role::Acceptor)];
    assert_eq!(setups[0].poll(), Ok(false));
    for (from, to) in [(0, 1), (1, 0)] {
        let Some(Work::Send(hello)) = ports[from].device.borrow_mut().requests[0].work.take()
        else {
            panic!("the first request is not a SEND");
        };
        let hello = Completion::Received(hello.bytes(&ports[from].private.read()).into());
        ports[to].device.borrow_mut().consume_receive(hello).unwrap();
        assert_eq!(setups[to].poll(), Ok(true));
    }
    let [first, second] = setups.map(Setup::finish);
    [first.with_transfers(ports[0].transfers()), second.with_transfers(ports[1].transfers())]
}

impl Port {
    pub(super) fn new(config: &Config, role: Role) -> Self {
        let least_depth = if config.form == Form::Imm { 1 } else { 2 };
        let mut params =
            Params::new(config.ring).with_send_depth(role.send_depth.unwrap_or(least_depth));
        params.max_message = payload_len(config.largest_record());
        params.readable_ring = config.transport == Transport::Iwarp;
        params.receives = role.receives;
        params.max_inline = config.max_inline;
        params.notify = match config.form {
            Form::Imm => Notify::Imm,
            Form::Send => Notify::Send,
            Form::Marker | Form::Trailer => Notify::Poll,
        };
        params.service = match role.service {
            Service::Messages => subject::Service::Messages,
            Service::Writer => subject::Service::LatestWriter,
            Service::Reader => subject::Service::LatestReader,
        };
        let mut capabilities = match config.transport {
            Transport::Roce => {
                Capabilities::IMMEDIATE | Capabilities::ATOMICS | Capabilities::ACKNOWLEDGED
            }
            Transport::Iwarp => Capabilities::empty(),
        };
        capabilities.set(Capabilities::IN_ORDER_PLACEMENT, config.form == Form::Trailer);
        Self {
            role,
            device: RefCell::default(),
            exposed: Arena::new(params.exposed_bytes()),
            private: Arena::new(params.private_bytes()),
            offers_shortcuts: Cell::new(true),
            fast_sent: Cell::new(false),
            fast_received: Cell::new(false),
            misused: Cell::new(false),
            unrung: Cell::new(false),
            form: config.form,
            params,
            capabilities,
            buffers: RefCell::default(),
            filled: Cell::new(0),
            posted: Cell::new(0),
        }
    }

    fn transfers(&self) -> Transfers {
        if self.role.narrow_window {
            Transfers::with_window(4 * u64::from(FRAGMENT))
        } else {
            Transfers::with_fragment(NonZeroU32::new(FRAGMENT).unwrap())
        }
    }

    fn setup(&self, role: subject::Role) -> Setup<&Self, &Self> {
        let memory = Memory { exposed: self.exposed.region(), private: self.private.region() };
        // SAFETY: the queues are fresh, and the link borrows the owner of the memory.
        unsafe { Setup::new(self, self, memory, &self.params, role) }.unwrap()
    }

    pub(super) fn reset(&self, device: Device) {
        self.device.replace(device);
        self.filled.set(0);
        self.posted.set(0);
        self.misused.set(false);
        self.unrung.set(false);
    }

    pub(super) fn was_used_properly(&self) -> bool {
        !self.misused.get() && !self.unrung.get()
    }

    fn require(&self, holds: bool) {
        self.misused.set(self.misused.get() || !holds);
    }

    fn post(&self, work: Work, flags: Flags) {
        let device = &mut *self.device.borrow_mut();
        device.unfinished += 1;
        self.require(device.unfinished <= self.params.send_depth);
        self.unrung.set(true);
        let (signalled, fenced) = (flags.contains(Flags::SIGNALLED), flags.contains(Flags::FENCE));
        if !device.disconnected {
            device.requests.push(Request { work: Some(work), signalled, fenced, reported: false });
        }
    }

    fn payload(&self, source: Source<'_>) -> Payload {
        match source {
            Source::Inline(bytes) => {
                self.require(bytes.len() <= self.params.max_inline as usize);
                Payload::Copied(bytes.into())
            }
            Source::Registered(Local { addr, len, .. }) => {
                let span = addr as usize..addr as usize + len as usize;
                if self.capabilities.contains(Capabilities::ACKNOWLEDGED) {
                    Payload::Registered(span)
                } else {
                    Payload::Copied(self.private.read()[span].into())
                }
            }
        }
    }

    /// It declines those at the inline limit, so that both answers are tried.
    fn gather(&self, from: Padded<'_>) -> Option<Vec<u8>> {
        let mut bytes = [&from.head, from.body].concat();
        bytes.resize(from.size() - usize::from(from.trailer.is_some()), 0);
        bytes.extend(from.trailer);
        (self.offers_shortcuts.get() && from.size() != self.params.max_inline as usize)
            .then_some(bytes)
    }

    fn fragment(&self, local: Local, remote: Remote, reads: bool) -> Work {
        self.require(local.addr == remote.addr && local.len == FRAGMENT);
        let index = remote.addr as u32 / FRAGMENT;
        let last = index + 1 == self.role.fragments;
        Work::Fragment { fragment: Fragment { index, last, noted: remote.key == NOTED_KEY }, reads }
    }
}

// SAFETY: memory is touched only where it was posted, and never during a call back.
unsafe impl QueuePair for &Port {
    fn id(&self) -> u32 {
        0
    }

    fn limits(&self) -> Limits {
        let Params { send_depth, receives, max_inline, .. } = self.params;
        Limits::new(send_depth, receives, max_inline, self.capabilities)
    }

    unsafe fn write(&mut self, from: Source<'_>, to: Remote, imm: Option<Imm>, flags: Flags) {
        self.require(imm.is_none() || self.capabilities.contains(Capabilities::IMMEDIATE));
        let work = match from {
            Source::Inline([]) => Work::Probe { reads: false },
            Source::Registered(local) if to.key != LINK_KEY => self.fragment(local, to, false),
            _ => {
                let (from, imm) = (self.payload(from), imm.map(Imm::value));
                let pieces = pieces(self.form, from.bytes(&self.private.read()));
                Work::Write { from, to: to.addr as usize, imm, pieces }
            }
        };
        self.post(work, flags);
    }

    unsafe fn write_and_ring(
        &mut self,
        from: Source<'_>,
        to: Remote,
        imm: Imm,
        flags: Flags,
    ) -> Result<(), Fault> {
        self.fast_sent.set(true);
        // SAFETY: passed on to the caller.
        unsafe { self.write(from, to, Some(imm), flags) };
        self.ring()
    }

    unsafe fn write_padded(&mut self, from: Padded<'_>, to: Remote, flags: Flags) -> bool {
        // SAFETY: passed on to the caller.
        self.gather(from)
            .map(|it| unsafe { self.write(Source::Inline(&it), to, None, flags) })
            .is_some()
    }

    unsafe fn write_padded_and_ring(
        &mut self,
        from: Padded<'_>,
        to: Remote,
        imm: Option<Imm>,
        flags: Flags,
    ) -> bool {
        let Some(bytes) = self.gather(from) else { return false };
        self.fast_sent.set(true);
        // SAFETY: passed on to the caller.
        unsafe { self.write(Source::Inline(&bytes), to, imm, flags) };
        self.ring().is_ok()
    }

    unsafe fn send(&mut self, from: Source<'_>, flags: Flags) {
        self.post(Work::Send(self.payload(from)), flags);
    }

    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        self.require(!flags.contains(Flags::FENCE));
        let work = if into.len <= 1 {
            Work::Probe { reads: true }
        } else {
            self.fragment(into, from, true)
        };
        self.post(work, flags);
    }

    unsafe fn atomic(&mut self, _: Atomic, at: Remote, _: Local, flags: Flags) {
        let fragment = Fragment { index: 0, last: true, noted: at.key == NOTED_KEY };
        self.post(Work::Fragment { fragment, reads: true }, flags);
    }

    unsafe fn post_recv(&mut self, into: Local) {
        let (mut buffers, depth) = (self.buffers.borrow_mut(), self.params.receives as usize);
        if buffers.len() < depth {
            buffers.push(into);
        } else {
            let turn = self.posted.replace(self.posted.get() + 1);
            self.require(turn < self.filled.get() && into == buffers[turn % depth]);
        }
        self.device.borrow_mut().receives += 1;
    }

    unsafe fn retire(&mut self, Ticket(count): Ticket) -> u32 {
        self.device.borrow_mut().unfinished -= count;
        count
    }

    fn acquire_barrier(&self) {
        for (offset, bytes) in self.device.borrow_mut().unseen.drain(..) {
            self.exposed.write(offset, &bytes);
        }
    }

    fn ring(&mut self) -> Result<(), Fault> {
        self.unrung.set(false);
        Ok(())
    }

    fn stop(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}

// SAFETY: a SEND's bytes are in their buffer before its completion is returned.
unsafe impl CompletionQueue for &Port {
    fn poll(&mut self) -> Option<provider::Completion> {
        let completion = self.device.borrow_mut().completions.pop_front()?;
        self.acquire_barrier();
        let next_buffer = || {
            let buffers = self.buffers.borrow();
            buffers[self.filled.replace(self.filled.get() + 1) % buffers.len()]
        };
        let event = match completion {
            Completion::Finished(count) => Event::Finished(Ticket(count)),
            Completion::Failed => Event::Failed(Status::RetriesExhausted),
            Completion::Immediate(value) => {
                next_buffer();
                Event::Immediate(Imm::new(value))
            }
            Completion::Received(bytes) => {
                let buffer = next_buffer();
                self.require(bytes.len() <= buffer.len as usize);
                self.private.write(buffer.addr as usize, &bytes);
                Event::Received(bytes.len() as u32)
            }
        };
        Some(provider::Completion { queue: 0, event })
    }

    fn poll_immediate(&mut self, _: u32) -> Option<Imm> {
        let &Completion::Immediate(value) = self.device.borrow().completions.front()? else {
            return None;
        };
        self.offers_shortcuts.get().then(|| self.poll())?;
        self.fast_received.set(true);
        Some(Imm::new(value))
    }

    fn is_empty(&mut self) -> bool {
        self.offers_shortcuts.get() && self.device.borrow().completions.is_empty()
    }

    fn arm(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}

/// Memory that both the link and the checker write. Its device address is zero.
pub(super) struct Arena(Box<[Cell<u64>]>);

impl Arena {
    fn new(len: usize) -> Self {
        Self(vec![Cell::new(0); len.div_ceil(8)].into())
    }

    fn region(&self) -> Region {
        Region {
            start: NonNull::new(self.at(0..0)).unwrap(),
            len: self.len(),
            addr: 0,
            key: LINK_KEY,
        }
    }

    fn len(&self) -> usize {
        size_of_val(&*self.0)
    }

    pub(super) fn at(&self, span: Range<usize>) -> *mut u8 {
        assert!(span.end <= self.len());
        self.0.as_ptr().cast::<u8>().cast_mut().wrapping_add(span.start)
    }

    pub(super) fn read(&self) -> Vec<u8> {
        // SAFETY: the whole arena, which nothing writes during the copy.
        unsafe { slice::from_raw_parts(self.at(0..0), self.len()) }.to_vec()
    }

    pub(super) fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the span, and the arena is made of cells.
        unsafe { self.at(offset..offset + bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    pub(super) fn fill(&self, span: Range<usize>, value: u8) {
        self.write(span.start, &vec![value; span.len()]);
    }
}
