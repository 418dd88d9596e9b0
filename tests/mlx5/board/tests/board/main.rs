//! Channels over the mlx5 provider and the NIC model. These tests need nothing but std, so they
//! also run on other CPUs under `cargo xtask cross`.

#![allow(clippy::undocumented_unsafe_blocks)]

mod buffers;
mod cache;
mod forged;
mod inboxes;
mod index_doorbell;
mod midstream;
mod refusals;
mod shared;
mod sleeping;
mod wire;

use std::sync::Mutex;

use immring_core::Notify;
use immring_mlx5::Mlx5Link;
use immring_mlx5_board::{Board, Software, Storage};

type Link = Mlx5Link<Software>;

/// Immediates, SENDs, markers and trailers.
const MODES: [(Notify, bool); 4] =
    [(Notify::Imm, false), (Notify::Send, false), (Notify::Poll, false), (Notify::Poll, true)];

/// Memory that stands in for a static, so LeakSanitizer must be able to reach it.
fn keep<T>(value: T) -> &'static mut T {
    static KEPT: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    let kept = Box::leak(Box::new(value));
    KEPT.lock().unwrap().push((&raw const *kept).addr());
    kept
}

fn board<const ENDS: usize>() -> Board<'static> {
    Board::new(keep(Storage::<ENDS>::EMPTY), false)
}

fn connect((notify, in_order): (Notify, bool)) -> (Board<'static>, [Link; 2]) {
    unsafe { Board::connect(keep(Storage::EMPTY), notify, in_order) }
}

/// Empty, inline in one block and in two, and registered up to the longest.
fn message(index: usize) -> Vec<u8> {
    let len = [0, 7, 16, 80, 200, 1024, 333][index % 7];
    (0..len).map(|at| (at * 7 + index) as u8).collect()
}
