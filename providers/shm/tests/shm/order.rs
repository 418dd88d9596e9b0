//! What happens where the two ways meet, and who is woken.

use std::time::Duration;

use immring_core::provider::{
    CompletionQueue, Event, Flags, Imm, Local, QueuePair, Remote, Source, Status, Ticket,
};

use crate::rig::{AREA, End, PRIVATE, WINDOW};

const QUIET: Flags = Flags::empty();
const IMM: Imm = Imm::new(7);

/// `a`'s private memory is all ones, and `b` has four receives waiting.
fn pair() -> [End; 2] {
    let [a, mut b] = End::pair();
    a.private.put(0, &[1; AREA]);
    for _ in 0..4 {
        // SAFETY: there is room for eight, and the end keeps its memory.
        unsafe { b.port.post_recv(Local { addr: 4000, len: 96, key: PRIVATE }) };
    }
    [a, b]
}

fn write(end: &mut End, key: u32, addr: u64, len: u32, imm: Option<Imm>, flags: Flags) {
    let from = Source::Registered(Local { addr: 0, len, key: PRIVATE });
    // SAFETY: no test posts more than eight, and the end keeps its memory.
    unsafe { end.port.write(from, Remote { addr, key }, imm, flags) };
    end.port.ring().unwrap();
}

#[test]
fn messages_finish_and_outlive_their_sender_without_the_peer() {
    let [mut a, mut b] = pair();
    write(&mut a, WINDOW, 0, 64, Some(IMM), QUIET);
    let from = Source::Registered(Local { addr: 0, len: 12, key: PRIVATE });
    // SAFETY: as in `write`.
    unsafe { a.port.send(from, Flags::SIGNALLED) };
    assert_eq!(a.events(), [Event::Finished(Ticket(2))]);
    assert_eq!(b.window.get(0, 64), [1; 64]);
    a.port.stop().unwrap();
    let events = [Event::Immediate(IMM), Event::Received(12), Event::Failed(Status::Flushed)];
    assert_eq!(b.events(), events);
}

#[test]
fn a_message_follows_a_transfer_with_no_further_call() {
    let [mut a, mut b] = pair();
    write(&mut a, PRIVATE, 0, 100, None, QUIET);
    write(&mut a, WINDOW, 0, 8, Some(IMM), QUIET);
    assert_eq!(b.window.get(0, 8), [0; 8], "the window was written ahead of the transfer");
    assert_eq!(b.port.poll_immediate(1), None);
    assert_eq!(b.events(), [Event::Immediate(IMM)]);
    assert_eq!((b.private.get(0, 100), b.window.get(0, 8)), (vec![1; 100], vec![1; 8]));
}

#[test]
fn nothing_behind_a_refused_write_is_delivered() {
    for refused_first in [false, true] {
        let [mut a, mut b] = pair();
        write(&mut a, 99, 0, 8, None, QUIET);
        if refused_first {
            assert!(!b.parts.engine.serve());
            // As if `a` had been about to post when the refusal came.
            a.parts.memory[0].put(8, &[0; 4]);
        }
        write(&mut a, WINDOW, 0, 8, Some(IMM), QUIET);
        assert_eq!(b.events(), [Event::Failed(Status::LocalAccess)]);
        assert_eq!(b.window.get(0, 8), [0; 8]);
    }
}

#[test]
fn a_steady_stream_finds_its_way_back_to_the_window() {
    let [mut a, b] = pair();
    write(&mut a, PRIVATE, 0, 8, None, QUIET);
    // More than one round's answers, which keeps the WRITE behind it in the lane.
    let into = Local { addr: 2000, len: 400, key: PRIVATE };
    // SAFETY: as in `write`.
    unsafe { a.port.read(Remote { addr: 0, key: PRIVATE }, into, QUIET) };
    write(&mut a, WINDOW, 0, 8, None, QUIET);
    b.parts.engine.serve();
    write(&mut a, WINDOW, 8, 8, None, Flags::SIGNALLED);
    assert_eq!(b.window.get(0, 16), [0; 16]);
    b.parts.engine.serve();
    assert_eq!(b.window.get(0, 16), [[1; 8], [0; 8]].as_flattened());
    assert_eq!(a.events(), [Event::Finished(Ticket(4))]);
    assert_eq!(b.window.get(0, 16), [1; 16]);
}

#[test]
fn a_revoke_stops_a_write_midway() {
    let [mut a, b] = pair();
    write(&mut a, PRIVATE, 0, 4000, None, Flags::SIGNALLED);
    b.parts.engine.serve();
    b.parts.table.revoke(PRIVATE);
    let at_the_revoke = b.private.get(0, AREA);
    assert_eq!((at_the_revoke[0], at_the_revoke[3999]), (1, 0));
    assert_eq!(a.events(), []);
    assert!(!b.parts.engine.serve());
    assert_eq!(a.events(), [Event::Failed(Status::RemoteAccess)]);
    assert_eq!(b.private.get(0, AREA), at_the_revoke);
}

#[test]
fn only_a_sleeper_is_rung() {
    let [mut a, mut b] = pair();
    let rung = |end: &End| {
        [end.parts.bells.port(), end.parts.bells.engine()].map(|bell| bell.take(Duration::ZERO))
    };
    write(&mut a, WINDOW, 0, 8, Some(IMM), Flags::SIGNALLED);
    write(&mut a, PRIVATE, 0, 8, None, Flags::SIGNALLED);
    assert_eq!((b.events().len(), a.events().len()), (1, 2));
    assert_eq!([rung(&a), rung(&b)], [[false; 2]; 2]);

    b.parts.engine.serve();
    b.port.arm().unwrap();
    write(&mut a, WINDOW, 0, 8, Some(IMM), QUIET);
    assert_eq!(rung(&b), [true, false], "a message is no work for the engine");
    write(&mut a, PRIVATE, 0, 8, None, QUIET);
    assert_eq!(rung(&b), [false, true]);
    write(&mut a, PRIVATE, 0, 8, Some(IMM), QUIET);
    assert_eq!(rung(&b), [false; 2], "each was rung twice for asking once");
}

#[test]
fn the_engine_wakes_the_port_for_a_notice_that_it_held() {
    let [mut a, mut b] = End::pair();
    let from = Source::Registered(Local { addr: 0, len: 2000, key: PRIVATE });
    // SAFETY: as in `write`.
    unsafe {
        b.port.post_recv(Local { addr: 0, len: 2000, key: PRIVATE });
        a.port.send(from, QUIET);
    }
    a.port.ring().unwrap();
    assert_eq!(b.events(), []);
    let mut woken = false;
    for _ in 0..20 {
        a.parts.engine.serve();
        b.port.arm().unwrap();
        while b.parts.bells.port().take(Duration::ZERO) {}
        b.parts.engine.serve();
        woken |= b.parts.bells.port().take(Duration::ZERO);
    }
    assert!(woken);
    assert_eq!(b.events(), [Event::Received(2000)]);
}
