//! An echo service on eight links and one completion queue, which sleeps between bursts.
//!
//! `service.rs` is the firmware. The NIC and the peers get the core at a timer's ticks while that
//! sleeps, and the NIC's event is the board's software interrupt.

#![no_std]
#![no_main]

mod service;

use defmt::{info, unwrap};
use immring_firmware::peer::Peer;
use immring_firmware::platform;
use immring_mlx5_board::{Board, Storage};

use self::service::LINKS;

static mut STORAGE: Storage<{ 2 * LINKS }> = Storage::EMPTY;

const BURSTS: usize = 1000;
const TICK_MICROSECONDS: u64 = 20;

/// All that is not the firmware.
struct World {
    board: Board<'static>,
    /// The number of the firmware's completion queue.
    queue: u32,
    peers: [Peer; LINKS],
    bursts: usize,
}

impl World {
    fn wait_for_interrupt(&mut self) {
        loop {
            immring_virt::sleep_until(immring_virt::micros() + TICK_MICROSECONDS);
            if immring_virt::take_interrupt() {
                return;
            }
            self.tick();
        }
    }

    fn tick(&mut self) {
        let was_busy = self.run();
        if self.board.take_event(self.queue) {
            immring_virt::raise_interrupt();
        } else if !was_busy {
            self.begin_burst();
        }
    }

    /// Returns whether the NIC had anything to do.
    fn run(&mut self) -> bool {
        let was_busy = self.board.step();
        self.peers.iter_mut().for_each(|peer| _ = unwrap!(peer.turn()));
        self.board.step() | was_busy
    }

    /// Everything is quiet, and the firmware asleep. Up to three peers send up to twelve messages.
    fn begin_burst(&mut self) {
        let is_served = |peer: &Peer| peer.checked == peer.quota && !peer.closes;
        defmt::assert!(self.peers.iter().all(is_served), "burst {} woke nobody", self.bursts);
        if self.bursts == BURSTS {
            return self.peers.iter_mut().for_each(|peer| peer.closes = true);
        }
        for nth in 0..=self.bursts % 3 {
            self.peers[(self.bursts + 3 * nth) % LINKS].quota += [1, 2, 1, 12, 3][self.bursts % 5];
        }
        self.bursts += 1;
    }
}

immring_virt::entry!(main);

fn main() {
    let storage = &raw mut STORAGE;
    // SAFETY: this runs once, and nothing else names the storage.
    let mut board = Board::new(unsafe { &mut *storage }, false);
    // SAFETY: the storage is static.
    let (descriptions, peers) = unsafe { board.connect_many::<LINKS>() };
    let (queue, mut seeds) = (descriptions[0].queues.cq.number, 0..);
    let peers = peers.map(|link| Peer::new(link, seeds.next().unwrap_or_default()));
    let mut world = World { board, queue, peers, bursts: 0 };

    let descriptions = descriptions.map(platform::from_the_host);
    // SAFETY: the host has given the links up, and keeps their memory.
    unsafe {
        service::run(descriptions.each_ref().map(|it| it.as_bytes()), || {
            world.wait_for_interrupt()
        });
    }

    while world.run() {}
    defmt::assert!(world.peers.iter_mut().all(|peer| unwrap!(peer.turn()).is_ready()));
    let sum = |count: fn(&Peer) -> usize| world.peers.iter().map(count).sum::<usize>();
    let (checked, sent) = (sum(|peer| peer.checked), sum(|peer| peer.quota));
    info!(
        "peers: checked {} of {} echoes, in {} bursts that each ended a sleep",
        checked, sent, world.bursts
    );
    info!("nic: no rule was broken in {} events", world.board.counters().events);
}
