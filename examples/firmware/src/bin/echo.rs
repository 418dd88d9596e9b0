//! An echo service on one link, which it takes over in mid-stream.

#![no_std]
#![no_main]

use defmt::{info, unwrap};
use immring_core::Notify;
use immring_firmware::peer::{LONGEST, Peer};
use immring_firmware::{echo, platform};
use immring_mlx5_board::{Board, Storage, hand_over};

/// The queues and the channel memory.
static mut STORAGE: Storage = Storage::EMPTY;

/// A bound on the turns, so that a stall ends the run.
const PATIENCE: u32 = 100_000;

immring_virt::entry!(main);

fn main() {
    let storage = &raw mut STORAGE;
    // SAFETY: this runs once, and nothing else names the storage.
    let (mut board, [link, peer]) = unsafe { Board::connect(&mut *storage, Notify::Imm, false) };
    let mut peer = Peer::new(peer, 0);
    // Each length from zero to the longest, twice.
    (peer.quota, peer.closes) = (2 * (LONGEST + 1), true);

    // The hand-over comes with requests waiting in the ring.
    unwrap!(peer.turn().map(drop));
    board.step();
    let description = platform::from_the_host(hand_over(link));
    info!("host: handed over {} bytes, version {}", description.size, description.version);

    let mut from_the_future = description;
    from_the_future.version += 1;
    // SAFETY: the host has given the link up, and keeps its memory. Only one attempt can succeed.
    let link = unsafe {
        defmt::assert!(platform::attach(from_the_future.as_bytes()).is_err());
        unwrap!(platform::attach(description.as_bytes()))
    };
    info!("firmware: attached on {} bits, mode {}", usize::BITS, link.send_mode());

    for _ in 0..PATIENCE {
        let echo_closed = unwrap!(echo::turn(&link));
        board.step();
        let peer_closed = unwrap!(peer.turn());
        board.step();
        if echo_closed.is_ready() && peer_closed.is_ready() {
            let stats = link.stats();
            info!(
                "firmware: closed after {} messages, {} bytes",
                stats.messages_sent, stats.bytes_sent
            );
            info!("peer: closed after checking {} of {} echoes", peer.checked, peer.quota);
            return info!("nic: no rule was broken in {} requests", board.counters().requests);
        }
    }
    defmt::panic!("the exchange has stalled");
}
