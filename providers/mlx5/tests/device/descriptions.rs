//! Refusing bad descriptions, and handing live queues over.

use immring_core::provider::{Capabilities, CompletionQueue, Limits, QueuePair, Ticket};
use immring_mlx5::DescriptionError::{self, *};
use immring_mlx5::{
    CompletionQueueDescription, Field, Mlx5CompletionQueue, Mlx5QueuePair, QueuePairDescription,
};

use crate::bench::*;

type Case<Description> = (fn(&mut Description), DescriptionError);

#[test]
fn a_bad_queue_pair_is_refused_by_field() {
    let cases: &[Case<QueuePairDescription>] = &[
        (|qp| qp.send_ring = 0, Null(Field::SendRing)),
        (|qp| qp.send_ring += 32, Misaligned(Field::SendRing)),
        (|qp| qp.send_ring = u64::MAX - 63, OutOfRange(Field::SendRing)),
        (|qp| qp.recv_ring += 8, Misaligned(Field::RecvRing)),
        (|qp| qp.record += 2, Misaligned(Field::Record)),
        (|qp| qp.register += 256, Misaligned(Field::Register)),
        (|qp| qp.number = 1 << 24, OutOfRange(Field::Number)),
        (|qp| qp.send_blocks = 0, NotPowerOfTwo(Field::SendBlocks)),
        (|qp| qp.send_blocks = 1 << 16, OutOfRange(Field::SendBlocks)),
        (|qp| qp.send_depth = 0, OutOfRange(Field::SendDepth)),
        (|qp| qp.send_depth = 5, OutOfRange(Field::SendDepth)),
        (|qp| qp.send_depth = (1 << 28) + 1, OutOfRange(Field::SendDepth)),
        (|qp| (qp.send_depth, qp.max_inline) = (64, 29), OutOfRange(Field::SendDepth)),
        (|qp| qp.max_inline = 973, OutOfRange(Field::MaxInline)),
        (|qp| qp.recv_entries = 3, NotPowerOfTwo(Field::RecvEntries)),
        (|qp| qp.recv_entry_bytes = 32, OutOfRange(Field::RecvEntryBytes)),
        (|qp| qp.blueflame_bytes = 32, OutOfRange(Field::BlueflameBytes)),
        (|qp| qp.blueflame_bytes = 192, NotPowerOfTwo(Field::BlueflameBytes)),
        (|qp| qp.blueflame_offset = 64, OutOfRange(Field::BlueflameOffset)),
        (|qp| qp.capabilities = 1 << 31, OutOfRange(Field::Capabilities)),
        (|qp| qp.send_posted = 1 << 16, OutOfRange(Field::SendPosted)),
        (|qp| qp.send_posted = 65, OutOfRange(Field::SendRetired)),
        (|qp| qp.recv_posted = 1 << 16, OutOfRange(Field::RecvPosted)),
    ];
    let bench = Bench::new();
    for (change, error) in cases {
        let mut description = bench.qp_description();
        change(&mut description);
        // SAFETY: attaching touches nothing, and the result is not used.
        let result = unsafe { Mlx5QueuePair::attach(&description, bench.clone()) };
        assert_eq!(result.err(), Some(*error));
    }
}

#[test]
fn a_bad_completion_queue_is_refused_by_field() {
    let cases: &[Case<CompletionQueueDescription>] = &[
        (|cq| cq.ring += 8, Misaligned(Field::Ring)),
        (|cq| cq.record = 0, Null(Field::Record)),
        (|cq| cq.register += 4, Misaligned(Field::Register)),
        (|cq| cq.number = 1 << 24, OutOfRange(Field::Number)),
        (|cq| cq.entries = 6, NotPowerOfTwo(Field::Entries)),
        (|cq| cq.entries = 1 << 24, OutOfRange(Field::Entries)),
        (|cq| cq.entry_bytes = 32, OutOfRange(Field::EntryBytes)),
        (|cq| cq.events = 4, OutOfRange(Field::Events)),
        (|cq| cq.reserved = 1, OutOfRange(Field::Reserved)),
    ];
    let bench = Bench::new();
    for (change, error) in cases {
        let mut description = bench.cq_description();
        change(&mut description);
        // SAFETY: attaching touches nothing, and the result is not used.
        let result = unsafe { Mlx5CompletionQueue::attach(&description, bench.clone()) };
        assert_eq!(result.err(), Some(*error));
    }
}

#[test]
fn a_queue_pair_is_handed_over_with_work_unfinished() {
    let bench = Bench::new();
    let mut host = bench.qp_at(0xffff);
    write_inline(&mut host, 100);
    // SAFETY: no device executes it.
    unsafe { host.post_recv(LOCAL) };

    let description = host.describe();
    let expected = QueuePairDescription {
        send_posted: 2,
        send_retired: 0xffff,
        recv_posted: 1,
        blueflame_offset: 256,
        ..bench.qp_description()
    };
    assert_eq!(description, expected);
    assert_eq!(bench.memory.read(QP_RECORD, 8), hex("00000001 00000002"));

    let mut firmware = bench.qp(|qp| *qp = description);
    assert_eq!(firmware.describe(), description);
    assert_eq!(firmware.limits(), Limits::new(4, 4, 972, Capabilities::from_bits_retain(7)));
    write_inline(&mut firmware, 8);
    firmware.ring().unwrap();
    assert_eq!(bench.memory.read(REGISTER + 256, 8), hex("00000208 abcdef03"));
    // SAFETY: this is what the device would report.
    assert_eq!(unsafe { firmware.retire(Ticket(2)) }, 2);
}

#[test]
fn a_completion_queue_describes_its_progress() {
    let bench = Bench::new();
    let mut cq = bench.cq(|cq| cq.entry_bytes = 128);
    bench.memory.write(CQ_RING + 127, &[0]);
    cq.poll().unwrap();
    cq.event_received();
    let fresh = CompletionQueueDescription { entry_bytes: 128, ..bench.cq_description() };
    assert_eq!(cq.describe(), CompletionQueueDescription { consumed: 1, events: 1, ..fresh });
}

#[test]
fn descriptions_and_state_keep_their_sizes() {
    assert_eq!(size_of::<QueuePairDescription>(), 80);
    assert_eq!(size_of::<CompletionQueueDescription>(), 48);
    assert!(size_of::<Mlx5QueuePair<()>>() + size_of::<Mlx5CompletionQueue<()>>() <= 128);
}
