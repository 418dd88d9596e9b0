//! A link behind a cache that the NIC does not see needs every call of a hook, and no other.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::path::Path;
use std::ptr::NonNull;
use std::{fs, slice};

use immring_core::buffers::{Buffer, BufferedLink};
use immring_core::handover::{Area, Description, Invalid};
use immring_core::provider::{Access, Cache, QueuePair, Remote};
use immring_core::transfer::{Bulk, Operation, Refusal, Token, Transfers};
use immring_core::{Error, Notify, Params, Role, Setup, SetupError};
use immring_mlx5::{Mlx5CompletionQueue, Mlx5Link, Mlx5QueuePair, Platform, Queues, attach};
use immring_mlx5_board::{Board, Software, hand_over, params, software_barriers};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::{Link, MODES, board, connect, keep, message};

/// A file, by its path within the workspace, and a line of it.
type Site = (String, u32);
type Queued<P> = Setup<Mlx5QueuePair<P>, Mlx5CompletionQueue<P>>;

#[derive(Clone, Copy, PartialEq)]
#[repr(align(64))]
struct Line([u8; 64]);

/// A write-back cache so large that it holds all of the board's memory, and at first stale.
struct Lines {
    memory: NonNull<Line>,
    /// What the CPU sees, at addresses of its own.
    view: Vec<Cell<Line>>,
    /// A line that differs from this is dirty.
    as_fetched: Vec<Cell<Line>>,
    reached: RefCell<BTreeSet<Site>>,
    /// The call that is taken out.
    omitted: Option<Site>,
}

impl Lines {
    fn new(board: &Board<'_>, omitted: Option<Site>) -> &'static Self {
        let stale = vec![Cell::new(Line([0xaa; 64])); board.memory().len() / 64];
        let (memory, reached) = (board.memory().cast(), RefCell::default());
        keep(Self { memory, view: stale.clone(), as_fetched: stale, reached, omitted })
    }

    /// What to add to an address in memory, for that in the view.
    fn offset(&self) -> u64 {
        let view = self.view.as_ptr().expose_provenance();
        (view as u64).wrapping_sub(self.memory.addr().get() as u64)
    }

    fn is_dirty(&self, line: usize) -> bool {
        self.view[line] != self.as_fetched[line]
    }

    fn write_back(&self, line: usize) {
        if self.is_dirty(line) {
            self.as_fetched[line].set(self.view[line].get());
            unsafe { self.memory.add(line).write(self.view[line].get()) };
        }
    }

    fn fetch(&self, line: usize) {
        assert!(!self.is_dirty(line), "a dirty line was invalidated");
        self.view[line].set(unsafe { self.memory.add(line).read() });
        self.as_fetched[line].set(self.view[line].get());
    }

    /// A cache may evict a line at any time, and fetch it again on speculation.
    fn churn(&self, random: &mut SmallRng) {
        for _ in 0..200 {
            let line = random.random_range(0..self.view.len());
            self.write_back(line);
            self.fetch(line);
        }
    }

    #[track_caller]
    fn hook(&self, start: *const u8, len: usize, action: fn(&Self, usize)) {
        let site = (Location::caller().file().to_owned(), Location::caller().line());
        if self.omitted.as_ref() != Some(&site) && len > 0 {
            let start = start.addr() - self.view.as_ptr().addr();
            (start / 64..(start + len).div_ceil(64)).for_each(|line| action(self, line));
        }
        self.reached.borrow_mut().insert(site);
    }
}

unsafe impl Cache for Lines {
    unsafe fn clean(&self, start: *const u8, len: usize) {
        self.hook(start, len, Self::write_back);
    }

    unsafe fn invalidate(&self, start: *const u8, len: usize) {
        self.hook(start, len, Self::fetch);
    }
}

#[derive(Clone, Copy)]
struct Cached(&'static Lines);

unsafe impl Platform for Cached {
    software_barriers!();

    fn cache(&self) -> Option<&dyn Cache> {
        Some(self.0)
    }
}

/// Moves all but the registers, which are never cached.
fn shifted(mut description: Description<Queues>, by: u64) -> Description<Queues> {
    let shift = |area, address: u64, _| match area {
        Area::Doorbell | Area::ArmRegister => Some(address),
        _ => Some(address.wrapping_add(by)),
    };
    description.translate(shift).unwrap();
    description
}

fn shifted_pointer(pointer: NonNull<u8>, by: u64) -> NonNull<u8> {
    let address = pointer.addr().get().wrapping_add(by as usize);
    NonNull::new(std::ptr::with_exposed_provenance_mut(address)).unwrap()
}

/// Creates an end for a CPU that sees memory `offset` further on. Returns its queue's number too.
fn begin<P: Platform + Copy>(
    board: &mut Board<'_>,
    (platform, offset): (P, u64),
    params: &Params,
    role: Role,
) -> Result<(Queued<P>, u32), SetupError> {
    let mut cq = board.create_cq(params.completions());
    let mut qp = board.create_qp(cq.number, params);
    let mut memory = board.link_memory(qp.number, params);
    for at in [&mut cq.ring, &mut cq.record, &mut qp.send_ring, &mut qp.recv_ring, &mut qp.record] {
        *at = at.wrapping_add(offset);
    }
    for region in [&mut memory.exposed, &mut memory.private] {
        region.start = shifted_pointer(region.start, offset);
    }
    unsafe {
        let queue_pair = Mlx5QueuePair::attach(&qp, platform).unwrap();
        let completions = Mlx5CompletionQueue::attach(&cq, platform).unwrap();
        Ok((Setup::new(queue_pair, completions, memory, params, role)?, cq.number))
    }
}

/// All but the link that is behind the cache.
struct World {
    board: Board<'static>,
    lines: &'static Lines,
    churn: Option<SmallRng>,
    peer: Link,
    /// The numbers of the link's queue pair and completion queue, and of the peer's queue pair.
    numbers: [u32; 3],
    sent: usize,
}

type AnyLink<P, T> = immring_core::Link<Mlx5QueuePair<P>, Mlx5CompletionQueue<P>, T>;

impl World {
    fn new(omitted: Option<Site>, churn: Option<u64>) -> (Self, Mlx5Link<Cached>) {
        let mut board = board::<2>();
        let (lines, params) = (Lines::new(&board, omitted), params(Notify::Auto));
        let cached = (Cached(lines), lines.offset());
        let (mut setup, cq) = begin(&mut board, cached, &params, Role::Acceptor).unwrap();
        let (mut peer, _) = begin(&mut board, (Software, 0), &params, Role::Connector).unwrap();
        let (qp, peer_qp) = unsafe { (setup.queues().0.id(), peer.queues().0.id()) };
        board.join(qp, peer_qp);
        while !(peer.poll().unwrap() & setup.poll().unwrap()) {
            assert!(board.step(), "the handshake has stalled");
        }
        let (churn, peer) = (churn.map(SmallRng::seed_from_u64), peer.finish());
        (Self { board, lines, churn, peer, numbers: [qp, cq, peer_qp], sent: 0 }, setup.finish())
    }

    fn step(&mut self) {
        for _ in 0..2 {
            self.churn.iter_mut().for_each(|random| self.lines.churn(random));
            self.board.step();
        }
    }

    fn settle(&mut self, link: &AnyLink<impl Platform, impl Bulk>) {
        for _ in 0..3 {
            link.poll().and(self.peer.poll()).unwrap();
            self.step();
        }
    }

    /// Sends a few messages each way, alone or as a batch. They pass the end of every ring.
    fn converse(&mut self, link: &AnyLink<impl Platform, impl Bulk>, rounds: usize) {
        for round in 0..rounds {
            let indices = self.sent..self.sent + 1 + round % 2;
            self.sent = indices.end;
            for message in indices.clone().map(message) {
                if round % 4 == 3 {
                    commit(link, &message);
                    commit(&self.peer, &message);
                } else {
                    link.try_send(&message).and(self.peer.try_send(&message)).unwrap();
                }
            }
            link.try_flush().and(self.peer.try_flush()).unwrap();
            self.step();
            for message in indices.map(message) {
                expect(link, &message);
                expect(&self.peer, &message);
            }
            self.settle(link);
        }
    }

    fn sleep_and_wake(&mut self, link: &AnyLink<impl Platform, impl Bulk>) {
        link.poll().and(link.arm()).unwrap();
        self.peer.try_send(b"wake up").unwrap();
        self.step();
        assert!(self.board.take_event(self.numbers[1]), "no wake-up");
        link.event_received();
        expect(link, b"wake up");
        self.settle(link);
    }

    /// A buffer behind the cache, and as much of the peer's memory.
    fn buffer(&mut self, len: usize) -> (Buffer, Token) {
        let [local, remote] = [(); 2].map(|()| self.board.allocate(len));
        unsafe {
            let local = self.board.register(self.numbers[0], local, Access::LOCAL_WRITE);
            let remote = self.board.register(self.numbers[2], remote, Access::all());
            let start = shifted_pointer(local.start, self.lines.offset()).as_ptr();
            let buffer = Buffer::new(slice::from_raw_parts_mut(start, len), local.addr, local.key);
            let start = Remote { addr: remote.addr, key: remote.key };
            (buffer, Token::new(start, len as u64, Access::all()))
        }
    }
}

fn commit(link: &AnyLink<impl Platform, impl Bulk>, message: &[u8]) {
    let mut slot = link.try_reserve(message.len()).unwrap();
    slot.copy_from_slice(message);
    slot.commit();
}

fn expect(link: &AnyLink<impl Platform, impl Bulk>, expected: &[u8]) {
    let received = link.try_recv().unwrap().unwrap();
    assert!(unsafe { received.as_bytes() } == expected, "the bytes differ");
}

/// A link's whole life. Returns the calls that it has made.
fn live(omitted: Option<Site>, churn: Option<u64>) -> BTreeSet<Site> {
    let (mut world, link) = World::new(omitted, churn);
    let lines = world.lines;
    world.converse(&link, 40);
    // Two blocks and then one, so that some request lies across the end of the send ring.
    for message in [3, 0].repeat(24).into_iter().map(message) {
        link.try_send(&message).unwrap();
        world.settle(&link);
        expect(&world.peer, &message);
    }
    world.sleep_and_wake(&link);

    // A coherent CPU takes over for a while, which leaves every line stale.
    commit(&link, &message(5));
    let there = shifted(hand_over(link), lines.offset().wrapping_neg());
    let link = unsafe { attach(&there, Software) }.unwrap();
    world.settle(&link);
    expect(&world.peer, &message(5));
    world.converse(&link, 9);
    world.sleep_and_wake(&link);
    world.peer.try_send(&message(3)).unwrap();
    world.step();
    link.poll().unwrap();
    commit(&link, &message(6));
    let link = unsafe { attach(&shifted(hand_over(link), lines.offset()), Cached(lines)) }.unwrap();
    expect(&link, &message(3));
    world.settle(&link);
    expect(&world.peer, &message(6));
    world.converse(&link, 40);
    world.sleep_and_wake(&link);

    // Half of a buffer goes to the peer, and comes back in the other half.
    let mut link = BufferedLink::<_, _, 1>::new(link, Transfers::default());
    let (mut buffer, token) = world.buffer(2048);
    buffer[..1024].copy_from_slice(&message(5));
    for (operation, range) in [(Operation::Write, 0..1024), (Operation::Read, 1024..2048)] {
        link.try_start(operation, buffer, range, token, None).unwrap();
        world.step();
        let finished = link.try_finish().unwrap().unwrap();
        assert_eq!(finished.outcome, Ok(()));
        buffer = finished.buffer;
    }
    assert!(buffer[1024..] == message(5), "the bytes differ");

    for _ in 0..3 {
        _ = (link.try_close(), world.peer.try_close());
        world.step();
    }
    assert_eq!((link.try_close(), world.peer.try_close()), (Ok(()), Ok(())));
    lines.reached.take()
}

/// Every call of a hook in the sources below `folder`.
fn calls_in(folder: &str) -> Vec<Site> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..");
    let sites = fs::read_dir(root.join(folder)).unwrap().flat_map(|entry| {
        let path = format!("{folder}/{}", entry.unwrap().file_name().display());
        let Ok(text) = fs::read_to_string(root.join(&path)) else { return calls_in(&path) };
        let is_call =
            |line: &str| ["cache.clean(", "cache.invalidate("].iter().any(|it| line.contains(it));
        (1..)
            .zip(text.lines())
            .filter(|(_, it)| is_call(it))
            .map(|(at, _)| (path.clone(), at))
            .collect()
    });
    sites.collect()
}

#[test]
fn a_link_works_whatever_the_cache_keeps_or_evicts() {
    for churn in [None, Some(1), Some(2), Some(3)] {
        live(None, churn);
    }
}

#[test]
fn it_fails_when_any_one_call_is_taken_out() {
    let sites = live(None, None);
    let in_source = ["core/src", "providers/mlx5/src"].into_iter().flat_map(calls_in);
    assert_eq!(sites, in_source.collect(), "a call was never reached");
    for site in sites {
        let outcome = catch_unwind(AssertUnwindSafe(|| live(Some(site.clone()), None)));
        assert!(outcome.is_err(), "nothing goes wrong without the call at {site:?}");
        println!("fails without {}:{}", site.0, site.1);
    }
}

#[test]
fn what_cannot_work_behind_a_cache_is_refused() {
    for notify in [Notify::Send, Notify::Poll] {
        let mut board = board::<1>();
        let lines = Lines::new(&board, None);
        let setup =
            begin(&mut board, (Cached(lines), lines.offset()), &params(notify), Role::Acceptor);
        assert_eq!(setup.err(), Some(SetupError::Incoherent));
    }
    for (mode, misalignment) in [(MODES[1], 0), (MODES[2], 0), (MODES[3], 0), (MODES[0], 8)] {
        let (board, [link, _]) = connect(mode);
        let lines = Lines::new(&board, None);
        let mut description = shifted(hand_over(link), lines.offset());
        description.link.private.start += misalignment;
        assert_eq!(unsafe { attach(&description, Cached(lines)) }.err(), Some(Invalid::Incoherent));
    }

    let (mut world, link) = World::new(None, None);
    let mut link = BufferedLink::<_, _, 1>::new(link, Transfers::default());
    let (buffer, token) = world.buffer(100);
    let (error, _) = link.try_start(Operation::Read, buffer, 0..64, token, None).unwrap_err();
    assert_eq!(error, Error::Refused(Refusal::Misaligned));

    // Records in a SEND are lawful in this mode, though no link sends them.
    let mut description = hand_over(world.peer);
    (description.link.send_mode, description.link.recv_mode) = (1, 1);
    unsafe { attach(&description, Software) }.unwrap().try_send(b"short").unwrap();
    world.board.step();
    assert_eq!(link.try_recv().err(), Some(Error::Protocol(immring_core::Violation::WrongMode)));
}
