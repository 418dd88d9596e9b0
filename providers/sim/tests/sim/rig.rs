//! A fabric with one small registration on each side.

use std::cell::{Cell, RefCell};
use std::iter;

use immring_core::provider::{
    Access, Atomic, CompletionQueue, Event, Flags, Imm, Local, QueuePair, Remote, Source,
};
use immring_sim::{
    Fabric, Options, Region, Side, SimCompletionQueue, SimQueuePair, Transport, open,
};

pub(crate) const LEN: usize = 256;
pub(crate) const QUIET: Flags = Flags::empty();
pub(crate) const SIGNALLED: Flags = Flags::SIGNALLED;

#[repr(align(8))]
struct Memory([Cell<u8>; LEN]);

pub(crate) struct End<'f> {
    pub(crate) queue: SimQueuePair<&'f RefCell<Fabric>>,
    pub(crate) completions: SimCompletionQueue<&'f RefCell<Fabric>>,
    pub(crate) region: Region,
    fabric: &'f RefCell<Fabric>,
    side: Side,
    // Declared after `queue`, which stops when dropped.
    memory: Box<Memory>,
}

pub(crate) fn fabric(adjust: impl FnOnce(&mut Options)) -> RefCell<Fabric> {
    let mut options = Options::default();
    adjust(&mut options);
    RefCell::new(Fabric::new(options).unwrap())
}

pub(crate) fn iwarp(options: &mut Options) {
    options.transport = Transport::Iwarp;
}

pub(crate) fn ends(fabric: &RefCell<Fabric>) -> [End<'_>; 2] {
    Side::BOTH.map(|side| {
        let memory = Box::new(Memory([const { Cell::new(0) }; LEN]));
        let start = memory.0.as_ptr().cast_mut().cast();
        let region = unsafe { fabric.borrow_mut().register(side, start, LEN, Access::all()) };
        let (queue, completions) = open(fabric, side);
        End { queue, completions, region: region.unwrap(), fabric, side, memory }
    })
}

impl End<'_> {
    /// Registers the same memory again.
    pub(crate) fn register(&self, access: Access) -> Result<Region, immring_sim::Error> {
        let start = self.memory.0.as_ptr().cast_mut().cast();
        unsafe { self.fabric.borrow_mut().register(self.side, start, LEN, access) }
    }

    pub(crate) fn bytes(&self) -> [u8; LEN] {
        self.memory.0.each_ref().map(Cell::get)
    }

    pub(crate) fn fill(&self, byte: u8) {
        self.memory.0.iter().for_each(|cell| cell.set(byte));
    }

    pub(crate) fn source(&self, len: u32) -> Source<'static> {
        Source::Registered(self.region.local(0, len))
    }

    pub(crate) fn write(&mut self, from: Source<'_>, to: Remote, flags: Flags) {
        unsafe { self.queue.write(from, to, None, flags) }
    }

    pub(crate) fn notify(&mut self, to: Remote) {
        unsafe { self.queue.write(Source::Inline(&[1]), to, Some(Imm::new(7)), QUIET) }
    }

    pub(crate) fn send(&mut self, from: Source<'_>, flags: Flags) {
        unsafe { self.queue.send(from, flags) }
    }

    pub(crate) fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        unsafe { self.queue.read(from, into, flags) }
    }

    pub(crate) fn add(&mut self, at: Remote) {
        unsafe { self.queue.atomic(Atomic::FetchAdd(1), at, self.region.local(0, 8), QUIET) }
    }

    pub(crate) fn post_recv(&mut self, len: u32) {
        unsafe { self.queue.post_recv(self.region.local(0, len)) }
    }

    pub(crate) fn ring(&mut self) {
        self.queue.ring().unwrap();
    }

    pub(crate) fn events(&mut self) -> Vec<Event> {
        iter::from_fn(|| self.completions.poll()).map(|completion| completion.event).collect()
    }
}
