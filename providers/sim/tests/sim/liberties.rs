//! The simulator really takes the liberties that it is given, and no others.

use immring_core::provider::{Event, QueuePair, Source, Ticket};
use immring_sim::{Options, Side, Transport};

use crate::rig::{End, LEN, QUIET, SIGNALLED, ends, fabric, iwarp};

const SEEDS: u64 = 64;

/// Posts on `a`, and returns `b`'s memory after each step. With `clear`, it is then zeroed.
fn trace(options: Options, clear: bool, post: fn(&mut End<'_>, &End<'_>)) -> Vec<[u8; LEN]> {
    let fabric = fabric(|it| *it = options);
    let [mut a, b] = ends(&fabric);
    a.fill(1);
    post(&mut a, &b);
    a.ring();
    let mut views = Vec::new();
    while fabric.borrow_mut().step() {
        views.push(b.bytes());
        if clear {
            b.fill(0);
        }
    }
    views
}

/// For how many seeds, on each transport, `test` holds.
fn count(adjust: fn(&mut Options), test: impl Fn(Options) -> bool) -> [u64; 2] {
    [Transport::Roce, Transport::Iwarp].map(|transport| {
        let holds = |&seed: &u64| {
            let mut options = Options::default();
            (options.seed, options.transport) = (seed, transport);
            (options.stepped, options.reorder) = (true, true);
            adjust(&mut options);
            test(options)
        };
        (0..SEEDS).filter(holds).count() as u64
    })
}

#[track_caller]
fn assert_sometimes(counts: [u64; 2]) {
    assert!(counts.iter().all(|count| (1..SEEDS).contains(count)), "{counts:?} of {SEEDS}");
}

fn one_write(a: &mut End<'_>, b: &End<'_>) {
    a.write(a.source(LEN as u32), b.region.remote(0), QUIET);
}

fn has_a_gap(view: &[u8; LEN]) -> bool {
    view.windows(2).any(|pair| pair == [0, 1])
}

#[test]
fn bytes_land_in_any_order_unless_promised() {
    let out_of_order = |options| trace(options, false, one_write).iter().any(has_a_gap);
    assert!(count(|_| {}, out_of_order).iter().all(|&count| count > SEEDS / 2));
    assert_eq!(count(|it| it.in_order_placement = true, out_of_order), [0; 2]);

    let partial = |options| trace(options, false, one_write).iter().any(|it| it[0] != it[LEN - 1]);
    assert!(count(|it| it.in_order_placement = true, partial).iter().all(|&count| count > 0));
}

#[test]
fn bytes_land_twice_unless_promised() {
    let twice = |options| {
        trace(options, true, one_write).as_flattened().iter().filter(|&&it| it == 1).count() > LEN
    };
    assert_sometimes(count(|_| {}, twice));
    assert_eq!(count(|it| it.in_order_placement = true, twice), [0; 2]);
}

#[test]
fn writes_pass_each_other_only_on_request() {
    let passes = |options| {
        let views = trace(options, false, |a, b| {
            a.write(a.source(1), b.region.remote(0), QUIET);
            a.write(a.source(1), b.region.remote(1), QUIET);
        });
        views.iter().any(has_a_gap)
    };
    assert_eq!(count(|_| {}, passes), [0; 2]);
    assert_sometimes(count(|it| it.reorder_writes = true, passes));
}

#[test]
fn a_read_can_sample_memory_after_a_later_write() {
    assert_sometimes(count(
        |_| {},
        |options| {
            let fabric = fabric(|it| *it = options);
            let [mut a, b] = ends(&fabric);
            a.read(b.region.remote(0), a.region.local(0, 1), QUIET);
            a.write(Source::Inline(&[1]), b.region.remote(0), QUIET);
            a.ring();
            fabric.borrow_mut().run();
            a.bytes()[0] == 1
        },
    ));
}

#[test]
fn iwarp_reports_a_write_ahead_of_a_read() {
    let fabric = fabric(iwarp);
    let [mut a, b] = ends(&fabric);
    a.read(b.region.remote(0), a.region.local(0, 1), QUIET);
    a.write(Source::Inline(&[1]), b.region.remote(0), SIGNALLED);
    a.ring();
    assert_eq!(a.events(), [1, 0].map(|ticket| Event::Finished(Ticket(ticket))));
    assert_eq!([1, 0].map(|ticket| unsafe { a.queue.retire(Ticket(ticket)) }), [0, 2]);
}

#[test]
fn deregistering_halts_a_write_midway() {
    let fabric = fabric(|it| (it.stepped, it.reorder, it.in_order_placement) = (true, true, true));
    let [mut a, b] = ends(&fabric);
    a.fill(1);
    one_write(&mut a, &b);
    a.ring();
    while b.bytes()[0] == 0 {
        assert!(fabric.borrow_mut().step());
    }
    assert!(fabric.borrow_mut().deregister(Side::B, b.region.local_key));
    let before = b.bytes();
    fabric.borrow_mut().run();
    assert_eq!((b.bytes(), before[LEN - 1]), (before, 0));
}

#[test]
fn the_seed_decides_everything() {
    let run = |seed, max_delay| {
        let mut options = Options::default();
        (options.seed, options.max_delay) = (seed, max_delay);
        (options.stepped, options.reorder) = (true, true);
        trace(options, false, one_write)
    };
    assert_eq!(run(1, 50), run(1, 50));
    assert_ne!(run(1, 50), run(2, 50));
    assert!(run(1, 50).len() > run(1, 0).len());
}
