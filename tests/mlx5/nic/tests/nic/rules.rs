//! Each rule for WQEs, keys and queues, broken once.

use immring_mlx5_nic::Violation::{self, *};
use immring_mlx5_nic::syndrome::*;
use immring_mlx5_nic::{Event, State, access};

use crate::rig::*;

/// Posts the WQE that `make` returns, and expects it to fail with nothing written.
#[track_caller]
fn refused(violation: Violation, syndrome: u8, make: impl Fn(&mut Rig) -> Vec<u8>) {
    for two_nics in [false, true] {
        let mut rig = Rig::with(Setup { two_nics, ..Setup::default() });
        rig.a.data.put(0, &pattern(64));
        let wqe = make(&mut rig);
        rig.a.post_raw(&wqe);
        assert_eq!((rig.run(), rig.a.outcomes()), (vec![violation], vec![syndrome]));
        assert_eq!(rig.b.data.get(0, 64), [0; 64]);
        assert_eq!(rig.nics[0].query_qp(rig.a.qpn).unwrap().1.state, State::Error);
    }
}

fn with_byte(mut wqe: Vec<u8>, at: usize, value: u8) -> Vec<u8> {
    wqe[at] = value;
    wqe
}

#[test]
fn the_control_segment_is_checked() {
    let cases = [
        (2, 1, WrongWqeCounter),
        (3, 0x0e, UnknownOpcode),
        (0, 1, ReservedBits),
        (7, 0x43, ReservedBits),
        (8, 1, ReservedBits),
        (10, 1, ReservedBits),
        (FLAGS, 0x09, ReservedBits),
        (31, 1, ReservedBits),
    ];
    for (at, value, violation) in cases {
        refused(violation, LOCAL_QP_OPERATION, |rig| with_byte(rig.small_write(), at, value));
    }
    let mut rig = Rig::new();
    rig.a.post_raw(&with_byte(rig.small_write(), 6, 0x77));
    assert_eq!(rig.run(), [WrongDoorbell, WrongQpNumber]);
}

#[test]
fn ds_is_checked() {
    for ds in [0, 1, 5] {
        refused(WrongDs, LOCAL_QP_OPERATION, |rig| with_byte(rig.small_write(), 7, ds));
    }
    refused(EmptySegment, LOCAL_LENGTH, |rig| with_byte(rig.small_write(), 7, 4));
    refused(WrongDs, LOCAL_QP_OPERATION, |rig| {
        with_byte(rig.a.wqe(SEND, &[inline(&[1; 13])]), 7, 2)
    });
    refused(WrongDs, LOCAL_QP_OPERATION, |rig| {
        rig.a.wqe(FETCH_ADD, &[rig.b.remote(0), operands(1, 0)])
    });
}

#[test]
fn data_segments_are_checked() {
    refused(EmptySegment, LOCAL_LENGTH, |rig| rig.a.wqe(SEND, &[rig.a.entry(0, 0)]));
    refused(WrongLength, LOCAL_LENGTH, |rig| rig.a.wqe(SEND, &[rig.a.entry(0, (1 << 30) + 1)]));
    refused(EmptySegment, LOCAL_LENGTH, |rig| {
        rig.a.wqe(SEND_IMM, &[rig.a.entry(0, 8), rig.a.entry(8, 0), rig.a.entry(8, 8)])
    });
    refused(TooManySegments, LOCAL_QP_OPERATION, |rig| {
        rig.a.wqe(SEND, &vec![rig.a.entry(0, 1); 31])
    });
    refused(MisplacedInline, LOCAL_QP_OPERATION, |rig| {
        rig.a.wqe(READ, &[rig.b.remote(0), inline(b"x")])
    });
    refused(WrongLength, LOCAL_LENGTH, |rig| {
        rig.a.wqe(FETCH_ADD, &[rig.b.remote(0), operands(1, 0), rig.a.entry(0, 4)])
    });
    refused(MisalignedAtomic, REMOTE_INVALID_REQUEST, |rig| {
        rig.a.wqe(FETCH_ADD, &[rig.b.remote(4), operands(1, 0), rig.a.entry(0, 8)])
    });
}

#[test]
fn local_keys_are_checked() {
    let write = |rig: &Rig, from| rig.a.wqe(WRITE, &[rig.b.remote(0), rig.a.entry(0, 8), from]);
    refused(UnknownKey, LOCAL_PROTECTION, |rig| write(rig, entry(rig.a.key.swap_bytes(), 0, 8)));
    refused(OutOfBounds, LOCAL_PROTECTION, |rig| write(rig, rig.a.entry(DATA - 7, 8)));
    refused(WrongProtectionDomain, LOCAL_PROTECTION, |rig| {
        let key = register(&mut rig.nics[0], rig.a.data, 2, ALL_ACCESS);
        write(rig, entry(key, 0, 8))
    });
    refused(AccessDenied, LOCAL_PROTECTION, |rig| {
        let key = register(&mut rig.nics[0], rig.a.data, 1, 0);
        rig.a.wqe(READ, &[rig.b.remote(0), entry(key, 0, 8)])
    });
}

#[test]
fn remote_keys_are_checked() {
    let write = |rig: &Rig, to| rig.a.wqe(WRITE, &[to, rig.a.entry(0, 8)]);
    refused(OutOfBounds, REMOTE_ACCESS, |rig| write(rig, rig.b.remote(DATA - 7)));
    refused(OutOfBounds, REMOTE_ACCESS, |rig| write(rig, with_byte(rig.b.remote(0), 6, 0x0f)));
    refused(WrongProtectionDomain, REMOTE_ACCESS, |rig| {
        let key = register(rig.nics.last_mut().unwrap(), rig.b.data, 2, ALL_ACCESS);
        write(rig, remote(key, 0))
    });
    refused(UnknownKey, REMOTE_ACCESS, |rig| {
        rig.nics.last_mut().unwrap().deregister(rig.b.key).unwrap();
        rig.small_write()
    });
}

#[test]
fn a_freed_key_goes_to_the_next_registration() {
    refused(WrongProtectionDomain, REMOTE_ACCESS, |rig| {
        let nic = rig.nics.last_mut().unwrap();
        nic.deregister(rig.b.key).unwrap();
        assert_eq!(register(nic, rig.b.data, 2, ALL_ACCESS), rig.b.key);
        rig.small_write()
    });
}

#[test]
fn each_operation_needs_its_right_on_memory_and_queue_pair() {
    let rights = [
        (WRITE, access::REMOTE_WRITE),
        (READ, access::REMOTE_READ),
        (FETCH_ADD, access::REMOTE_ATOMIC),
    ];
    for (opcode, right) in rights {
        let request = |rig: &Rig, key| {
            let operands = if opcode == FETCH_ADD { operands(1, 0) } else { vec![] };
            rig.a.wqe(opcode, &[remote(key, 0), operands, rig.a.entry(0, 8)])
        };
        refused(AccessDenied, REMOTE_ACCESS, |rig| {
            let key = register(rig.nics.last_mut().unwrap(), rig.b.data, 1, ALL_ACCESS & !right);
            request(rig, key)
        });
        refused(OperationDisabled, REMOTE_INVALID_REQUEST, |rig| {
            rig.modify(rig.b.qpn, |b| b.access &= !right);
            request(rig, rig.b.key)
        });
    }
    refused(ReadsNotNegotiated, LOCAL_QP_OPERATION, |rig| {
        rig.modify(rig.a.qpn, |a| a.max_rd_atomic = 0);
        rig.a.wqe(READ, &[rig.b.remote(0)])
    });
}

#[test]
fn receives_are_checked() {
    let cases = [
        (7, false, ReceiveTooShort, LOCAL_LENGTH, REMOTE_INVALID_REQUEST),
        (0, false, EmptySegment, LOCAL_PROTECTION, REMOTE_OPERATION),
        (8, true, UnknownKey, LOCAL_PROTECTION, REMOTE_OPERATION),
    ];
    for (len, wrong_key, violation, here, there) in cases {
        let mut rig = Rig::new();
        rig.b.post_receive(&[entry(if wrong_key { 9 } else { rig.b.key }, 0, len)]);
        rig.b.post_receive(&[rig.b.entry(0, 8)]);
        rig.a.post(SEND, &[inline(&[1; 8])]);
        assert_eq!(rig.run(), [violation]);
        assert_eq!((rig.a.outcomes(), rig.b.outcomes()), (vec![there], vec![here, FLUSHED]));
    }
}

#[test]
fn both_ends_must_describe_the_same_connection() {
    let changes: [(_, fn(&mut immring_mlx5_nic::Attributes)); 4] = [
        (WrongPsn, |b| b.receive_psn += 1),
        (WrongMtu, |b| b.path.mtu = 512),
        (WrongPath, |b| b.path.roce_v2 = true),
        (WrongPath, |b| b.path.gids = Some(([1; 16], [2; 16]))),
    ];
    for (violation, change) in changes {
        refused(violation, RETRIES_EXHAUSTED, |rig| {
            rig.modify(rig.a.qpn, |a| (a.retry_count, a.path.gids) = (0, Some(([1; 16], [2; 16]))));
            rig.modify(rig.b.qpn, change);
            rig.small_write()
        });
    }
}

#[test]
fn only_a_completion_frees_send_slots() {
    let mut rig = Rig::new();
    for _ in 0..BLOCKS {
        rig.a.post_raw(&with_byte(rig.small_write(), FLAGS, 0));
        rig.run_clean();
    }
    assert_eq!(rig.a.outcomes(), []);
    rig.a.post_raw(&rig.small_write());
    assert_eq!(rig.run(), [SendQueueOverrun]);
}

#[test]
fn the_send_record_only_advances_and_only_when_ready() {
    let mut rig = Rig::new();
    rig.a.post_raw(&with_byte(rig.small_write(), FLAGS, 0));
    rig.run_clean();
    rig.a.record.put(4, &[0; 4]);
    assert_eq!(rig.run(), [SendQueueOverrun]);

    rig.modify(rig.b.qpn, |b| b.state = State::ReadyToReceive);
    rig.b.post(NOP, &[]);
    assert_eq!(rig.run(), [SendBeforeReady]);
}

#[test]
fn the_receive_ring_cannot_be_overrun() {
    let mut rig = Rig::new();
    (0..RECEIVES).for_each(|_| rig.b.post_receive(&[]));
    rig.run_clean();
    rig.b.post_receive(&[]);
    assert_eq!(rig.run(), [ReceiveQueueOverrun]);
}

#[test]
fn the_consumer_index_record_decides_whether_a_queue_is_full() {
    let mut rig = Rig::new();
    for _ in 0..CQ_ENTRIES {
        rig.a.post(NOP, &[]);
        rig.run_clean();
    }
    assert_eq!(rig.a.poll().len(), CQ_ENTRIES as usize);
    rig.a.cq_record.put(0, &[0; 4]);
    rig.a.post(NOP, &[]);
    assert_eq!(rig.run(), [CqOverrun]);
    assert_eq!((rig.a.outcomes(), &rig.log.events[..]), (vec![], &[Event::CqError(rig.a.cqn)][..]));

    rig.b.cq_record.put(0, &[0, 0, 0, 1]);
    rig.b.post(NOP, &[]);
    assert_eq!(rig.run(), [ConsumerIndexAhead]);
}
