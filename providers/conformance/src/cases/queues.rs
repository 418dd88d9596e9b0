//! Signalling, retirement, and queues that fill and wrap.

use immring_core::provider::{Capabilities, Event, Imm, Source};

use super::{QUIET, SIGNALLED};
use crate::pages::pattern;
use crate::pair::Pair;

/// Requests that a wrapping case posts, unless the queue is so deep that it needs more.
const TRAFFIC: usize = 400;

fn rounds(depth: usize) -> usize {
    (TRAFFIC / depth).max(5)
}

pub(crate) fn a_signal_finishes_all_before_it(pair: &mut Pair<'_>) {
    for unsignalled in [0, 1, 2, 7] {
        // Alone, then behind requests of an earlier doorbell.
        for ring_between in [false, true] {
            for _ in 0..unsignalled {
                pair.a.write(pair.a.source(0, 8), pair.b.remote(0), None, QUIET);
            }
            if ring_between {
                pair.a.ring();
            }
            pair.a.write(pair.a.source(0, 8), pair.b.remote(0), None, SIGNALLED);
            pair.finish();
        }
    }
}

pub(crate) fn every_signal_is_reported(pair: &mut Pair<'_>) {
    let before = pair.a.tickets;
    for _ in 0..8 {
        pair.a.write(pair.a.source(0, 8), pair.b.remote(0), None, SIGNALLED);
    }
    pair.finish();
    assert_eq!(pair.a.tickets - before, 8, "completions for 8 signalled requests");
}

pub(crate) fn an_idle_doorbell_does_nothing(pair: &mut Pair<'_>) {
    pair.b.post_recv(0, 8);
    pair.b.post_recv(8, 8);
    for len in [1, 2] {
        pair.a.ring();
        pair.a.send(pair.a.source(0, len), SIGNALLED);
        pair.a.ring();
        pair.finish();
        assert_eq!(pair.arrival(), Event::Received(len as u32));
    }
}

/// The whole depth must hold requests of the largest shape, wherever in the ring they start.
pub(crate) fn the_send_queue_fills_and_wraps(pair: &mut Pair<'_>) {
    let (depth, limit) = (pair.a.limits.send_depth as usize, pair.a.limits.max_inline as usize);
    let stride = limit.max(8);
    for round in 0..rounds(depth) {
        let bytes = pattern(round, depth * stride);
        pair.a.memory.put(0, &bytes);
        let mut expected = vec![0; bytes.len()];
        pair.b.memory.clear(0, bytes.len());
        for nth in 0..depth {
            let at = nth * stride;
            let (source, len) = match (round % 2, nth % 3) {
                (0, _) => (Source::Inline(&bytes[at..][..limit]), limit),
                (_, 0) => (pair.a.source(at, stride), stride),
                _ => {
                    let len = (round + 7 * nth) % (limit + 1);
                    (Source::Inline(&bytes[at..][..len]), len)
                }
            };
            expected[at..][..len].copy_from_slice(&bytes[at..][..len]);
            let signalled = nth == depth - 1 || round % 3 == 2;
            pair.a.write(
                source,
                pair.b.remote(at),
                None,
                if signalled { SIGNALLED } else { QUIET },
            );
        }
        pair.finish();
        // One more request, which also shifts where the next round starts.
        pair.barrier();
        pair.b.memory.assert_holds(0, &expected, "a full queue of WRITEs");
    }
}

/// More than the device lets out at once.
pub(crate) fn the_send_queue_fills_with_reads(pair: &mut Pair<'_>) {
    let depth = pair.a.limits.send_depth as usize;
    let bytes = pattern(depth, depth * 100);
    pair.b.memory.put(0, &bytes);
    for nth in 0..depth {
        let flags = if nth == depth - 1 { SIGNALLED } else { QUIET };
        pair.a.read(pair.b.remote(nth * 100), pair.a.local(nth * 100, 100), flags);
    }
    pair.finish();
    pair.a.memory.assert_holds(0, &bytes, "a full queue of READs");
}

pub(crate) fn the_receive_queue_fills_and_wraps(pair: &mut Pair<'_>) {
    const SLOT: usize = 72;
    let depth = pair.b.limits.recv_depth as usize;
    let immediates = pair.a.can(Capabilities::IMMEDIATE);
    for round in 0..rounds(depth) {
        let bytes = pattern(round, depth * SLOT);
        pair.a.memory.put(0, &bytes);
        // Every other round is one short, to shift where the next starts.
        let count = depth - round % 2;
        let event = |nth: usize| match round * depth + nth {
            serial if immediates && serial % 3 == 0 => Event::Immediate(Imm::new(serial as u32)),
            serial => Event::Received((serial % SLOT) as u32),
        };
        for nth in 0..count {
            pair.b.post_recv(nth * SLOT, SLOT);
        }
        for nth in 0..count {
            if pair.a.posted - pair.a.finished == pair.a.limits.send_depth - 1 {
                pair.barrier();
            }
            match event(nth) {
                Event::Immediate(imm) => {
                    pair.a.write(Source::Inline(&[]), pair.b.remote(0), Some(imm), QUIET);
                }
                Event::Received(len) => pair.a.send(pair.a.source(nth * SLOT, len as usize), QUIET),
                _ => unreachable!(),
            }
        }
        // All their completions now wait in the queue together.
        pair.barrier();
        for nth in 0..count {
            assert_eq!(pair.arrival(), event(nth));
            if let Event::Received(len) = event(nth) {
                let at = nth * SLOT;
                pair.b.memory.assert_holds(at, &bytes[at..][..len as usize], "a receive");
            }
        }
    }
}

/// `guest.a` reports to the completion queue of `host.a`.
pub(crate) fn completions_name_their_queue_pair(host: &mut Pair<'_>, guest: &mut Pair<'_>) {
    fn poll(host: &mut Pair<'_>, guest: &mut Pair<'_>) {
        match host.a.end.completions().poll() {
            Some(completion) if completion.queue == guest.a.id => guest.a.take(completion),
            Some(completion) => host.a.take(completion),
            None => {}
        }
        host.b.poll();
        guest.b.poll();
    }
    fn exchange(pair: &mut Pair<'_>, len: usize) {
        pair.a.post_recv(0, 8);
        pair.b.send(pair.b.source(0, len), SIGNALLED);
        pair.b.ring();
        for _ in 0..len {
            pair.a.write(pair.a.source(8, 8), pair.b.remote(8), None, QUIET);
        }
        pair.a.write(pair.a.source(8, 8), pair.b.remote(8), None, SIGNALLED);
        pair.a.ring();
    }
    fn is_over(pair: &Pair<'_>) -> bool {
        pair.assert_healthy("a shared completion queue");
        pair.a.is_idle() && pair.b.is_idle() && !pair.a.arrivals.is_empty()
    }

    assert_ne!(host.a.id, guest.a.id, "two queue pairs have the same id");
    guest.greet(|guest| poll(host, guest));
    for _ in 0..8 {
        exchange(host, 1);
        exchange(guest, 2);
        host.watch("both queue pairs' completions", |host| {
            guest.progress();
            poll(host, guest);
            is_over(host) & is_over(guest)
        });
        assert_eq!(host.a.arrivals.pop_front(), Some(Event::Received(1)));
        assert_eq!(guest.a.arrivals.pop_front(), Some(Event::Received(2)));
    }
}
