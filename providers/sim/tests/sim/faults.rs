//! Injected faults, and what each side sees of them.

use immring_core::provider::Event::{Failed, Finished, Received};
use immring_core::provider::{CompletionQueue, Fault, QueuePair, Source, Status, Ticket};
use immring_sim::Side;

use crate::rig::{LEN, QUIET, SIGNALLED, ends, fabric, iwarp};

#[test]
fn the_chosen_request_fails_and_the_rest_are_flushed() {
    let fabric = fabric(|_| {});
    let [mut a, b] = ends(&fabric);
    fabric.borrow_mut().fail_request(Side::A, 1, Status::BadResponse);
    for at in 0..3 {
        a.write(Source::Inline(&[1]), b.region.remote(at), SIGNALLED);
    }
    a.ring();
    let expected = [Finished(Ticket(0)), Failed(Status::BadResponse), Failed(Status::Flushed)];
    assert_eq!(a.events(), expected);
    assert_eq!(b.bytes()[..3], [1, 0, 0]);
    assert_eq!(fabric.borrow().violation(Side::A), None);

    a.write(Source::Inline(&[1]), b.region.remote(0), QUIET);
    a.ring();
    assert_eq!(a.events(), [Failed(Status::Flushed)]);
}

#[test]
fn nothing_happens_until_a_doorbell_succeeds() {
    let fabric = fabric(|_| {});
    let [mut a, b] = ends(&fabric);
    fabric.borrow_mut().fail_doorbell(Side::A, 107);
    a.write(Source::Inline(&[1]), b.region.remote(0), QUIET);
    assert_eq!(a.queue.ring(), Err(Fault::Doorbell(107)));
    assert!(!fabric.borrow_mut().step());
    assert_eq!(b.bytes()[0], 0);
    a.ring();
    assert_eq!(b.bytes()[0], 1);
}

#[test]
fn completions_and_requests_are_held_separately() {
    let fabric = fabric(|_| {});
    let [mut a, mut b] = ends(&fabric);
    fabric.borrow_mut().hold_requests(Side::A, true);
    fabric.borrow_mut().hold_completions(Side::A, true);
    b.post_recv(1);
    a.send(Source::Inline(&[1]), SIGNALLED);
    a.ring();
    assert_eq!(b.events(), []);
    fabric.borrow_mut().hold_requests(Side::A, false);
    assert_eq!((a.events(), b.events()), (vec![], vec![Received(1)]));
    fabric.borrow_mut().hold_completions(Side::A, false);
    assert_eq!(a.events(), [Finished(Ticket(0))]);
}

#[test]
fn a_cut_link_hides_a_dead_peer() {
    let fabric = fabric(|_| {});
    let [mut a, b] = ends(&fabric);
    fabric.borrow_mut().cut_link(true);
    fabric.borrow_mut().kill(Side::B);
    a.read(b.region.remote(0), a.region.local(0, 0), SIGNALLED);
    a.ring();
    assert_eq!(a.events(), []);
    fabric.borrow_mut().cut_link(false);
    assert_eq!(a.events(), [Failed(Status::RetriesExhausted)]);
}

#[test]
fn only_iwarp_tells_an_idle_end_of_its_peers_death() {
    for (fabric, expected) in
        [(fabric(|_| {}), vec![]), (fabric(iwarp), vec![Failed(Status::Flushed)])]
    {
        let [mut a, _b] = ends(&fabric);
        a.post_recv(1);
        a.completions.arm().unwrap();
        fabric.borrow_mut().kill(Side::B);
        assert!(fabric.borrow().is_stopped(Side::B));
        assert_eq!(fabric.borrow_mut().take_wakeup(Side::A), !expected.is_empty());
        assert_eq!(a.events(), expected);
    }
}

#[test]
fn the_last_acknowledgement_goes_with_the_peer() {
    let fabric = fabric(|_| {});
    let [mut a, mut b] = ends(&fabric);
    fabric.borrow_mut().hold_completions(Side::A, true);
    a.write(Source::Inline(&[1]), b.region.remote(0), SIGNALLED);
    a.ring();
    b.queue.stop().unwrap();
    fabric.borrow_mut().hold_completions(Side::A, false);
    assert_eq!((b.bytes()[0], a.events()), (1, vec![Failed(Status::RetriesExhausted)]));
}

#[test]
fn iwarp_loses_finished_data_when_the_sender_stops() {
    let fabric = fabric(iwarp);
    let [mut a, b] = ends(&fabric);
    fabric.borrow_mut().hold_requests(Side::A, true);
    a.write(Source::Inline(&[1]), b.region.remote(0), SIGNALLED);
    a.ring();
    assert_eq!(a.events(), [Finished(Ticket(0))]);
    drop(a);
    fabric.borrow_mut().hold_requests(Side::A, false);
    assert_eq!(b.bytes(), [0; LEN]);
}

#[test]
fn iwarp_reports_success_for_a_bad_write_and_then_drops() {
    let fabric = fabric(iwarp);
    let [mut a, b] = ends(&fabric);
    a.post_recv(1);
    a.write(Source::Inline(&[1]), b.region.remote(LEN as u64), SIGNALLED);
    a.ring();
    assert_eq!(a.events(), [Finished(Ticket(0)), Failed(Status::Flushed)]);
}

#[test]
fn counters_add_up() {
    let fabric = fabric(|_| {});
    let [mut a, mut b] = ends(&fabric);
    b.post_recv(8);
    b.post_recv(8);
    b.completions.arm().unwrap();
    a.write(a.source(8), b.region.remote(0), QUIET);
    a.notify(b.region.remote(0));
    a.send(a.source(8), QUIET);
    a.ring();
    a.ring();
    a.add(b.region.remote(0));
    a.read(b.region.remote(0), a.region.local(0, 8), SIGNALLED);
    a.ring();
    let [a, b] = Side::BOTH.map(|side| fabric.borrow().counters(side));
    assert_eq!([a.writes, a.immediates, a.sends, a.atomics, a.reads, a.inlined], [1; 6]);
    assert_eq!((a.requests(), a.doorbells, a.completions, a.wakeups), (5, 2, 1, 0));
    assert_eq!((b.receives_consumed, b.completions, b.wakeups), (2, 2, 1));
}
