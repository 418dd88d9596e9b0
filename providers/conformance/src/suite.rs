//! The list of cases, and the connections that they run on.

use immring_core::provider::{Capabilities, Shapes};

use crate::cases::{arming, driver_level, errors, fast_path, operations, ordering, queues};
use crate::pair::Pair;
use crate::peer::SCRATCH;
use crate::{Harness, Shape};

const SHAPE: Shape = Shape { send_depth: 16, recv_depth: 16, max_inline: 64 };

#[derive(Clone, Copy)]
enum Body {
    /// Leaves the connection as it found it, and runs in both directions.
    BothWays(fn(&mut Pair<'_>)),
    /// The same in one direction, for what takes longer.
    OneWay(fn(&mut Pair<'_>)),
    /// Ends the connection.
    Fatal(fn(&mut Pair<'_>)),
    /// Needs a second connection on the same completion queue.
    Shared(fn(&mut Pair<'_>, &mut Pair<'_>)),
}

struct Case {
    name: &'static str,
    body: Body,
    needs: Capabilities,
}

macro_rules! cases {
    ($($kind:ident $module:ident::$name:ident $(if $needs:ident)?,)*) => {
        &[$(Case {
            name: stringify!($name),
            body: Body::$kind($module::$name),
            needs: Capabilities::empty()$(.union(Capabilities::$needs))?,
        }),*]
    };
}

const CASES: &[Case] = cases![
    BothWays operations::send,
    BothWays operations::write,
    BothWays operations::write_with_immediate if IMMEDIATE,
    BothWays operations::read,
    BothWays operations::atomics if ATOMICS,
    BothWays operations::empty_spans_need_no_key,
    OneWay operations::inline_bytes_are_copied_when_posted,
    OneWay operations::a_finished_source_is_free,
    OneWay ordering::a_message_follows_earlier_writes,
    OneWay ordering::a_read_sees_the_last_write,
    OneWay ordering::an_overtaken_read_is_not_retired,
    OneWay ordering::a_fence_waits_for_reads,
    OneWay ordering::the_last_byte_lands_last if IN_ORDER_PLACEMENT,
    OneWay queues::a_signal_finishes_all_before_it,
    OneWay queues::every_signal_is_reported,
    OneWay queues::an_idle_doorbell_does_nothing,
    OneWay queues::the_send_queue_fills_and_wraps,
    OneWay queues::the_send_queue_fills_with_reads,
    OneWay queues::the_receive_queue_fills_and_wraps,
    Shared queues::completions_name_their_queue_pair,
    OneWay arming::arming_wakes_once,
    OneWay arming::arming_hides_no_completion,
    OneWay arming::arming_twice_is_harmless,
    OneWay arming::every_arming_wakes_past_a_wrap,
    BothWays fast_path::write_and_ring_needs_no_doorbell if IMMEDIATE,
    OneWay fast_path::write_and_ring_follows_earlier_requests if IMMEDIATE,
    OneWay fast_path::write_and_ring_keeps_its_fence if IMMEDIATE,
    OneWay fast_path::poll_immediate_keeps_the_order,
    OneWay fast_path::poll_immediate_leaves_other_queue_pairs if IMMEDIATE,
    OneWay fast_path::poll_immediate_keeps_arming_exact if IMMEDIATE,
    BothWays driver_level::a_send_keeps_its_immediate,
    BothWays driver_level::an_immediate_keeps_its_length if IMMEDIATE,
    BothWays driver_level::lists_are_joined_in_order,
    OneWay driver_level::the_send_queue_fills_with_lists,
    OneWay driver_level::unfit_requests_are_refused,
    Fatal driver_level::a_remote_failure_names_its_request if ACKNOWLEDGED,
    Fatal driver_level::a_bad_last_span_fails_its_list,
    Fatal driver_level::a_failure_names_a_receive,
    Fatal fast_path::poll_immediate_leaves_failures,
    Fatal errors::write_with_a_forged_key,
    Fatal errors::write_out_of_bounds,
    Fatal errors::write_with_a_revoked_key,
    Fatal errors::write_from_a_forged_key,
    Fatal errors::read_without_the_right,
    Fatal errors::send_without_a_receive,
    Fatal errors::immediate_without_a_receive if IMMEDIATE,
    Fatal errors::send_beyond_its_receive,
    Fatal errors::stop_ends_all_access,
];

/// Runs every case that applies to the provider, printing each name first.
///
/// # Panics
///
/// At the first case that fails.
pub fn run<H: Harness>(harness: &mut H) {
    let mut connection = None;
    for case in CASES {
        if applies(harness, case) {
            println!("case {}", case.name);
            connection = execute(harness, case, connection);
        } else {
            println!("case {} needs what this provider is known to lack", case.name);
        }
    }
}

/// Runs one case, on a connection of its own.
///
/// # Panics
///
/// If it fails, does not exist or does not apply.
pub fn run_case<H: Harness>(harness: &mut H, name: &str) {
    let case = CASES.iter().find(|case| case.name == name).expect("no case has that name");
    assert!(applies(harness, case), "the case does not apply to this provider");
    execute(harness, case, None);
}

fn applies<H: Harness>(harness: &H, case: &Case) -> bool {
    let expected = harness.expected();
    expected.capabilities.contains(case.needs)
        && (expected.shares_completion_queues || !matches!(case.body, Body::Shared(_)))
}

/// Connecting is slow in an emulated guest, so a healthy connection is handed on.
fn execute<'h, H: Harness<End: 'h>>(
    harness: &mut H,
    case: &Case,
    connection: Option<Pair<'h>>,
) -> Option<Pair<'h>> {
    let (body, directions) = match case.body {
        Body::BothWays(body) => (body, 2),
        Body::OneWay(body) => (body, 1),
        Body::Fatal(body) => {
            body(&mut connection.unwrap_or_else(|| connect(harness)));
            return None;
        }
        Body::Shared(body) => {
            // `guest` is declared last, so it is dropped before the queue that it reports to.
            let mut ends = harness.connect(SHAPE);
            let beside = harness.connect_beside(&mut ends[0], SHAPE).expect("`connect_beside`");
            let mut host = Pair::new(ends, harness.is_stepped());
            let mut guest = Pair::new(beside, harness.is_stepped());
            ready(harness, &mut host);
            body(&mut host, &mut guest);
            return connection;
        }
    };
    let mut pair = connection.unwrap_or_else(|| connect(harness));
    for _ in 0..directions {
        body(&mut pair);
        tidy(&mut pair);
        if directions == 2 {
            pair.swap();
        }
    }
    Some(pair)
}

fn connect<'h, H: Harness<End: 'h>>(harness: &mut H) -> Pair<'h> {
    let mut pair = Pair::new(harness.connect(SHAPE), harness.is_stepped());
    ready(harness, &mut pair);
    pair
}

/// Checks what a fresh connection was granted, and opens it.
fn ready<H: Harness>(harness: &H, pair: &mut Pair<'_>) {
    for limits in [pair.a.limits, pair.b.limits] {
        assert_eq!(limits.capabilities, harness.expected().capabilities);
        assert!(limits.send_depth >= SHAPE.send_depth, "granted only {limits:?}");
        assert!(limits.recv_depth >= SHAPE.recv_depth, "granted only {limits:?}");
    }
    pair.keeps_facts = harness.driver_level().is_some();
    let least = harness.driver_level().unwrap_or(Shapes::BASIC);
    for shapes in [pair.a.shapes, pair.b.shapes] {
        let is_enough =
            shapes.max_gather >= least.max_gather && shapes.send_with_imm >= least.send_with_imm;
        assert!(is_enough, "granted only {shapes:?}");
    }
    pair.greet(Pair::poll);
}

/// Checks that a case has left nothing behind, and clears the memory for the next.
fn tidy(pair: &mut Pair<'_>) {
    pair.poll();
    pair.assert_healthy("the case to end");
    for peer in [&mut pair.a, &mut pair.b] {
        assert!(peer.is_idle() && peer.receives_posted == 0, "work is still outstanding");
        assert!(peer.arrivals.is_empty(), "unexpected completions: {:?}", peer.arrivals);
        assert_eq!((peer.end.queue().id(), peer.end.queue().limits()), (peer.id, peer.limits));
    }
    // Without acknowledgements, finished WRITEs may still be on their way.
    pair.barrier();
    pair.a.memory.clear(0, SCRATCH);
    pair.b.memory.clear(0, SCRATCH);
}
