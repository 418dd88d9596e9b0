//! Each operation moves exactly its bytes.

use immring_core::provider::{Access, Atomic, Capabilities, Event, Imm, Local, Remote, Source};

use super::{QUIET, SIGNALLED};
use crate::pages::pattern;
use crate::pair::Pair;
use crate::peer::LARGE;

// Odd offsets, since only atomics may need alignment.
const FROM: usize = 3;
pub(super) const TO: usize = 21;
const GUARD: usize = 16;

/// Runs `transfer` for each size, from registered memory and then inline, and checks `b`'s memory.
pub(super) fn each_payload(
    pair: &mut Pair<'_>,
    mut transfer: impl FnMut(&mut Pair<'_>, Source<'_>, usize),
) {
    let limit = pair.a.limits.max_inline as usize;
    let registered = [0, 1, limit, limit + 1, 4097, LARGE].map(|len| (len, false));
    // Inline bytes are padded, and mlx5 splits them among 16- and 64-byte blocks.
    let inline = [0, 1, 12, 13, 28, 29, 44, 45, limit.saturating_sub(1), limit];
    let inline = inline.into_iter().filter(|&len| len <= limit).map(|len| (len, true));
    for (seed, (len, inline)) in registered.into_iter().chain(inline).enumerate() {
        let bytes = pattern(seed, len);
        pair.b.memory.clear(0, TO + len + GUARD);
        if inline {
            transfer(pair, Source::Inline(&bytes), len);
        } else {
            pair.a.memory.put(FROM, &bytes);
            transfer(pair, pair.a.source(FROM, len), len);
        }
        pair.b.memory.assert_holds(TO, &bytes, if inline { "inline bytes" } else { "the payload" });
        pair.b.memory.assert_clear(0, TO, "before the payload");
        pair.b.memory.assert_clear(TO + len, GUARD, "after the payload");
        pair.finish();
    }
}

pub(crate) fn send(pair: &mut Pair<'_>) {
    each_payload(pair, |pair, source, len| {
        // Every other receive fits exactly.
        pair.b.post_recv(TO, (len + len % 2 * GUARD).max(1));
        pair.a.send(source, SIGNALLED);
        pair.a.ring();
        assert_eq!(pair.arrival(), Event::Received(len as u32));
    });
}

pub(crate) fn write(pair: &mut Pair<'_>) {
    each_payload(pair, |pair, source, _| {
        pair.a.write(source, pair.b.remote(TO), None, SIGNALLED);
        pair.finish();
        if !pair.a.can(Capabilities::ACKNOWLEDGED) {
            pair.barrier();
        }
    });
}

pub(crate) fn write_with_immediate(pair: &mut Pair<'_>) {
    let mut values = [0x0102_0304, 0x89ab_cdef, 0, u32::MAX].into_iter().cycle();
    each_payload(pair, |pair, source, _| {
        let imm = Imm::new(values.next().unwrap());
        // Shorter than the payload, which does not go there.
        pair.b.post_recv(0, 1);
        pair.a.write(source, pair.b.remote(TO), Some(imm), SIGNALLED);
        pair.a.ring();
        assert_eq!(pair.arrival(), Event::Immediate(imm));
    });
}

pub(crate) fn read(pair: &mut Pair<'_>) {
    // Up to 64 bytes can come back inside an mlx5 completion.
    for len in [1, 0, 32, 33, 64, 65, 4097, LARGE] {
        let bytes = pattern(len, len);
        pair.b.memory.put(FROM, &bytes);
        pair.a.memory.clear(0, TO + len + GUARD);
        if len == 0 {
            prepare_for_empty_reads(pair);
        }
        pair.a.read(pair.b.remote(FROM), pair.a.local(TO, len), SIGNALLED);
        pair.finish();
        pair.a.memory.assert_holds(TO, &bytes, "the bytes read");
        pair.a.memory.assert_clear(0, TO, "before the bytes read");
        pair.a.memory.assert_clear(TO + len, GUARD, "after the bytes read");
    }
}

/// siw may answer one with the length of what it sent last, so this makes that empty too.
fn prepare_for_empty_reads(pair: &mut Pair<'_>) {
    pair.b.write(Source::Inline(&[]), pair.a.remote(0), None, SIGNALLED);
    pair.b.ring();
    pair.until("an empty WRITE to finish", |pair| pair.b.is_idle());
}

pub(crate) fn empty_spans_need_no_key(pair: &mut Pair<'_>) {
    prepare_for_empty_reads(pair);
    let nothing = Local { addr: 0, len: 0, key: 0x00de_ad00 };
    pair.b.post_recv(0, 8);
    pair.a.write(Source::Registered(nothing), pair.b.remote(0), None, QUIET);
    pair.a.send(Source::Registered(nothing), QUIET);
    // The first release probes memory that may not be read, and its handshake names none at all.
    let unreadable = pair.b.register_page(Access::LOCAL_WRITE | Access::REMOTE_WRITE);
    let nowhere = Remote { addr: 0, key: 0 };
    pair.a.write(Source::Inline(&[]), nowhere, None, QUIET);
    pair.a.read(nowhere, pair.a.local(0, 0), QUIET);
    pair.a.read(Remote { addr: unreadable.addr, key: unreadable.remote }, nothing, QUIET);
    pair.a.read(pair.b.remote(0), nothing, SIGNALLED);
    pair.finish();
    assert_eq!(pair.arrival(), Event::Received(0));
    pair.b.memory.assert_clear(0, 8, "after empty requests");
}

pub(crate) fn inline_bytes_are_copied_when_posted(pair: &mut Pair<'_>) {
    let len = pair.a.limits.max_inline as usize;
    let mut buffer = vec![0; len];
    for nth in 0..4 {
        buffer.copy_from_slice(&pattern(nth, len));
        pair.a.write(Source::Inline(&buffer), pair.b.remote(nth * len), None, QUIET);
    }
    buffer.fill(0);
    pair.barrier();
    for nth in 0..4 {
        pair.b.memory.assert_holds(nth * len, &pattern(nth, len), "inline bytes");
    }
}

pub(crate) fn a_finished_source_is_free(pair: &mut Pair<'_>) {
    for len in [100, 8192, LARGE] {
        let bytes = pattern(len, len);
        pair.a.memory.put(0, &bytes);
        pair.a.write(pair.a.source(0, len), pair.b.remote(0), None, QUIET);
        pair.a.write(Source::Inline(&[]), pair.b.remote(0), None, SIGNALLED);
        pair.finish();
        pair.a.memory.clear(0, len);
        pair.barrier();
        pair.b.memory.assert_holds(0, &bytes, "a WRITE whose source was then reused");
    }
}

pub(crate) fn atomics(pair: &mut Pair<'_>) {
    const START: u64 = 0x0102_0304_0506_07f8;
    const SWAPPED: u64 = 0x89ab_cdef_0011_2233;
    pair.b.memory.put(8, &START.to_ne_bytes());
    let steps = [
        (Atomic::FetchAdd(0x10), START),
        (Atomic::CompareSwap { expected: START, new: 1 }, START + 0x10),
        (Atomic::CompareSwap { expected: START + 0x10, new: SWAPPED }, START + 0x10),
        (Atomic::FetchAdd(u64::MAX), SWAPPED),
    ];
    for (nth, (operation, _)) in steps.into_iter().enumerate() {
        let flags = if nth == steps.len() - 1 { SIGNALLED } else { QUIET };
        pair.a.atomic(operation, pair.b.remote(8), pair.a.local(nth * 8, 8), flags);
    }
    pair.finish();
    for (nth, (_, earlier)) in steps.into_iter().enumerate() {
        pair.a.memory.assert_holds(nth * 8, &earlier.to_ne_bytes(), "the earlier value");
    }
    let words = [0, SWAPPED - 1, 0].map(u64::to_ne_bytes);
    pair.b.memory.assert_holds(0, words.as_flattened(), "the word and its neighbours");
}
