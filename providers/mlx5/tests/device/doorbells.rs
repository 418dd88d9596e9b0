//! What reaches the doorbell record and register, and in which order.

use immring_core::provider::{Flags, Imm, Padded, QueuePair, Source, Ticket};

use crate::bench::*;

/// Rings, and returns the register's two buffers, which it then clears.
fn ring(bench: &Bench, qp: &mut impl QueuePair) -> Vec<u8> {
    qp.ring().unwrap();
    let register = bench.memory.read(REGISTER, 512);
    bench.memory.write(REGISTER, &[0; 512]);
    register
}

fn register_with(offset: usize, bytes: &[u8]) -> Vec<u8> {
    let mut register = vec![0; 512];
    register[offset..][..bytes.len()].copy_from_slice(bytes);
    register
}

#[test]
fn blueflame_copies_a_lone_request_to_alternate_buffers() {
    let bench = Bench::new();
    let (mut qp, mut counter) = (bench.qp_at(0xfffd), 0xfffd_u16);
    // The second wraps in the ring, and fills the buffer.
    for (len, offset) in [(8, 0), (220, 256), (0, 0), (29, 256)] {
        let blocks = write_inline(&mut qp, len);
        let entry = bench.entry(counter, usize::from(blocks) * 64);
        assert_eq!(ring(&bench, &mut qp), register_with(offset, &entry));
        counter = counter.wrapping_add(blocks);
        assert_eq!(bench.memory.read(QP_RECORD + 4, 4), u32::from(counter).to_be_bytes());
    }
}

#[test]
fn writing_and_ringing_in_one_call_does_the_same_as_in_two() {
    let sources =
        (0..=40).map(|len| Source::Inline(payload(len))).chain([Source::Registered(LOCAL)]);
    for (from, earlier) in sources.flat_map(|from| [(from, 0), (from, 1)]) {
        let [two, one] = [false, true].map(|in_one| {
            let bench = Bench::new();
            let mut qp = bench.qp_at(0xffff);
            (0..earlier).for_each(|_| _ = write_inline(&mut qp, 8));
            let steps = bench.observe(|step, memory| (step, memory.read(0, SEND_RING + 64 * 64)));
            let (imm, flags) = (Imm::new(0x0102_0304), Flags::SIGNALLED);
            // SAFETY: no device executes it.
            unsafe {
                if in_one {
                    qp.write_and_ring(from, REMOTE, imm, flags).unwrap();
                } else {
                    qp.write(from, REMOTE, Some(imm), flags);
                }
            }
            qp.ring().unwrap();
            steps.take()
        });
        assert!(!one.is_empty() && one == two, "{from:?} behind {earlier}");
    }
}

#[test]
fn a_payload_in_parts_is_posted_as_it_would_be_whole_or_not_at_all() {
    let (imm, flags) = (Some(Imm::new(0x0102_0304)), Flags::SIGNALLED);
    let mut taken = [0; 2];
    // At the start of the ring, at its end, behind another request, and with a short buffer.
    for (counter, earlier, buffer) in [(0, 0, 256), (0xffff, 0, 256), (0, 1, 256), (0, 0, 64)] {
        let lengths = (0..=224).flat_map(|len| [(len, None), (len, Some(0xee))]);
        for ((len, trailer), rings) in lengths.flat_map(|it| [(it, false), (it, true)]) {
            let from = Padded { head: *b"the head", body: payload(len), trailer };
            let mut whole = [&from.head, from.body].concat();
            whole.resize(from.size() - usize::from(trailer.is_some()), 0);
            whole.extend(trailer);
            let [expected, got] = [false, true].map(|in_parts| {
                let bench = Bench::new();
                let mut qp = bench.qp(|qp| {
                    (qp.send_posted, qp.send_retired, qp.blueflame_bytes) =
                        (counter, counter, buffer);
                });
                (0..earlier).for_each(|_| _ = write_inline(&mut qp, 8));
                let steps =
                    bench.observe(|step, memory| (step, memory.read(0, SEND_RING + 64 * 64)));
                // SAFETY: no device executes it, and the ticket is that of the request.
                unsafe {
                    let posted = match rings {
                        true => in_parts && qp.write_padded_and_ring(from, REMOTE, imm, flags),
                        false => in_parts && qp.write_padded(from, REMOTE, flags),
                    };
                    if !posted {
                        qp.write(Source::Inline(&whole), REMOTE, imm.filter(|_| rings), flags);
                    }
                    taken[usize::from(rings)] +=
                        usize::from(posted && (counter, earlier, buffer) == (0, 0, 256));
                    qp.ring().unwrap();
                    assert_eq!(qp.retire(Ticket(counter + earlier)), 1 + earlier);
                }
                (steps.take(), qp.describe().send_retired)
            });
            assert!(got == expected, "{from:?} at {counter} behind {earlier}, rung: {rings}");
        }
    }
    // All that fit two blocks, or to be rung at once, with up to 192 bytes of body.
    assert_eq!(taken, [81 + 80, 193 + 193]);
}

#[test]
fn other_doorbells_are_the_first_word_of_the_last_request() {
    let bench = Bench::new();
    let mut qp = bench.qp_at(0);
    write_inline(&mut qp, 8);
    write_inline(&mut qp, 29);
    assert_eq!(ring(&bench, &mut qp), register_with(0, &hex("00000108 abcdef05")));
    write_inline(&mut qp, 221);
    assert_eq!(ring(&bench, &mut qp), register_with(256, &hex("00000308 abcdef11")));
    // SAFETY: no device executes it.
    unsafe { qp.send(Source::Inline(&[]), Flags::empty()) };
    assert_eq!(ring(&bench, &mut qp), register_with(0, &hex("0000080a abcdef01")));

    let mut qp = bench.qp(|qp| qp.blueflame_bytes = 0);
    for doorbell in ["00000008 abcdef03", "00000108 abcdef03"] {
        write_inline(&mut qp, 8);
        assert_eq!(ring(&bench, &mut qp), register_with(0, &hex(doorbell)));
    }
}

#[test]
fn barriers_separate_the_entry_the_record_and_the_register() {
    for blueflame_bytes in [0, 256] {
        let bench = Bench::new();
        let mut qp = bench.qp(|qp| qp.blueflame_bytes = blueflame_bytes);
        let written = bench.observe(|step, memory| {
            (step, [SEND_RING, QP_RECORD, REGISTER].map(|part| memory.read(part, 8) != [0; 8]))
        });
        write_inline(&mut qp, 8);
        qp.ring().unwrap();
        // There is nothing to ring for now.
        qp.ring().unwrap();
        let expected = [
            (Step::WriteBarrier, [true, false, false]),
            (Step::Flush, [true, true, false]),
            (Step::Flush, [true, true, true]),
        ];
        assert_eq!(written.take(), expected);
    }
}

#[test]
fn a_barrier_separates_a_receive_from_its_record() {
    let bench = Bench::new();
    let written = bench.observe(|step, memory| {
        (step, [RECV_RING + 8, QP_RECORD].map(|part| memory.read(part, 8) != [0; 8]))
    });
    // SAFETY: no device executes it.
    unsafe { bench.qp_at(0).post_recv(LOCAL) };
    assert_eq!(written.take(), [(Step::WriteBarrier, [true, false])]);
}

#[test]
fn the_protocols_barriers_and_stop_go_to_the_platform() {
    let bench = Bench::new();
    let (mut qp, steps) = (bench.qp_at(0), bench.observe(|step, _| step));
    qp.acquire_barrier();
    qp.release_barrier();
    write_inline(&mut qp, 8);
    qp.stop().unwrap();
    qp.stop().unwrap();
    qp.ring().unwrap();
    assert_eq!(steps.take(), [Step::ReadBarrier, Step::ReleaseBarrier, Step::Stop(0xab_cdef)]);
}
