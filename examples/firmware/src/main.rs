//! An echo service on bare-metal RISC-V: no operating system, heap, clock or threads.
//!
//! `echo.rs` is the firmware. A product has a host and a peer elsewhere, and a real NIC; here they
//! take turns with it on the one core, and the NIC is a model. Run it with
//! `cargo xtask cross firmware`.

#![no_std]
#![no_main]

mod echo;
mod peer;

use core::task::Poll;

use defmt::{info, unwrap};
use immring_core::Notify;
use immring_mlx5_board::{Board, Storage, hand_over};

use self::echo::Echo;
use self::peer::Peer;

/// The queues and the channel memory.
static mut STORAGE: Storage = Storage::EMPTY;

/// A bound on the turns, so that a stall ends the run.
const PATIENCE: u32 = 100_000;

immring_virt::entry!(main);

fn main() {
    let storage = &raw mut STORAGE;
    // SAFETY: this runs once, and nothing else names the storage.
    let (mut board, [link, peer]) = unsafe { Board::connect(&mut *storage, Notify::Imm, false) };
    let mut peer = Peer::new(peer);

    // The hand-over comes in mid-stream, with requests waiting in the ring.
    unwrap!(peer.turn().map(drop));
    board.step();
    let mut description = hand_over(link);
    unwrap!(description.translate(|_, address, _| Some(address + echo::HOST_WINDOW)));
    info!("host: handed over {} bytes, version {}", description.size, description.version);

    let mut from_the_future = description;
    from_the_future.version += 1;
    // SAFETY: the host has given the link up, and keeps its memory. Only one attempt can succeed.
    let echo = unsafe {
        defmt::assert!(Echo::attach(from_the_future.as_bytes()).is_err());
        unwrap!(Echo::attach(description.as_bytes()))
    };

    let (mut echo_closed, mut peer_closed) = (Poll::Pending, Poll::Pending);
    for _ in 0..PATIENCE {
        if echo_closed.is_pending() {
            echo_closed = unwrap!(echo.turn());
        }
        board.step();
        if peer_closed.is_pending() {
            peer_closed = unwrap!(peer.turn());
        }
        board.step();
        if echo_closed.is_ready() && peer_closed.is_ready() {
            return info!("nic: no rule was broken in {} requests", board.counters().requests);
        }
    }
    defmt::panic!("the exchange has stalled");
}
