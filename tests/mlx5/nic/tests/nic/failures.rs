//! Retries, injected errors and flushes.

use immring_mlx5_nic::syndrome::*;
use immring_mlx5_nic::{Queue, State, Violation};

use crate::rig::*;

fn two_nics() -> Rig {
    Rig::with(Setup { two_nics: true, ..Setup::default() })
}

#[test]
fn a_missing_receive_fails_once_the_retries_run_out() {
    for (rnr_retry, opcode) in [(0, SEND), (0, WRITE_IMM), (3, SEND)] {
        let mut rig = Rig::new();
        rig.modify(rig.a.qpn, |a| a.rnr_retry = rnr_retry);
        rig.a.post(opcode, &[if opcode == SEND { vec![] } else { rig.b.remote(0) }]);
        (0..10).for_each(|_| _ = rig.step());
        assert_eq!(rig.run(), [Violation::MissingReceive]);
        assert_eq!(rig.a.outcomes(), [RNR_RETRIES_EXHAUSTED]);
        assert_eq!(rig.nics[0].counters().rnr_naks, u64::from(rnr_retry) + 1);
    }
}

#[test]
fn a_late_receive_gets_each_message_once_and_in_order() {
    let mut rig = two_nics();
    rig.modify(rig.a.qpn, |a| a.rnr_retry = 7);
    (1..=3).for_each(|message| rig.a.post(SEND, &[inline(&[message])]));
    rig.a.post(SEND, &[entry(9, 0, 1)]);
    for offset in 0..3 {
        (0..20).for_each(|_| _ = rig.step());
        rig.b.post_receive(&[rig.b.entry(offset, 1)]);
    }
    assert_eq!(rig.run(), [Violation::UnknownKey]);
    assert_eq!(rig.b.data.get(0, 3), [1, 2, 3]);
    assert_eq!(rig.a.outcomes(), [0, 0, 0, LOCAL_PROTECTION]);
}

#[test]
fn a_vanished_peer_exhausts_the_retries_after_the_timeouts() {
    let mut rig = Rig::new();
    rig.nics[0].destroy_qp(rig.b.qpn).unwrap();
    rig.a.post_raw(&rig.small_write());
    rig.a.post(NOP, &[]);
    let timeout = 4096 << 14;
    for now in [0, timeout, 2 * timeout - 1] {
        rig.log.now = Some(now);
        rig.run_clean();
        assert_eq!(rig.a.outcomes(), []);
    }
    rig.log.now = Some(2 * timeout);
    rig.run_clean();
    assert_eq!(rig.a.outcomes(), [RETRIES_EXHAUSTED, FLUSHED]);
}

#[test]
fn a_broken_wire_fails_what_was_in_flight() {
    let mut rig = two_nics();
    rig.a.post_raw(&rig.small_write());
    rig.nics[0].step(&mut rig.log);
    rig.log.wire.clear();
    rig.log.wire_is_up = false;
    rig.nics[0].link_lost(|qpn| qpn == rig.b.qpn, &mut rig.log);
    rig.run_clean();
    assert_eq!(rig.a.outcomes(), [RETRIES_EXHAUSTED]);
}

#[test]
fn a_peer_that_gets_ready_within_the_retries_is_reached() {
    let mut rig = two_nics();
    rig.modify(rig.b.qpn, |b| b.state = State::Init);
    rig.a.post_raw(&rig.small_write());
    rig.a.post_raw(&rig.small_write());
    rig.step();
    rig.modify(rig.b.qpn, |b| b.state = State::ReadyToReceive);
    rig.run_clean();
    assert_eq!(rig.a.outcomes(), [0, 0]);
}

#[test]
fn requests_before_a_refused_one_succeed_and_those_after_are_flushed() {
    for overtake_reads in [false, true] {
        let mut rig = Rig::with(Setup { two_nics: true, overtake_reads, ..Setup::default() });
        rig.a.post(READ, &[rig.b.remote(0), rig.a.entry(0, 8)]);
        rig.a.post(WRITE, &[remote(9, 0), inline(b"x")]);
        rig.a.post_raw(&rig.small_write());
        assert_eq!(rig.run(), [Violation::UnknownKey]);
        assert_eq!(rig.a.outcomes(), [0, REMOTE_ACCESS, FLUSHED]);
    }
}

#[test]
fn every_syndrome_can_be_injected_on_either_queue() {
    for code in [0x01, 0x02, 0x04, 0x05, 0x06, 0x10, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x22] {
        for queue in [Queue::Send, Queue::Receive] {
            let mut rig = Rig::new();
            let (end, kind) = if queue == Queue::Send { (0, 13) } else { (1, 14) };
            rig.nics[0].inject_error([rig.a.qpn, rig.b.qpn][end], queue, code).unwrap();
            rig.b.post_receive(&[]);
            rig.a.post(SEND, &[]);
            rig.run_clean();
            let cqe = &[rig.a.poll(), rig.b.poll()][end][0];
            assert_eq!((cqe.kind(), cqe.bytes()[55]), (kind, code));
        }
    }
}

#[test]
fn the_error_state_flushes_even_unsignalled_and_later_work() {
    let mut rig = Rig::new();
    rig.a.post_receive(&[]);
    rig.modify(rig.a.qpn, |a| a.state = State::Error);
    for _ in 0..2 {
        let mut write = rig.small_write();
        write[FLAGS] = 0;
        rig.a.post_raw(&write);
        rig.run_clean();
    }
    let flushed: Vec<_> = rig.a.poll().iter().map(|cqe| (cqe.kind(), cqe.bytes()[55])).collect();
    assert_eq!(flushed, [(13, FLUSHED), (14, FLUSHED), (13, FLUSHED)]);
}

#[test]
fn a_reset_drops_posted_work_and_restarts_the_counters() {
    let mut rig = Rig::new();
    rig.a.post(NOP, &[]);
    rig.run_clean();
    rig.a.post(NOP, &[]);
    rig.modify(rig.a.qpn, |a| a.state = State::Reset);
    rig.a.sent = 0;
    rig.a.write_record();
    rig.modify(rig.a.qpn, |a| a.state = State::ReadyToSend);
    rig.run_clean();
    rig.a.post(NOP, &[]);
    rig.run_clean();
    assert_eq!(rig.a.poll().iter().map(Completion::counter).collect::<Vec<_>>(), [0, 0]);
}
