//! Literal frames in both directions, whole and cut at every byte.

use immring_core::Role;
use immring_core::provider::{Atomic, Event, Flags, Imm, QueuePair, Remote, Source, Ticket};

use crate::frames::{SINK, atomic, hex, read, sealed, send, split, tagged, untagged, write};
use crate::rig::{Lone, pattern};

const FAR: Remote = Remote { addr: 0x1122_3344_5566_7788, key: 0xaabb_ccdd };

/// Posts one request of each kind, and returns the frames that they should become.
fn post_each_kind(end: &mut Lone) -> Vec<Vec<u8>> {
    let (hello, sink) = (Source::Registered(end.put(0, b"hello")), end.local(8, 8));
    let swap = Atomic::CompareSwap { expected: 0x0e, new: 0x0f };
    // SAFETY: the queue has room, and the memory is the end's own.
    unsafe {
        end.queue.send(hello, Flags::empty());
        end.queue.write(hello, FAR, Some(Imm::new(0x0102_0304)), Flags::empty());
        end.queue.read(FAR, sink, Flags::empty());
        end.queue.atomic(Atomic::FetchAdd(5), FAR, sink, Flags::empty());
        end.queue.atomic(swap, FAR, sink, Flags::SIGNALLED);
    }
    let (far, sink) = ("aabbccdd 1122334455667788", format!("00000001 {:016x}", sink.addr));
    [
        "0017 4143 00000000 00000000 00000001 00000000 68656c6c6f 000000 00000000".into(),
        format!("0013 c140 {far} 68656c6c6f 000000 00000000"),
        "001a 4148 00000000 00000000 00000002 00000000 01020304 00000000 00000000".into(),
        format!("002e 4141 00000000 00000001 00000001 00000000 {sink} 00000008 {far} 00000000"),
        format!(
            "0046 414a 00000000 00000001 00000002 00000000 00000000 00000003 {far}
             0000000000000005 0000000000000000 0000000000000000 ffffffffffffffff 00000000"
        ),
        format!(
            "0046 414a 00000000 00000001 00000003 00000000 00000002 00000004 {far}
             000000000000000f ffffffffffffffff 000000000000000e ffffffffffffffff 00000000"
        ),
    ]
    .map(|text| hex(&text))
    .into()
}

fn stream(frames: Vec<Vec<u8>>, crc: bool) -> Vec<u8> {
    frames.into_iter().flat_map(|frame| if crc { sealed(frame) } else { frame }).collect()
}

#[test]
fn the_tests_own_crc_has_the_check_value() {
    assert_eq!(sealed(b"123456789....".to_vec())[9..], 0xe306_9283_u32.to_le_bytes());
}

#[test]
fn requests_are_these_bytes_wherever_the_stream_fills() {
    for crc in [false, true] {
        for room in 1..=300 {
            let mut end = Lone::opened(Role::Connector, crc);
            let expected = stream(post_each_kind(&mut end), crc);
            end.output.borrow_mut().capacity = room;
            let mut said = Vec::new();
            while said.len() < expected.len() {
                end.queue.ring().unwrap();
                said.extend(end.said());
            }
            assert_eq!(said, expected, "with room for {room} bytes");
        }
    }
}

#[test]
fn every_message_is_understood_wherever_it_is_cut() {
    for crc in [false, true] {
        let (mut cut, mut len) = (0, 1);
        while cut < len {
            let mut end = Lone::opened(Role::Connector, crc);
            post_each_kind(&mut end);
            end.queue.ring().unwrap();
            end.said();
            [100, 120, 140].into_iter().for_each(|at| end.post_recv(at, 10));
            end.put(200, &40_u64.to_ne_bytes());
            let frames = vec![
                tagged(0x8140, end.remote(51), b"wri"),
                untagged(0x0145, [0, 1, 0], b"sen"),
                write(end.remote(54), b"tten"),
                untagged(0x4145, [0, 1, 3], b"t"),
                untagged(0x4149, [0, 2, 0], &hex("0a0b0c0d 01020304")),
                send(3, b""),
                read(1, end.remote(51), 7),
                atomic(2, 0, end.remote(200), [2, 0, 0, !0]),
                tagged(0x8142, end.remote(8), b"ans"),
                tagged(0xc142, end.remote(11), b"wered"),
                untagged(0x414b, [3, 1, 0], &hex("00000003 0000000000000001")),
                untagged(0x414b, [3, 2, 0], &hex("00000004 0102030405060708")),
            ];
            let bytes = stream(frames, crc);
            // A cut at 0 stands for cuts at every byte at once.
            match cut {
                0 => bytes.chunks(1).for_each(|byte| end.hear(byte)),
                _ => [&bytes[..cut], &bytes[cut..]].into_iter().for_each(|part| end.hear(part)),
            }
            let imm = Event::Immediate(Imm::new(0x0a0b_0c0d));
            let events = [Event::Finished(Ticket(5)), Event::Received(4), imm, Event::Received(0)];
            assert_eq!(end.events(), events, "cut at {cut}");
            assert_eq!(end.get(50, 9), b"\0written\0");
            assert_eq!(end.get(100, 5), b"sent\0");
            assert_eq!(end.get(8, 8), 0x0102_0304_0506_0708_u64.to_ne_bytes());
            assert_eq!(end.get(200, 8), 42_u64.to_ne_bytes());
            let responses = vec![
                hex("0015 c142 00000051 0000000000005000 7772697474656e 00 00000000"),
                hex(
                    "001e 414b 00000000 00000003 00000001 00000000 0000004d 0000000000000028 00000000",
                ),
            ];
            assert_eq!(end.said(), stream(responses, crc));
            (cut, len) = (cut + 1, bytes.len());
        }
    }
}

#[test]
fn a_long_message_is_cut_into_the_longest_segments_allowed() {
    let end = Lone::opened(Role::Acceptor, false);
    let bytes = pattern(65_536);
    end.put(0, &bytes);
    end.hear(&read(1, end.remote(0), 65_536));
    let (first, rest) = bytes.split_at(64_768 - 14);
    let expected = [tagged(0x8142, SINK, first), tagged(0xc142, SINK.offset(64_754), rest)];
    assert!(split(&end.said()) == expected);
}

#[test]
fn the_longest_frame_is_taken() {
    for crc in [false, true] {
        let end = Lone::opened(Role::Acceptor, crc);
        let bytes = pattern(65_535 - 14);
        end.hear(&sealed(write(end.remote(0), &bytes)));
        assert!(end.failure().is_none() && end.get(0, bytes.len()) == bytes);
    }
}

#[test]
fn atomics_honour_their_masks() {
    let end = Lone::opened(Role::Acceptor, false);
    end.put(0, &0x01ff_01ff_u64.to_ne_bytes());
    let steps = [
        // The carry out of bit 7 is dropped, and that out of bit 23 is not.
        (0, [0x0001_0001, 0x80, 0, !0], 0x0200_0100_u64),
        (2, [!0, 0xff, 0x0300, 0xff00], 0x0200_0100),
        (2, [!0, 0xff, 0x7777_0177, 0xff00], 0x0200_01ff),
    ];
    for (number, (operation, operands, expected)) in (1..).zip(steps) {
        end.hear(&atomic(number, operation, end.remote(0), operands));
        assert_eq!(end.get(0, 8), expected.to_ne_bytes(), "step {number}");
    }
}

#[test]
fn a_terminate_quotes_the_offending_headers() {
    let end = Lone::opened(Role::Acceptor, false);
    end.hear(&write(FAR, b"x"));
    let start = "4147 00000000 00000002 00000001 00000000";
    let quote = "000f c140 aabbccdd 1122334455667788";
    assert_eq!(end.said(), hex(&format!("0026 {start} 1100 c000 {quote} 00000000")));

    let end = Lone::opened(Role::Acceptor, false);
    let request = read(1, FAR, 1);
    end.hear(&request);
    assert_eq!(
        end.said(),
        [&hex(&format!("0046 {start} 0100 e000")), &request[..48], &[0; 4]].concat()
    );
}
