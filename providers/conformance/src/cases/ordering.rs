//! What one request may assume about those before it.

use immring_core::provider::{Capabilities, Event, Flags, Imm, Source};

use super::{QUIET, SIGNALLED};
use crate::pages::pattern;
use crate::pair::Pair;
use crate::peer::LARGE;

/// Long enough for a later request to overtake it.
pub(super) const LONG: usize = 40_000;
/// A race is run this many times.
pub(super) const ROUNDS: usize = 6;

pub(crate) fn a_message_follows_earlier_writes(pair: &mut Pair<'_>) {
    for round in 0..ROUNDS {
        let bytes = pattern(round, LONG);
        pair.a.memory.put(0, &bytes);
        pair.b.post_recv(LARGE, 8);
        for at in (0..LONG).step_by(LONG / 4) {
            pair.a.write(pair.a.source(at, LONG / 4), pair.b.remote(at), None, QUIET);
        }
        if round % 2 == 1 && pair.a.can(Capabilities::IMMEDIATE) {
            pair.a.write(Source::Inline(&[]), pair.b.remote(0), Some(Imm::new(1)), SIGNALLED);
        } else {
            pair.a.send(Source::Inline(&[]), SIGNALLED);
        }
        pair.a.ring();
        pair.arrival();
        pair.b.memory.assert_holds(0, &bytes, "WRITEs ahead of a message");
        pair.finish();
    }
}

pub(crate) fn a_read_sees_the_last_write(pair: &mut Pair<'_>) {
    for round in 0..ROUNDS {
        let bytes = pattern(round, 3000);
        pair.a.memory.put(0, &bytes);
        for at in [0, 1000, 2000] {
            pair.a.write(pair.a.source(at, 1000), pair.b.remote(0), None, QUIET);
        }
        pair.a.read(pair.b.remote(0), pair.a.local(3000, 1000), SIGNALLED);
        pair.finish();
        pair.a.memory.assert_holds(3000, &bytes[2000..], "a READ behind three WRITEs");
    }
}

pub(crate) fn an_overtaken_read_is_not_retired(pair: &mut Pair<'_>) {
    for round in 0..ROUNDS {
        let bytes = pattern(round, LONG);
        pair.b.memory.put(0, &bytes);
        let before = pair.a.posted;
        let flags = if round % 2 == 0 { QUIET } else { SIGNALLED };
        pair.a.read(pair.b.remote(0), pair.a.local(0, LONG), flags);
        pair.a.write(pair.a.source(LARGE, 1), pair.b.remote(LARGE), None, SIGNALLED);
        pair.a.write(pair.a.source(LARGE, 1), pair.b.remote(LARGE), None, SIGNALLED);
        pair.a.ring();
        pair.until("the READ to finish", |pair| pair.a.finished > before);
        pair.a.memory.assert_holds(0, &bytes, "a READ that counts as finished");
        pair.finish();
    }
}

pub(crate) fn a_fence_waits_for_reads(pair: &mut Pair<'_>) {
    const TAIL: usize = LONG - 8;
    for round in 0..ROUNDS {
        let bytes = pattern(round, LONG);
        pair.b.memory.put(0, &bytes);
        pair.a.read(pair.b.remote(0), pair.a.local(0, LONG), QUIET);
        if round % 2 == 0 {
            // Spoils what the READ has yet to fetch.
            let zeros = pair.a.source(LARGE, 8);
            pair.a.write(zeros, pair.b.remote(TAIL), None, Flags::FENCE | SIGNALLED);
        } else {
            // Sends what the READ has yet to fetch.
            pair.b.post_recv(LARGE, 8);
            pair.a.send(pair.a.source(TAIL, 8), Flags::FENCE | SIGNALLED);
            pair.a.ring();
            assert_eq!(pair.arrival(), Event::Received(8));
            pair.b.memory.assert_holds(LARGE, &bytes[TAIL..], "a fenced SEND");
        }
        pair.barrier();
        pair.a.memory.assert_holds(0, &bytes, "a READ ahead of a fence");
    }
}

pub(crate) fn the_last_byte_lands_last(pair: &mut Pair<'_>) {
    for round in 0..4 * ROUNDS {
        let len = [200, LONG][round % 2];
        let bytes = pattern(round, len);
        pair.a.memory.put(0, &bytes);
        pair.b.memory.clear(0, len);
        pair.a.write(pair.a.source(0, len), pair.b.remote(0), None, SIGNALLED);
        pair.a.ring();
        pair.watch("the last byte", |pair| pair.b.memory.peek(len - 1) != 0);
        pair.b.end.queue().acquire_barrier();
        pair.b.memory.assert_holds(0, &bytes, "a WRITE whose last byte has landed");
        pair.b.memory.clear(0, len);
        pair.b.end.queue().release_barrier();
        pair.barrier();
        pair.b.memory.assert_clear(0, len, "a WRITE that was cleared once it had landed");
    }
}
