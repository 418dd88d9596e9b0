//! Two seeded applications that use a link in every legal way, at a seeded pace.
//!
//! Unless its data is polled, an application that is blocked sleeps until its completion queue
//! fires. A lost wake-up or a missing return therefore shows as a stall.

use std::sync::LazyLock;

use immring_core::{Error, Message};
use immring_sim::Side;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::rig::{Net, Rig, SimLink, commit, ready};

const MAX_HELD: usize = 6;
const POOL_BYTES: usize = 1 << 16;

/// Payloads are cut from this. Much of it looks like markers, trailers, headers or cleared memory.
static POOL: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut rng = SmallRng::seed_from_u64(0);
    let word = |_| match rng.random_range(0..8) {
        byte @ 0..=2 => [byte; 8],
        3 | 4 => [0, 0, 0, rng.random_range(0..40), 0, 0, 0, 1],
        _ => rng.random(),
    };
    (0..2 * POOL_BYTES / 8).flat_map(word).collect()
});

/// What to send.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Load {
    /// How many messages each side sends.
    pub(crate) messages: [u32; 2],
    /// The longest of them, unless the link's limit is lower.
    pub(crate) longest: usize,
}

impl Load {
    pub(crate) fn both_ways(messages: u32) -> Self {
        Self { messages: [messages; 2], longest: usize::MAX }
    }
}

/// One direction's messages, which each end generates for itself.
struct Stream {
    rng: SmallRng,
    longest: usize,
    left: u32,
    next: Option<&'static [u8]>,
}

impl Stream {
    fn new(seed: u64, side: Side, load: Load, link: &SimLink) -> Self {
        let rng = SmallRng::seed_from_u64(4 * seed + side as u64);
        let longest = load.longest.min(link.max_message());
        let mut stream = Self { rng, longest, left: load.messages[side as usize], next: None };
        stream.advance();
        stream
    }

    fn advance(&mut self) {
        let len = match self.rng.random_range(0..8) {
            0 => 0,
            1 => self.longest,
            2..=4 => self.rng.random_range(0..=self.longest.min(24)),
            _ => self.rng.random_range(0..=self.longest),
        };
        let start = self.rng.random_range(0..POOL_BYTES) & !7;
        self.next = (self.left > 0).then(|| &POOL[start..][..len]);
        self.left = self.left.saturating_sub(1);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Awake,
    /// Nothing that it wants to do can be done.
    Blocked,
    Closed,
}

struct App<'r> {
    side: Side,
    link: &'r SimLink,
    net: &'r Net,
    rng: SmallRng,
    outgoing: Stream,
    incoming: Stream,
    held: Vec<(Message<'r>, &'static [u8])>,
    saw_end: bool,
    saw_disconnection: bool,
    state: State,
}

#[track_caller]
fn assert_intact(message: &Message<'_>, expected: &[u8]) {
    // SAFETY: the device does not run while the slice is in use.
    assert_eq!(unsafe { message.as_bytes() }, expected, "a message is torn, early or stale");
}

impl<'r> App<'r> {
    fn new(rig: &'r Rig, side: Side, seed: u64, load: Load) -> Self {
        let link = rig.link(side);
        Self {
            side,
            link,
            net: &rig.net,
            rng: SmallRng::seed_from_u64(4 * seed + 2 + side as u64),
            outgoing: Stream::new(seed, side, load, link),
            incoming: Stream::new(seed, side.peer(), load, link),
            held: Vec::with_capacity(MAX_HELD),
            saw_end: false,
            saw_disconnection: false,
            state: State::Awake,
        }
    }

    // Each action returns whether it got anywhere.

    fn send(&mut self, at_once: bool) -> bool {
        let Some(message) = self.outgoing.next else { return self.close() };
        let sent = if at_once { self.link.try_send(message) } else { commit(self.link, message) };
        ready(sent).map(|()| self.outgoing.advance()).is_some()
    }

    /// Scribbles over a larger slot, then sends less or nothing.
    fn send_in_a_larger_slot(&mut self) -> bool {
        let Some(message) = self.outgoing.next else { return self.close() };
        let len = self.rng.random_range(message.len()..=self.outgoing.longest);
        let Some(mut slot) = ready(self.link.try_reserve(len)) else { return false };
        slot.fill(1);
        // The link goes on working around an open slot.
        self.link.poll().unwrap();
        if self.rng.random() {
            slot.truncate(message.len());
            slot.copy_from_slice(message);
            slot.commit();
            self.outgoing.advance();
        }
        true
    }

    fn receive(&mut self) -> bool {
        if self.saw_end {
            return false;
        }
        let Some(received) = ready(self.link.try_recv()) else { return false };
        match (received, self.incoming.next) {
            (Some(message), Some(expected)) => {
                assert_intact(&message, expected);
                self.incoming.advance();
                if self.held.len() < MAX_HELD && self.rng.random_ratio(1, 3) {
                    self.held.push((message, expected));
                }
            }
            (None, None) => self.saw_end = true,
            (None, Some(_)) => panic!("the stream ended early"),
            (Some(_), None) => panic!("a message came from nowhere"),
        }
        true
    }

    fn release(&mut self) -> bool {
        if !self.held.is_empty() {
            let nth = self.rng.random_range(0..self.held.len());
            let (message, expected) = self.held.swap_remove(nth);
            assert_intact(&message, expected);
        }
        true
    }

    /// Like a real program, it destroys the queue pair the moment that closing allows.
    fn close(&mut self) -> bool {
        match self.link.try_close() {
            Err(Error::Unread) => {}
            result if ready(result).is_some() => {
                assert!(self.incoming.next.is_none() && self.held.is_empty(), "closed too soon");
                self.link.stop().unwrap();
                self.state = State::Closed;
            }
            _ => return false,
        }
        true
    }

    /// Arms, tries everything once more, and gives up if nothing moves.
    fn block(&mut self) {
        while !self.held.is_empty() {
            self.release();
        }
        self.link.arm().unwrap();
        let at_once = self.rng.random();
        let first: bool = self.rng.random();
        let mut attempt = |sending| if sending { self.send(at_once) } else { self.receive() };
        if !attempt(first) && !attempt(!first) {
            self.state = State::Blocked;
        }
    }

    /// Returns whether it was awake, or found a reason to be.
    fn turn(&mut self) -> bool {
        if self.state == State::Closed {
            return false;
        }
        if !self.saw_disconnection && self.net.fabric().is_stopped(self.side.peer()) {
            self.link.fail(Error::Disconnected);
            (self.saw_disconnection, self.state) = (true, State::Awake);
        }
        if self.state == State::Blocked {
            let spotted = self.link.recv_mode().is_polled() && self.receive();
            if !spotted && !self.net.fabric().take_wakeup(self.side) {
                return false;
            }
            self.state = State::Awake;
        }
        let moved = match self.rng.random_range(0..64) {
            0..12 => self.send(true),
            12..22 => self.send(false),
            22..24 => self.send_in_a_larger_slot(),
            24..48 => self.receive(),
            48..56 => self.release(),
            56..62 => ready(self.link.try_flush()).is_some(),
            62 => ready(self.link.poll()).is_some(),
            _ => {
                self.link.probe();
                true
            }
        };
        if !moved && self.rng.random_ratio(1, 4) {
            self.block();
        }
        true
    }
}

/// Both applications, and the scheduler that interleaves them with the device.
pub(crate) struct Run<'r> {
    apps: [App<'r>; 2],
    net: &'r Net,
    rng: SmallRng,
    turns_left: u64,
}

impl<'r> Run<'r> {
    pub(crate) fn new(rig: &'r Rig, load: Load) -> Self {
        let seed = rig.net.config().device.seed;
        let apps = Side::BOTH.map(|side| App::new(rig, side, seed, load));
        let turns_left = 10_000 * (u64::from(load.messages[0] + load.messages[1]) + 100);
        Self { apps, net: &rig.net, rng: SmallRng::seed_from_u64(!seed), turns_left }
    }

    /// Runs until both have sent, checked and closed everything.
    pub(crate) fn finish(&mut self) {
        while self.apps.iter().any(|app| app.state != State::Closed) {
            // For a spell, any of the three may be fast, slow or stopped.
            let [a, b, device] = [(); 3].map(|()| [0, 1, 4, 16][self.rng.random_range(0..4)]);
            for _ in 0..self.rng.random_range(1..100) {
                let moved = match self.rng.random_range(0..=a + b + 2 * device) {
                    pick if pick < a => self.apps[0].turn(),
                    pick if pick < a + b => self.apps[1].turn(),
                    _ => self.net.fabric().step(),
                };
                self.turns_left = self.turns_left.checked_sub(1).expect("livelock");
                if !moved && self.rng.random_ratio(1, 4) {
                    break;
                }
            }
            let moved = self.net.fabric().step() || self.apps.iter_mut().any(App::turn);
            self.net.assert_lawful();
            // A look at polled memory may have posted returns.
            let stalled =
                !moved && !self.net.fabric().step() && !self.apps.iter_mut().any(App::turn);
            let states = self.apps.each_ref().map(|app| app.state);
            assert!(
                !stalled || states == [State::Closed; 2],
                "stalled: {:#?}",
                self.apps.each_ref().map(|app| app.link.stats())
            );
        }
    }
}

pub(crate) fn run(rig: &Rig, load: Load) {
    Run::new(rig, load).finish();
}
