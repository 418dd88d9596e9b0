#![allow(clippy::undocumented_unsafe_blocks, reason = "no device follows these addresses")]

use immring_core::provider::{
    Atomic, Fault, Flags, Imm, Local, QueuePair as _, Remote, Source, Ticket,
};
use immring_rxe::{BadDescription, QueuePair, QueuePairDescription, Ring};

use crate::kernel::{Calls, Memory, PRODUCER, entry};

const HERE: Local = Local { addr: 0x1111_2222_3333_4440, len: 8, key: 0x55 };
const THERE: Remote = Remote { addr: 0x6666_7777_8888_9990, key: 0xaa };

struct Kernel {
    send: Memory,
    recv: Memory,
    calls: Calls,
    start: u32,
}

impl Kernel {
    fn at(start: u32) -> Self {
        let (send, recv) = (Memory::new(4, 256, start), Memory::new(4, 64, start));
        Self { send, recv, calls: Calls::default(), start }
    }

    fn description(&self) -> QueuePairDescription {
        QueuePairDescription {
            send: self.send.ring(),
            recv: self.recv.ring(),
            id: 17,
            send_depth: 3,
            recv_depth: 3,
            max_inline: 48,
            posted: self.start,
            rung: self.start,
            finished: self.start,
            receives: self.start,
        }
    }

    fn open(&self) -> QueuePair<&Calls> {
        unsafe { QueuePair::new(self.description(), &self.calls) }.unwrap()
    }
}

/// Posts one request, and expects these bytes and an untouched remainder of the ring.
#[track_caller]
fn expect(bytes: &[u8], post: impl FnOnce(&mut QueuePair<&Calls>)) {
    let kernel = Kernel::at(0);
    post(&mut kernel.open());
    assert_eq!(kernel.send.get(384, bytes.len()), bytes);
    assert!(kernel.send.get(384 + bytes.len(), 1024 - bytes.len()).iter().all(|&b| b == 0xff));
}

/// The first request, addressed to `THERE` with the segment `HERE`.
fn addressed(words: &[(usize, u32)], longs: &[(usize, u64)]) -> Vec<u8> {
    let segment = [(184, 8), (188, 8), (196, 1), (216, 8), (220, HERE.key)];
    let addresses = [(0, 1), (24, THERE.addr), (152, THERE.addr), (208, HERE.addr)];
    entry(224, &[&segment, words].concat(), &[&addresses, longs].concat())
}

#[test]
fn write_and_read_are_laid_out() {
    let from = Source::Registered(HERE);
    let plain = addressed(&[(12, 0), (16, 1), (32, THERE.key)], &[]);
    expect(&plain, |qp| unsafe { qp.write(from, THERE, None, Flags::FENCE) });

    let mut noted = addressed(&[(12, 1), (16, 2), (32, THERE.key)], &[]);
    noted[20..24].copy_from_slice(&[0x89, 0xab, 0xcd, 0xef]);
    let imm = Some(Imm::new(0x89ab_cdef));
    expect(&noted, |qp| unsafe { qp.write(from, THERE, imm, Flags::SIGNALLED) });

    let read = addressed(&[(12, 4), (32, THERE.key)], &[]);
    expect(&read, |qp| unsafe { qp.read(THERE, HERE, Flags::empty()) });
}

#[test]
fn atomics_are_laid_out() {
    let add = addressed(&[(12, 6), (48, THERE.key)], &[(32, 7 << 40)]);
    expect(&add, |qp| unsafe { qp.atomic(Atomic::FetchAdd(7 << 40), THERE, HERE, Flags::empty()) });

    let swap = addressed(&[(12, 5), (16, 3), (48, THERE.key)], &[(32, 5), (40, 9)]);
    let operation = Atomic::CompareSwap { expected: 5, new: 9 };
    expect(&swap, |qp| unsafe { qp.atomic(operation, THERE, HERE, Flags::all()) });
}

#[test]
fn inline_bytes_follow_the_request() {
    for len in 1..=48 {
        let payload: Vec<u8> = (0..len as u8).collect();
        let mut bytes = entry(208, &[(12, 2), (16, 8), (184, len), (188, len)], &[(0, 1)]);
        bytes.extend(&payload);
        expect(&bytes, |qp| unsafe { qp.send(Source::Inline(&payload), Flags::empty()) });
    }
}

#[test]
fn an_empty_payload_has_no_segment() {
    for from in [Source::Inline(&[]), Source::Registered(Local { len: 0, ..HERE })] {
        expect(&entry(208, &[(12, 2)], &[(0, 1)]), |qp| unsafe { qp.send(from, Flags::empty()) });
    }
}

#[test]
fn receives_take_effect_at_once_across_the_wrap() {
    let kernel = Kernel::at(u32::MAX - 4);
    let mut qp = kernel.open();
    for len in 1..10 {
        unsafe { qp.post_recv(Local { len, ..HERE }) };
        let next = kernel.start.wrapping_add(len);
        let words = [(16, len), (20, len), (28, 1), (48, len), (52, HERE.key)];
        let slot = kernel.recv.slot(next.wrapping_sub(1));
        assert_eq!(kernel.recv.get(slot, 56), entry(56, &words, &[(0, u64::MAX), (40, HERE.addr)]));
        assert_eq!(kernel.recv.word(PRODUCER), next % 4);
    }
    assert_eq!(kernel.calls.count.get(), 0);
}

#[test]
fn batches_ring_once_and_retire_across_wraps_and_hand_overs() {
    let kernel = Kernel::at(u32::MAX - 7);
    let (mut qp, mut position) = (kernel.open(), kernel.start);
    for round in 0..12 {
        let batch = round % 3 + 1;
        for _ in 0..batch {
            unsafe { qp.send(Source::Inline(b"x"), Flags::SIGNALLED) };
        }
        assert_eq!(kernel.send.word(PRODUCER), position % 4, "published before the doorbell");
        let (description, calls) = qp.into_parts();
        qp = unsafe { QueuePair::new(description, calls) }.unwrap();

        assert_eq!((qp.ring(), qp.ring()), (Ok(()), Ok(())));
        position = position.wrapping_add(batch);
        assert_eq!(kernel.send.word(PRODUCER), position % 4);
        assert_eq!(kernel.calls.count.get(), round + 1);

        let id = kernel.send.get(kernel.send.slot(position.wrapping_sub(1)), 8);
        let ticket = Ticket(u64::from_ne_bytes(id.try_into().unwrap()) as u32);
        assert_eq!(unsafe { qp.retire(ticket) }, batch);
    }
}

#[test]
fn failed_calls_are_made_again_and_none_follows_a_stop() {
    let kernel = Kernel::at(0);
    let mut qp = kernel.open();
    unsafe { qp.send(Source::Inline(b"x"), Flags::empty()) };
    kernel.calls.fail_next.set(Some(22));
    assert_eq!((qp.ring(), qp.ring()), (Err(Fault::Doorbell(22)), Ok(())));

    unsafe { qp.send(Source::Inline(b"x"), Flags::empty()) };
    kernel.calls.fail_next.set(Some(13));
    assert_eq!((qp.stop(), qp.stop()), (Err(Fault::Stop(13)), Ok(())));
    assert_eq!((qp.stop(), qp.ring()), (Ok(()), Ok(())));
    assert_eq!(kernel.calls.count.get(), 4);
}

#[test]
fn impossible_descriptions_are_refused() {
    let kernel = Kernel::at(0);
    let refusal = |spoil: fn(&mut QueuePairDescription)| {
        let mut description = kernel.description();
        spoil(&mut description);
        unsafe { QueuePair::new(description, ()) }.unwrap_err()
    };
    assert_eq!(refusal(|d| d.send.header = std::ptr::null_mut()), BadDescription::Address);
    assert_eq!(refusal(|d| d.recv.header = d.recv.header.wrapping_add(4)), BadDescription::Address);
    assert_eq!(refusal(|d| d.send.slots = 6), BadDescription::SlotCount);
    assert_eq!(refusal(|d| d.recv = Ring { slots: 0, ..d.recv }), BadDescription::SlotCount);
    assert_eq!(refusal(|d| d.send.slot_size = 384), BadDescription::SlotSize);
    assert_eq!(refusal(|d| d.recv.slot_size = 32), BadDescription::SlotSize);
    assert_eq!(refusal(|d| d.max_inline = 49), BadDescription::SlotSize);
    assert_eq!(refusal(|d| d.send_depth = 4), BadDescription::Depth);
    assert_eq!(refusal(|d| d.recv_depth = 4), BadDescription::Depth);
    assert_eq!(refusal(|d| d.finished = 1), BadDescription::Counters);
}
