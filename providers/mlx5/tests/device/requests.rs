//! The bytes of requests and receives, and the counting of finished requests.

use std::collections::VecDeque;

use immring_core::provider::{
    Atomic, Direction, Flags, Imm, Local, Page, QueuePair, Source, Ticket,
};
use immring_mlx5::Mlx5QueuePair;

use crate::bench::*;

const REMOTE_SEGMENT: &str = "1122334455667788 a1a2a3a4 00000000";
const DATA_SEGMENT: &str = "00001234 b1b2b3b4 0102030405060708";

/// Checks that `post` writes these bytes at counter 0x1234, and no others.
#[track_caller]
fn assert_posts(segments: &[&str], post: impl FnOnce(&mut Mlx5QueuePair<Bench>)) {
    let bench = Bench::new();
    bench.memory.write(SEND_RING, &[0xee; 4096]);
    post(&mut bench.qp_at(0x1234));
    let mut expected = hex(&segments.concat());
    expected.resize(4096, 0xee);
    assert_eq!(bench.entry(0x1234, 4096), expected);
}

#[test]
fn each_opcode_has_its_literal_bytes() {
    let (none, imm) = (Flags::empty(), Some(Imm::new(0xc1c2_c3c4)));
    let (registered, word) = (Source::Registered(LOCAL), Local { len: 8, ..LOCAL });
    let word_segment = "00000008 b1b2b3b4 0102030405060708";
    // SAFETY: no device executes these.
    unsafe {
        assert_posts(&["0012340a abcdef02 00000008 00000000", DATA_SEGMENT], |qp| {
            qp.send(registered, Flags::SIGNALLED)
        });
        assert_posts(
            &["0012340a abcdef02 00000080 00000000", "8000000c 696d6d72696e6721 31323334"],
            |qp| qp.send(Source::Inline(b"immring!1234"), Flags::FENCE),
        );
        assert_posts(
            &["00123408 abcdef03 00000000 00000000", REMOTE_SEGMENT, DATA_SEGMENT],
            |qp| qp.write(registered, REMOTE, None, none),
        );
        let inline = "8000000c 696d6d72696e6721 31323334";
        assert_posts(&["00123409 abcdef03 00000088 c1c2c3c4", REMOTE_SEGMENT, inline], |qp| {
            qp.write(Source::Inline(b"immring!1234"), REMOTE, imm, Flags::all())
        });
        assert_posts(
            &["00123410 abcdef03 00000008 00000000", REMOTE_SEGMENT, DATA_SEGMENT],
            |qp| qp.read(REMOTE, LOCAL, Flags::SIGNALLED),
        );
        let (control, swap) =
            ("00123411 abcdef04 00000000 00000000", "0000000000000304 0000000000000102");
        assert_posts(&[control, REMOTE_SEGMENT, swap, word_segment], |qp| {
            qp.atomic(Atomic::CompareSwap { expected: 0x102, new: 0x304 }, REMOTE, word, none)
        });
        let (control, add) =
            ("00123412 abcdef04 00000000 00000000", "0000000000000506 0000000000000000");
        assert_posts(&[control, REMOTE_SEGMENT, add, word_segment], |qp| {
            qp.atomic(Atomic::FetchAdd(0x506), REMOTE, word, none)
        });
    }
}

#[test]
fn an_empty_payload_has_no_segment() {
    let (none, nothing) = (Flags::empty(), Local { len: 0, ..LOCAL });
    // SAFETY: no device executes these.
    unsafe {
        for empty in [Source::Inline(&[]), Source::Registered(nothing)] {
            assert_posts(&["0012340a abcdef01 00000000 00000000"], |qp| qp.send(empty, none));
            assert_posts(&["00123408 abcdef02 00000000 00000000", REMOTE_SEGMENT], |qp| {
                qp.write(empty, REMOTE, None, none)
            });
        }
        assert_posts(&["00123410 abcdef02 00000000 00000000", REMOTE_SEGMENT], |qp| {
            qp.read(REMOTE, nothing, none)
        });
    }
}

#[test]
fn inline_payload_of_every_length_crosses_the_end_of_the_ring() {
    let bench = Bench::new();
    for (len, head) in (1..=972).flat_map(|len| [(len, 16), (len, 32)]) {
        let counter = 0xffff - len as u16 % 3;
        bench.memory.write(SEND_RING, &[0xee; 4096]);
        let mut qp = bench.qp_at(counter);
        if head == 16 {
            // SAFETY: no device executes it.
            unsafe { qp.send(Source::Inline(payload(len)), Flags::empty()) };
        } else {
            write_inline(&mut qp, len);
        }

        let (entry, end) = (bench.entry(counter, 4096), (head + 4 + len).next_multiple_of(16));
        assert_eq!(usize::from(entry[7]) * 16, end, "{len} bytes");
        assert_eq!(entry[head..][..4], (0x8000_0000 | len as u32).to_be_bytes());
        assert_eq!(entry[head + 4..][..len], *payload(len));
        assert!(entry[end..] == [0xee; 4096][end..], "{len} bytes overran");
        let posted = counter.wrapping_add(end.div_ceil(64) as u16);
        assert_eq!(qp.describe().send_posted, posted.into());
    }
}

#[test]
fn a_run_of_pages_is_posted_as_its_requests_would_be_singly() {
    let page = |nth: u32| Page {
        local_addr: LOCAL.addr + u64::from(nth) * 0x1_0001,
        offset: u64::from(nth) << 30,
        len: LOCAL.len + nth,
        local_key: LOCAL.key - nth,
    };
    let pages = [0, 1, 2, 3].map(page);
    for (direction, count) in [(Direction::Write, 4), (Direction::Read, 4), (Direction::Read, 0)] {
        let [run, singly] = [true, false].map(|as_run| {
            let bench = Bench::new();
            let mut qp = bench.qp_at(0xfffe);
            let (pages, none) = (&pages[..count], Flags::empty());
            // SAFETY: no device executes these.
            unsafe {
                if as_run {
                    qp.post_pages(direction, REMOTE, pages);
                }
                for page in pages.iter().filter(|_| !as_run) {
                    let (local, remote) = (page.local(), REMOTE.offset(page.offset));
                    match direction {
                        Direction::Write => qp.write(Source::Registered(local), remote, None, none),
                        Direction::Read => qp.read(remote, local, none),
                    }
                }
            }
            (qp.describe().send_posted, bench.memory.read(0, SEND_RING + 4096))
        });
        assert_eq!(run, singly);
    }
}

#[test]
fn receives_fill_their_ring_across_the_counter_wrap() {
    let bench = Bench::new();
    let mut qp = bench.qp(|qp| qp.recv_posted = 0xfffe);
    for (len, record) in [(1, "0000ffff"), (2, "00000000"), (3, "00000001"), (4, "00000002")] {
        // SAFETY: no device executes it.
        unsafe { qp.post_recv(Local { len, ..LOCAL }) };
        assert_eq!(bench.memory.read(QP_RECORD, 8), hex(&format!("{record} 00000000")));
    }
    let ring = [3, 4, 1, 2].map(|len| format!("{len:08x} b1b2b3b4 0102030405060708"));
    assert_eq!(bench.memory.read(RECV_RING, 64), hex(&ring.concat()));
}

#[test]
fn a_full_queue_retires_by_requests_across_counter_wraps() {
    // Runs of one-block entries, which take the shortcut, between runs of longer ones.
    let lengths = [8, 0, 28, 24, 16, 1, 8, 8, 972, 972, 972, 972, 29, 8, 92, 93, 400];
    let bench = Bench::new();
    let (mut qp, mut counter) = (bench.qp_at(0xfff0), 0xfff0_u16);
    let (mut lengths, mut unfinished) = (lengths.into_iter().cycle(), VecDeque::new());
    for finished in [1, 4, 2, 3, 1].into_iter().cycle().take(15_000) {
        while unfinished.len() < 4 {
            unfinished.push_back(counter);
            counter = counter.wrapping_add(write_inline(&mut qp, lengths.next().unwrap()));
        }
        let last = unfinished.drain(..finished).next_back().unwrap();
        // SAFETY: this is what the device would report.
        assert_eq!(unsafe { qp.retire(Ticket(last.into())) }, finished as u32);
    }
}

#[test]
fn a_counter_that_starts_no_unfinished_request_retires_nothing() {
    let bench = Bench::new();
    let mut qp = bench.qp_at(10);
    write_inline(&mut qp, 100);
    write_inline(&mut qp, 8);
    for (counter, requests) in [(9, 0), (14, 0), (11, 0), (12, 0), (13, 2), (13, 0)] {
        // SAFETY: this provider bears wrong tickets, and no memory depends on the answer.
        assert_eq!(unsafe { qp.retire(Ticket(counter)) }, requests, "counter {counter}");
    }
}

#[test]
fn runs_of_equal_entries_are_counted_exactly_on_every_lap() {
    let bench = Bench::new();
    let (mut qp, mut counter) = (bench.qp_at(0), 0_u16);
    let mut round = |lens: &[usize]| {
        let mut last = counter;
        for &len in lens {
            (last, counter) = (counter, counter.wrapping_add(write_inline(&mut qp, len)));
        }
        // SAFETY: both name a block of the newest entry, and the first counts only if it starts it.
        unsafe {
            if counter.wrapping_sub(last) > 1 {
                assert_eq!(qp.retire(Ticket(last.wrapping_add(1).into())), 0, "{lens:?}");
            }
            assert_eq!(qp.retire(Ticket(last.into())) as usize, lens.len(), "{lens:?} to {last}");
        }
    };
    for lens in [[72; 4], [72; 4], [150; 4], [72, 150, 72, 72], [72, 8, 8, 72], [72, 72, 8, 8]] {
        round(&lens);
    }
    // The counter comes round to that run again, over entries of one block.
    round(&[72; 4]);
    (0..0x4001).for_each(|_| round(&[8; 4]));
}
