//! One wake-up for each arming.

use std::time::Duration;

use immring_core::provider::Event;

use super::{QUIET, SIGNALLED};
use crate::pair::Pair;
use crate::peer::Peer;

const GLANCE: Duration = Duration::from_millis(1);

fn arm(peer: &mut Peer<'_>) {
    peer.end.completions().arm().expect("arming");
}

/// Puts one completion in `b`'s queue, without polling it.
fn deliver(pair: &mut Pair<'_>) {
    pair.b.post_recv(0, 8);
    pair.a.send(pair.a.source(0, 8), QUIET);
    pair.barrier();
}

#[track_caller]
fn assert_woken(pair: &mut Pair<'_>) {
    pair.watch("a wake-up", |pair| pair.b.end.wait(GLANCE));
}

#[track_caller]
fn assert_not_woken(pair: &mut Pair<'_>, by: &str) {
    pair.linger();
    assert!(!pair.b.end.wait(Duration::ZERO), "woken by {by}");
}

/// Starts with all of `b`'s completions polled, and leaves one that is not.
pub(super) fn an_arming_waits_for_news(pair: &mut Pair<'_>) {
    arm(&mut pair.b);
    assert_not_woken(pair, "a completion that had been polled");
    deliver(pair);
    assert_woken(pair);
}

pub(crate) fn arming_wakes_once(pair: &mut Pair<'_>) {
    deliver(pair);
    pair.arrival();
    assert_not_woken(pair, "a queue that was not armed");
    an_arming_waits_for_news(pair);
    deliver(pair);
    assert_not_woken(pair, "a second completion");
    pair.arrival();
    pair.arrival();
}

pub(crate) fn arming_hides_no_completion(pair: &mut Pair<'_>) {
    deliver(pair);
    arm(&mut pair.b);
    assert_eq!(pair.arrival(), Event::Received(8));
    // mlx5 fires for the completion that was waiting, and the others for this one.
    deliver(pair);
    assert_woken(pair);
    assert_not_woken(pair, "one arming, twice");
    pair.arrival();
}

pub(crate) fn arming_twice_is_harmless(pair: &mut Pair<'_>) {
    for _ in 0..3 {
        arm(&mut pair.b);
        arm(&mut pair.b);
        deliver(pair);
        assert_woken(pair);
        pair.arrival();
    }
    assert_not_woken(pair, "a repeated arming");
}

/// Receives and requests take turns at waking `b`.
pub(crate) fn every_arming_wakes_past_a_wrap(pair: &mut Pair<'_>) {
    let entries = pair.b.limits.send_depth + pair.b.limits.recv_depth;
    // Devices add a spare entry, and round up.
    for round in 0..(entries + 1).next_power_of_two() + 8 {
        arm(&mut pair.b);
        if round % 2 == 0 {
            pair.b.post_recv(0, 8);
            pair.a.send(pair.a.source(0, 8), SIGNALLED);
            pair.a.ring();
        } else {
            pair.b.write(pair.b.source(8, 8), pair.a.remote(8), None, SIGNALLED);
            pair.b.ring();
        }
        assert_woken(pair);
        pair.b.poll();
        let found =
            if round % 2 == 0 { pair.b.arrivals.pop_front().is_some() } else { pair.b.is_idle() };
        assert!(found, "woken with nothing to poll");
        pair.finish();
    }
    // Leave none of `b`'s WRITEs on their way.
    pair.swap();
    pair.barrier();
    pair.swap();
}
