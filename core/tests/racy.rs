//! Copies of memory that others write: exact when alone, and stable in a race.

use std::sync::atomic::AtomicU8;
use std::{array, thread};

use immring_core::racy;

const LONGEST: usize = if cfg!(miri) { 20 } else { 300 };
const ROOM: usize = LONGEST + 32;

#[test]
fn a_copy_changes_exactly_its_span_at_every_length_and_alignment() {
    let source: [u8; ROOM] = array::from_fn(|at| (at % 251) as u8 + 1);
    for len in 0..=LONGEST {
        for (from, to) in (0..16).flat_map(|from| (0..16).map(move |to| (from, to))) {
            let (mut actual, mut expected) = ([0; ROOM], [0; ROOM]);
            expected[to..][..len].copy_from_slice(&source[from..][..len]);
            // SAFETY: both spans lie within their arrays.
            unsafe { racy::copy(source.as_ptr().add(from), actual.as_mut_ptr().add(to), len) };
            assert_eq!(actual, expected, "{len} bytes from {from} to {to}");
        }
    }
}

#[test]
fn a_fill_changes_exactly_its_span_at_every_length_and_alignment() {
    for (len, to) in (0..=LONGEST).flat_map(|len| (0..16).map(move |to| (len, to))) {
        let (mut actual, mut expected) = ([1; ROOM], [1; ROOM]);
        expected[to..][..len].fill(0xa5);
        // SAFETY: the span lies within the array.
        unsafe { racy::fill(actual.as_mut_ptr().add(to), 0xa5, len) };
        assert_eq!(actual, expected, "{len} bytes at {to}");
    }
}

/// With a plain copy the compiler reads once, ahead of the loop, and ThreadSanitizer objects.
fn watch_a_racing_writer<const LEN: usize>() {
    const OLD: u8 = 0x0f;
    const NEW: u8 = 0xf0;
    let shared = [const { AtomicU8::new(OLD) }; LEN];
    let start = || shared.as_ptr().cast::<u8>().cast_mut();
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..LONGEST / 4 {
                for value in [OLD, NEW] {
                    // SAFETY: both are `LEN` bytes long, and the reader uses `racy` too.
                    unsafe { racy::copy([value; LEN].as_ptr(), start(), LEN) };
                }
                thread::yield_now();
            }
        });
        let mut seen = [OLD; LEN];
        while seen != [NEW; LEN] && seen.iter().all(|byte| [OLD, NEW].contains(byte)) {
            // SAFETY: as above.
            unsafe { racy::copy(start(), seen.as_mut_ptr(), LEN) };
        }
        assert_eq!(seen, [NEW; LEN], "a byte that nobody wrote");
    });
}

#[test]
fn a_racing_writer_is_seen_and_causes_only_bytes_that_it_wrote() {
    watch_a_racing_writer::<1>();
    watch_a_racing_writer::<7>();
    watch_a_racing_writer::<16>();
    watch_a_racing_writer::<50>();
    watch_a_racing_writer::<100>();
}
