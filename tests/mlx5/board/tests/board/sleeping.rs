//! A handed-over link wakes for as long as it counts its wake-ups.

use immring_core::Error;
use immring_mlx5::attach;
use immring_mlx5_board::{Software, hand_over};

use crate::{MODES, connect};

/// Sleeps before each of `messages`, and returns how many of them woke it.
fn wake_ups(mode: usize, messages: usize, counts: bool) -> usize {
    let (mut board, [link, peer]) = connect(MODES[mode]);
    let mut description = hand_over(link);
    let woken = (0..messages).filter(|_| {
        // The count goes along with each hand-over.
        let link = unsafe { attach(&description, Software) }.unwrap();
        link.poll().and(link.arm()).unwrap();
        assert_eq!(link.try_recv().err(), Some(Error::WouldBlock));
        peer.poll().and(peer.try_send(b"wake up")).unwrap();
        board.step();
        let woken = board.take_event(description.queues.cq.number);
        if woken && counts {
            link.event_received();
        }
        assert_eq!(link.try_recv().unwrap().unwrap().len(), 7);
        link.poll().unwrap();
        board.step();
        description = hand_over(link);
        woken
    });
    woken.count()
}

#[test]
fn every_message_wakes_a_link_that_counts() {
    assert_eq!([0, 1].map(|mode| wake_ups(mode, 100, true)), [100; 2]);
}

#[test]
fn one_that_does_not_count_wakes_once() {
    assert_eq!(wake_ups(0, 100, false), 1);
}
