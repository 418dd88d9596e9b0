//! Channels over the mlx5 provider and the NIC model. These tests need nothing but std, so they
//! also run on other CPUs under `cargo xtask cross`.

#![allow(clippy::undocumented_unsafe_blocks)]

mod forged;
mod midstream;
mod refusals;
mod wire;

use std::sync::Mutex;

use immring_core::Notify;
use immring_mlx5::Mlx5Link;
use immring_mlx5_board::{Board, Software, Storage};

type Link = Mlx5Link<Software>;

/// Immediates, SENDs, markers and trailers.
const MODES: [(Notify, bool); 4] =
    [(Notify::Imm, false), (Notify::Send, false), (Notify::Poll, false), (Notify::Poll, true)];

fn connect((notify, in_order): (Notify, bool)) -> (Board<'static>, [Link; 2]) {
    // The memory stands in for a static, so LeakSanitizer must be able to reach it.
    static KEPT: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    let storage = Box::leak(Box::new(Storage::EMPTY));
    KEPT.lock().unwrap().push((&raw const *storage).addr());
    unsafe { Board::connect(storage, notify, in_order) }
}
