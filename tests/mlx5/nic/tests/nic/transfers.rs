//! Correct requests move the right bytes, within one NIC and between two.

use crate::rig::*;

fn both_wirings(setup: Setup) -> [Rig; 2] {
    [false, true].map(|two_nics| Rig::with(Setup { two_nics, ..setup }))
}

#[test]
fn a_send_is_gathered_and_scattered() {
    for mut rig in both_wirings(Setup::default()) {
        let message = pattern(300_000);
        rig.a.data.put(1000, &message[5..]);
        rig.b.post_receive(&[rig.b.entry(500_000, 70_001), rig.b.entry(0, 400_000)]);
        let (middle, rest) = (rig.a.entry(1000, 95), rig.a.entry(1095, 299_900));
        rig.a.post(SEND_IMM, &[inline(&message[..5]), middle, rest]);
        rig.run_clean();
        let landed = [rig.b.data.get(500_000, 70_001), rig.b.data.get(0, 230_000)].concat();
        assert!(landed == [&message[..], &[0]].concat());
        let received = &rig.b.poll()[0];
        assert_eq!((received.kind(), received.byte_count()), (3, 300_000));
        assert_eq!(rig.a.outcomes(), [0]);
    }
}

#[test]
fn completions_have_these_bytes() {
    let mut rig = Rig::new();
    rig.b.post_receive(&[]);
    rig.a.post(NOP, &[]);
    rig.a.post(WRITE_IMM, &[rig.b.remote(3), rig.a.entry(0, 0x102)]);
    rig.run_clean();
    let (sent, received) = (&rig.a.poll()[1], &rig.b.poll()[0]);
    assert_eq!(sent.bytes()[32..36], [0, 0x0a, 0x0b, 0x0c]);
    assert_eq!(sent.bytes()[56..], [0x09, 1, 2, 3, 0, 1, 0, 0x00]);
    assert_eq!(received.bytes()[36..48], [1, 2, 3, 4, 0, 0, 0, 0, 0, 0, 1, 2]);
    assert_eq!(received.bytes()[56..], [0, 1, 2, 4, 0, 0, 0, 0x10]);
}

#[test]
fn inline_data_follows_the_ring_and_its_counters_round() {
    let mut rig = Rig::new();
    let bytes = pattern(512);
    let mut blocks = 0;
    for round in 0.. {
        let (message, index) = (&bytes[round % 100..][..round % 400 + 1], rig.a.sent);
        rig.b.post_receive(&[]);
        rig.a.post(WRITE_IMM, &[rig.b.remote(0), inline(message)]);
        rig.run_clean();
        assert_eq!(rig.b.data.get(0, message.len()), message);
        assert_eq!((rig.a.poll()[0].counter(), rig.b.poll()[0].counter()), (index, round as u16));
        blocks += u32::from(rig.a.sent.wrapping_sub(index));
        if blocks > 70_000 {
            break;
        }
    }
}

#[test]
fn a_read_fills_its_entries() {
    for mut rig in both_wirings(Setup::default()) {
        let data = pattern(700_000);
        rig.b.data.put(7, &data);
        rig.a.post(READ, &[rig.b.remote(7), rig.a.entry(900_000, 33), rig.a.entry(0, 699_967)]);
        rig.run_clean();
        assert!([rig.a.data.get(900_000, 33), rig.a.data.get(0, 699_967)].concat() == data);
        assert_eq!(rig.a.poll()[0].byte_count(), 700_000);
    }
}

#[test]
fn atomics_return_what_was_there() {
    for mut rig in both_wirings(Setup::default()) {
        rig.b.data.put(8, &0xffu64.to_ne_bytes());
        rig.a.post(FETCH_ADD, &[rig.b.remote(8), operands(1, 0), rig.a.entry(0, 8)]);
        rig.a.post(COMPARE_SWAP, &[rig.b.remote(8), operands(5, 0xff), rig.a.entry(8, 8)]);
        rig.a.post(COMPARE_SWAP, &[rig.b.remote(8), operands(7, 0x100), rig.a.entry(16, 8)]);
        rig.run_clean();
        assert_eq!(rig.a.data.get(0, 24), [0xffu64, 0x100, 0x100].map(u64::to_ne_bytes).concat());
        assert_eq!(rig.b.data.get(8, 8), 7u64.to_ne_bytes());
    }
}

#[test]
fn empty_requests_need_no_key() {
    for mut rig in both_wirings(Setup::default()) {
        rig.b.post_receive(&[]);
        rig.a.post(READ, &[remote(0, 0)]);
        rig.a.post(WRITE, &[remote(0, 0)]);
        rig.a.post(SEND, &[]);
        rig.run_clean();
        assert_eq!((rig.a.outcomes(), rig.b.outcomes()), (vec![0; 3], vec![0]));
    }
}

#[test]
fn only_an_unfenced_request_overtakes_a_read() {
    let cases = [(false, 0, b"old"), (true, 0, b"new"), (true, 0x20, b"new"), (true, 0x80, b"old")];
    for (overtake_reads, fence, seen) in cases {
        for mut rig in both_wirings(Setup { overtake_reads, ..Setup::default() }) {
            rig.b.data.put(0, b"old");
            rig.a.post(READ, &[rig.b.remote(0), rig.a.entry(0, 3)]);
            let mut write = rig.a.wqe(WRITE, &[rig.b.remote(0), inline(b"new")]);
            write[FLAGS] |= fence;
            rig.a.post_raw(&write);
            rig.run_clean();
            assert_eq!(rig.a.data.get(0, 3), seen);
            assert_eq!(rig.a.poll().iter().map(Completion::counter).collect::<Vec<_>>(), [0, 1]);
        }
    }
}

#[test]
fn short_payloads_go_to_the_completion_instead() {
    let cases = [(false, 32, 4), (false, 33, 0), (true, 32, 4), (true, 64, 8), (true, 65, 0)];
    for (wide_cqes, len, format) in cases {
        let mut rig = Rig::with(Setup { scatter: true, wide_cqes, ..Setup::default() });
        let message = pattern(len);
        rig.b.data.put(200, &message);
        rig.b.post_receive(&[rig.b.entry(0, 100)]);
        rig.a.post(READ, &[rig.b.remote(200), rig.a.entry(0, len)]);
        rig.a.post(SEND, &[inline(&message[..9]), inline(&message[9..])]);
        rig.run_clean();
        for end in [&mut rig.a, &mut rig.b] {
            let (cqe, buffer) = (&end.poll()[0], end.data.get(0, len));
            assert_eq!(cqe.bytes()[63] & 0x0c, format);
            match format {
                0 => assert_eq!(buffer, message),
                4 => assert_eq!((&cqe.bytes()[..len], buffer), (&message[..], vec![0; len])),
                _ => assert_eq!((&cqe.0[..len], buffer), (&message[..], vec![0; len])),
            }
        }
    }
}

#[test]
fn a_dry_run_completes_without_touching_memory() {
    let mut rig = Rig::new();
    rig.nics[0].dry_run(rig.a.qpn).unwrap();
    rig.a.post(READ, &[remote(1, 0), entry(2, 0, 99)]);
    rig.a.post(WRITE, &[rig.b.remote(0), inline(b"x")]);
    rig.run_clean();
    assert_eq!((rig.a.outcomes(), rig.b.data.get(0, 1)), (vec![0, 0], vec![0]));
}
