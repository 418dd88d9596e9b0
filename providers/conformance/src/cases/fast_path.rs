//! `write_and_ring` and `poll_immediate` do just what the calls that they stand for would.

use immring_core::provider::{Event, Flags, Imm, Source};

use super::operations::{TO, each_payload};
use super::ordering::{LONG, ROUNDS};
use super::{QUIET, SIGNALLED, arming, errors, queues};
use crate::pages::pattern;
use crate::pair::Pair;
use crate::peer::LARGE;

pub(crate) fn write_and_ring_needs_no_doorbell(pair: &mut Pair<'_>) {
    each_payload(pair, |pair, source, len| {
        let imm = Imm::new(0x89ab_cdef ^ len as u32);
        pair.b.post_recv(0, 1);
        pair.a.write_and_ring(source, pair.b.remote(TO), imm, SIGNALLED);
        assert_eq!(pair.arrival(), Event::Immediate(imm));
    });
}

/// Each short length is sent alone and behind requests that await a doorbell, around the ring.
pub(crate) fn write_and_ring_follows_earlier_requests(pair: &mut Pair<'_>) {
    const EARLIER: usize = 1024;
    let lengths = pair.a.limits.max_inline.min(64) as usize + 1;
    for round in 0..(3 * lengths).max(pair.a.limits.send_depth as usize) {
        let (len, earlier) = (round / 3 % lengths, round % 3);
        let (bytes, imm) = (pattern(round, 64), Imm::new(round as u32));
        pair.a.memory.put(0, &bytes);
        pair.b.memory.clear(0, EARLIER + 16);
        pair.b.post_recv(LARGE, 1);
        for at in (0..earlier).map(|nth| 8 * nth) {
            pair.a.write(pair.a.source(at, 8), pair.b.remote(EARLIER + at), None, QUIET);
        }
        let flags = if round % 2 == 0 { QUIET } else { SIGNALLED };
        pair.a.write_and_ring(Source::Inline(&bytes[..len]), pair.b.remote(0), imm, flags);
        assert_eq!(pair.arrival(), Event::Immediate(imm));
        pair.b.memory.assert_holds(0, &bytes[..len], "inline bytes");
        pair.b.memory.assert_clear(len, 8, "after inline bytes");
        pair.b.memory.assert_holds(EARLIER, &bytes[..8 * earlier], "WRITEs ahead of the doorbell");
        if flags == SIGNALLED {
            pair.until("a signal to be reported", |pair| pair.a.is_idle());
        }
    }
    pair.barrier();
}

pub(crate) fn write_and_ring_keeps_its_fence(pair: &mut Pair<'_>) {
    for round in 0..4 * ROUNDS {
        let bytes = pattern(round, LONG);
        pair.b.memory.put(0, &bytes);
        pair.b.post_recv(LARGE, 1);
        pair.a.read(pair.b.remote(0), pair.a.local(0, LONG), QUIET);
        if round % 4 < 2 {
            pair.a.ring();
        }
        // Spoils what the READ has yet to fetch.
        let inline = round % 2 == 0 && pair.a.limits.max_inline >= 8;
        let zeros = if inline { Source::Inline(&[0; 8]) } else { pair.a.source(LARGE, 8) };
        pair.a.write_and_ring(zeros, pair.b.remote(LONG - 8), Imm::new(1), Flags::FENCE);
        pair.arrival();
        pair.barrier();
        pair.a.memory.assert_holds(0, &bytes, "a READ ahead of a fence");
    }
}

/// Runs `case` with `is_empty` and `poll_immediate` ahead of every `poll`. A provider may decline.
fn with_poll_immediate(pair: &mut Pair<'_>, case: fn(&mut Pair<'_>)) {
    (pair.a.tries_poll_immediate, pair.b.tries_poll_immediate) = (true, true);
    case(pair);
    (pair.a.tries_poll_immediate, pair.b.tries_poll_immediate) = (false, false);
}

/// Immediates and SENDs wait in the queue together, and it wraps.
pub(crate) fn poll_immediate_keeps_the_order(pair: &mut Pair<'_>) {
    with_poll_immediate(pair, queues::the_receive_queue_fills_and_wraps);
}

pub(crate) fn poll_immediate_leaves_other_queue_pairs(pair: &mut Pair<'_>) {
    let imm = Imm::new(7);
    pair.b.post_recv(0, 1);
    pair.a.write(Source::Inline(&[]), pair.b.remote(0), Some(imm), QUIET);
    pair.barrier();
    pair.linger();
    for bit in 0..24 {
        let taken = pair.b.end.completions().poll_immediate(pair.b.id ^ 1 << bit);
        assert_eq!(taken, None, "an immediate was given to another queue pair");
    }
    assert_eq!(pair.arrival(), Event::Immediate(imm));
}

/// What it has taken counts as polled, so the next arming waits for a new completion.
pub(crate) fn poll_immediate_keeps_arming_exact(pair: &mut Pair<'_>) {
    with_poll_immediate(pair, |pair| {
        pair.b.post_recv(0, 1);
        pair.a.write(Source::Inline(&[]), pair.b.remote(0), Some(Imm::new(1)), SIGNALLED);
        pair.finish();
        pair.arrival();
        arming::an_arming_waits_for_news(pair);
        pair.arrival();
    });
}

pub(crate) fn poll_immediate_leaves_failures(pair: &mut Pair<'_>) {
    with_poll_immediate(pair, errors::send_beyond_its_receive);
}
