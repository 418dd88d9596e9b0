//! Two links on one fabric, whose queues are exactly as deep as the links were told.

use std::cell::{Cell, RefCell, RefMut};
use std::ptr::NonNull;
use std::rc::Rc;
use std::thread;

use immring_core::provider::{Access, QueuePair};
use immring_core::transfer::{Bulk, Transfers};
use immring_core::{Error, Link, Memory, Message, Mode, Notify, Params, Role, Setup, SetupError};
use immring_sim::{
    Counters, Fabric, Options, Region, SharedFabric, Side, SimCompletionQueue, SimQueuePair,
    Transport, open,
};

pub(crate) type SimLink<T = ()> = Link<SimQueuePair<Net>, SimCompletionQueue<Net>, T>;
pub(crate) type SimSetup = Setup<SimQueuePair<Net>, SimCompletionQueue<Net>>;

/// Every way of announcing data, on each transport that has it.
pub(crate) const FORMS: [(Transport, Mode); 7] = [
    (Transport::Roce, Mode::Imm),
    (Transport::Roce, Mode::Send),
    (Transport::Iwarp, Mode::Send),
    (Transport::Roce, Mode::Marker),
    (Transport::Iwarp, Mode::Marker),
    (Transport::Roce, Mode::Trailer),
    (Transport::Iwarp, Mode::Trailer),
];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Config {
    pub(crate) device: Options,
    pub(crate) params: [Params; 2],
    pub(crate) mode: Mode,
}

impl Config {
    /// A 4 KiB ring, 8 receives and 8 slots, on an instant device.
    pub(crate) fn new(transport: Transport, mode: Mode) -> Self {
        let mut device = Options::default();
        (device.transport, device.in_order_placement) = (transport, mode == Mode::Trailer);
        let mut params = Params::new(4096);
        params.notify = match (transport, mode) {
            (_, Mode::Marker | Mode::Trailer) => Notify::Poll,
            (Transport::Iwarp, _) => Notify::Auto,
            (_, Mode::Imm) => Notify::Imm,
            _ => Notify::Send,
        };
        Self { device, params: [params; 2], mode }
    }

    pub(crate) fn imm() -> Self {
        Self::new(Transport::Roce, Mode::Imm)
    }

    pub(crate) fn each() -> impl Iterator<Item = Self> {
        FORMS.into_iter().map(|(transport, mode)| Self::new(transport, mode))
    }

    pub(crate) fn with(mut self, adjust: impl FnMut(&mut Params)) -> Self {
        self.params.iter_mut().for_each(adjust);
        self
    }

    /// With the largest message that the ring allows.
    pub(crate) fn ring(self, size: u32) -> Self {
        self.with(|it| (it.ring_size, it.max_message) = (size, size / 4 * 3 - 9))
    }

    pub(crate) fn depths(self, receives: u32, send_depth: u32) -> Self {
        self.with(|it| {
            *it = it.with_send_depth(send_depth);
            it.receives = receives;
        })
    }

    pub(crate) fn min_send_depth(&self) -> u32 {
        if self.mode == Mode::Imm { 1 } else { 2 }
    }

    pub(crate) fn minimal(self) -> Self {
        self.ring(256).depths(3, self.min_send_depth())
    }

    /// On a device that moves only when stepped, and takes every liberty.
    pub(crate) fn unruly(mut self, seed: u64) -> Self {
        (self.device.seed, self.device.stepped, self.device.reorder) = (seed, true, true);
        self
    }

    pub(crate) fn connect(self) -> Rig {
        let net = Net::new(self);
        let mut setups = Side::BOTH.map(|side| net.setup(side).unwrap());
        assert_eq!(net.shake_hands(&mut setups), [Ok(true); 2]);
        let [a, b] = setups.map(Setup::finish);
        assert_eq!([a.send_mode(), a.recv_mode(), b.send_mode(), b.recv_mode()], [self.mode; 4]);
        Rig { a, b, net }
    }
}

const GUARD_WORDS: usize = 64;
/// What memory holds before a link gets it. It would pass for markers and trailers.
const DIRT: u64 = 0x0101_0101_0101_0101;

/// Registered memory between two guards. It lives as long as its fabric.
#[derive(Clone)]
pub(crate) struct Buffer {
    words: Rc<Vec<Cell<u64>>>,
    pub(crate) len: usize,
    pub(crate) region: Region,
}

impl Buffer {
    fn start(&self) -> *mut u8 {
        self.words[GUARD_WORDS..].as_ptr().cast_mut().cast()
    }

    pub(crate) fn put(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        // SAFETY: the range is checked, and the memory is in cells.
        unsafe { self.start().add(offset).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    pub(crate) fn get(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= self.len);
        let mut bytes = vec![0; len];
        // SAFETY: the range is checked, and the memory is in cells.
        unsafe { self.start().add(offset).copy_to(bytes.as_mut_ptr(), len) };
        bytes
    }

    pub(crate) fn words(&self) -> &[Cell<u64>] {
        &self.words[GUARD_WORDS..self.words.len() - GUARD_WORDS]
    }

    fn guards_are_intact(&self) -> bool {
        let after = &self.words[self.words.len() - GUARD_WORDS..];
        self.words[..GUARD_WORDS].iter().chain(after).all(|word| word.get() == DIRT)
    }

    fn for_link(&self, key: u32) -> immring_core::Region {
        let start = NonNull::new(self.start()).unwrap();
        immring_core::Region { start, len: self.len, addr: self.region.addr, key }
    }
}

struct Shared {
    config: Config,
    fabric: RefCell<Fabric>,
    buffers: RefCell<Vec<Buffer>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("failed with {:?}\nand {:?}", self.config, self.fabric);
        } else {
            assert!(self.buffers.borrow().iter().all(Buffer::guards_are_intact), "out of bounds");
        }
    }
}

/// A fabric, and the memory registered with it.
#[derive(Clone)]
pub(crate) struct Net(Rc<Shared>);

// SAFETY: the clones share one cell, which this only borrows.
unsafe impl SharedFabric for Net {
    fn with<R>(&self, use_it: impl FnOnce(&mut Fabric) -> R) -> R {
        use_it(&mut self.fabric())
    }
}

impl Net {
    pub(crate) fn new(config: Config) -> Self {
        let fabric = RefCell::new(Fabric::new(config.device).unwrap());
        Self(Rc::new(Shared { config, fabric, buffers: RefCell::default() }))
    }

    pub(crate) fn fabric(&self) -> RefMut<'_, Fabric> {
        self.0.fabric.borrow_mut()
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }

    pub(crate) fn buffer(&self, side: Side, len: usize, access: Access) -> Buffer {
        let words = Rc::new(vec![Cell::new(DIRT); len.div_ceil(8) + 2 * GUARD_WORDS]);
        let start = words[GUARD_WORDS..].as_ptr().cast_mut().cast();
        // SAFETY: the memory is in cells, which `buffers` keeps for as long as the fabric.
        let region = unsafe { self.fabric().register(side, start, len, access) }.unwrap();
        let buffer = Buffer { words, len, region };
        self.0.buffers.borrow_mut().push(buffer.clone());
        buffer
    }

    pub(crate) fn setup(&self, side: Side) -> Result<SimSetup, SetupError> {
        let params = &self.config().params[side as usize];
        let (queue_pair, completions) = open(self.clone(), side);
        let mut limits = queue_pair.limits();
        (limits.send_depth, limits.recv_depth) = (params.send_depth, params.receives);
        self.fabric().set_limits(side, limits).unwrap();

        let writable = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        let exposed = self.buffer(side, params.exposed_bytes(), writable);
        let private = self.buffer(side, params.private_bytes(), Access::LOCAL_WRITE);
        let memory = Memory {
            exposed: exposed.for_link(exposed.region.remote_key),
            private: private.for_link(private.region.local_key),
        };
        let role = if side == Side::A { Role::Connector } else { Role::Acceptor };
        // SAFETY: the queues are fresh, and keep the memory alive through the fabric.
        unsafe { Setup::new(queue_pair, completions, memory, params, role) }
    }

    /// Polls both ends until neither has anything to wait for.
    pub(crate) fn shake_hands(&self, setups: &mut [SimSetup; 2]) -> [Result<bool, SetupError>; 2] {
        for _ in 0..8 {
            let outcomes = setups.each_mut().map(|setup| {
                self.fabric().run();
                setup.poll()
            });
            if !outcomes.contains(&Ok(false)) {
                return outcomes;
            }
        }
        panic!("the handshake stalled");
    }

    pub(crate) fn counters(&self, side: Side) -> Counters {
        self.fabric().counters(side)
    }

    /// No RNR, overrun, bad key or any other misuse of the device.
    #[track_caller]
    pub(crate) fn assert_lawful(&self) {
        assert_eq!(Side::BOTH.map(|side| self.fabric().violation(side)), [None; 2]);
    }
}

pub(crate) struct Rig<T = ()> {
    pub(crate) a: SimLink<T>,
    pub(crate) b: SimLink<T>,
    pub(crate) net: Net,
}

impl Rig {
    pub(crate) fn with_transfers(self, transfers: Transfers) -> Rig<Transfers> {
        let (a, b) = (self.a.with_transfers(transfers.clone()), self.b.with_transfers(transfers));
        Rig { a, b, net: self.net }
    }
}

impl<T: Bulk> Rig<T> {
    pub(crate) fn link(&self, side: Side) -> &SimLink<T> {
        if side == Side::A { &self.a } else { &self.b }
    }

    /// Polls both ends until all traffic has stopped, which it must.
    #[track_caller]
    pub(crate) fn settle(&self) {
        let requests = || Side::BOTH.map(|side| self.net.counters(side).requests());
        for _ in 0..100_000 {
            let before = requests();
            for side in Side::BOTH {
                self.net.fabric().run();
                self.link(side).poll().unwrap();
            }
            if requests() == before {
                return self.net.assert_lawful();
            }
        }
        panic!("the traffic never stops");
    }

    /// Makes the call, and if it would block, once more when all has settled.
    #[track_caller]
    pub(crate) fn eventually<R>(&self, mut call: impl FnMut() -> Result<R, Error>) -> R {
        ready(call()).unwrap_or_else(|| {
            self.settle();
            call().unwrap()
        })
    }

    #[track_caller]
    pub(crate) fn send(&self, side: Side, message: &[u8]) {
        self.eventually(|| self.link(side).try_send(message));
    }

    #[track_caller]
    pub(crate) fn recv(&self, side: Side) -> Option<Vec<u8>> {
        self.eventually(|| recv(self.link(side)))
    }

    #[track_caller]
    pub(crate) fn close(&self) {
        ready(self.a.try_close());
        self.eventually(|| self.b.try_close());
        self.eventually(|| self.a.try_close());
        self.net.assert_lawful();
    }
}

/// `None` if the call would block. Any other error fails the test.
#[track_caller]
pub(crate) fn ready<R>(result: Result<R, Error>) -> Option<R> {
    match result {
        Err(Error::WouldBlock) => None,
        result => Some(result.unwrap()),
    }
}

pub(crate) fn bytes(message: &Message<'_>) -> Vec<u8> {
    let mut bytes = vec![0; message.len()];
    assert_eq!(message.copy_to(0, &mut bytes), bytes.len());
    bytes
}

pub(crate) fn recv<T: Bulk>(link: &SimLink<T>) -> Result<Option<Vec<u8>>, Error> {
    Ok(link.try_recv()?.as_ref().map(bytes))
}

/// Queues a message without flushing it.
pub(crate) fn commit<T: Bulk>(link: &SimLink<T>, message: &[u8]) -> Result<(), Error> {
    let mut slot = link.try_reserve(message.len())?;
    slot.copy_from_slice(message);
    slot.commit();
    Ok(())
}

/// Sends numbered messages of `len` bytes until one would block, and returns how many went.
pub(crate) fn fill<T: Bulk>(link: &SimLink<T>, len: usize) -> usize {
    (0..).take_while(|&nth| ready(link.try_send(&vec![nth as u8; len])).is_some()).count()
}
