//! Runs `service.c`: sleeping, shared queues, transfers and the platform's later members.

use std::ffi::c_int;
use std::ptr::NonNull;

use immring_core::provider::Access;
use immring_core::{Notify, Region};
use immring_mlx5_board::{Board, Storage, hand_over, params};

use crate::interface::TESTS;

/// `struct rig` in `service.c`.
#[repr(C)]
struct Rig<'a> {
    board: &'a mut Board<'static>,
    step: extern "C" fn(&mut Board<'_>),
    take_event: extern "C" fn(&mut Board<'_>, u32) -> bool,
    ring: extern "C" fn(&mut Board<'_>, u32, u16),
    arm: extern "C" fn(&mut Board<'_>, u32, u32, u8),
    stop: extern "C" fn(&mut Board<'_>, u32),
    size: usize,
    /// Three links on one completion queue, then their peers, then a link in the SEND mode.
    descriptions: [*const u8; 7],
    queue: u32,
    /// Of the first link, and of its peer.
    memory: [Memory; 2],
}

#[repr(C)]
struct Memory {
    start: NonNull<u8>,
    address: u64,
    key: u32,
}

extern "C" fn step(board: &mut Board<'_>) {
    board.step();
}

extern "C" fn take_event(board: &mut Board<'_>, queue: u32) -> bool {
    board.take_event(queue)
}

extern "C" fn ring(board: &mut Board<'_>, queue_pair: u32, producer: u16) {
    board.ring(queue_pair, producer);
}

extern "C" fn arm(board: &mut Board<'_>, queue: u32, consumer: u32, sequence: u8) {
    board.arm(queue, consumer, sequence);
}

extern "C" fn stop(board: &mut Board<'_>, queue_pair: u32) {
    board.stop(queue_pair);
}

fn run(name: &str) {
    let board = &mut Board::new(Box::leak(Box::new(Storage::<8>::EMPTY)), false);
    let (links, peers) = unsafe { board.connect_many::<3>() };
    let [by_send, _] = unsafe { board.connect_pair(&params(Notify::Send)) };
    let all = [&links[..], &peers.map(hand_over), &[hand_over(by_send)]].concat();
    board.skip_to(links[0].queues.qp.number, links[0].queues.qp.send_posted as u16);
    let memory = [0, 3].map(|end| {
        let bytes = board.allocate(256);
        let Region { start, addr, key, .. } =
            unsafe { board.register(all[end].link.queue, bytes, Access::all()) };
        Memory { start, address: addr, key }
    });
    let descriptions = std::array::from_fn(|at| all[at].as_bytes().as_ptr());
    let (size, queue) = (all[0].as_bytes().len(), all[0].queues.cq.number);
    let mut rig =
        Rig { board, step, take_event, ring, arm, stop, size, descriptions, queue, memory };
    let line = unsafe {
        TESTS.get::<unsafe extern "C" fn(&mut Rig<'_>) -> c_int>(name.as_bytes()).unwrap()(&mut rig)
    };
    assert_eq!(line, 0, "the check on this line of service.c failed");
}

macro_rules! tests {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            run(stringify!($name));
        }
    )*};
}

tests!(
    a_channel_on_the_nic_sleeps_and_wakes,
    channels_share_a_queue,
    a_queue_refuses_misuse,
    transfers_move_memory_and_give_it_back,
    transfers_refuse_misuse,
    a_platform_may_be_older_or_newer
);
