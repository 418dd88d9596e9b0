//! Sending and receiving.

use std::io::{self, BufRead, Read, Write};
use std::time::{Duration, Instant};

use immring::{ErrorKind, Interest, Mode, Notify, Provider, Stream, Wait};

use crate::rig::Rig;
use crate::support::*;

everywhere!(
    streams_cross_intact_in_each_waking_mode,
    the_smallest_resources_suffice,
    polled_delivery_consumes_no_receive,
    committed_messages_leave_as_one_write,
    a_slot_can_be_shortened_or_abandoned,
    try_forms_would_block_and_queue_nothing,
    a_timeout_leaves_the_channel_usable,
    an_oversized_message_is_refused,
    held_messages_stay_intact_and_can_pin_the_ring,
    waiting_for_input_returns_room_behind_a_held_message,
    a_message_is_written_to_a_descriptor,
    a_stream_works_with_io_copy,
    a_stream_keeps_the_rest_of_a_message,
);

fn streams_cross_intact_in_each_waking_mode(rig: &Rig) {
    let automatic = if rig.is_iwarp() { Mode::Send } else { Mode::Imm };
    for (config, mode) in [
        (rig.config(), automatic),
        (rig.sleepy(), automatic),
        (rig.sleepy().notify(Notify::Send), Mode::Send),
        (rig.sleepy().provider(Provider::VERBS), automatic),
        (rig.config().wait(Wait::Spin), automatic),
    ] {
        let (a, b) = rig.pair(&config);
        assert_eq!((a.send_mode(), b.recv_mode()), (mode, mode));
        assert_eq!(a.peer_addr().map(|it| it.port()), b.local_addr().map(|it| it.port()));
        both(|| exchange(a, 60), || exchange(b, 60));
    }
}

fn the_smallest_resources_suffice(rig: &Rig) {
    let (a, b) =
        rig.pair(&rig.sleepy().ring_size(2048).max_message(1024).receives(3).send_depth(2));
    both(|| exchange(a, 40), || exchange(b, 40));
}

fn polled_delivery_consumes_no_receive(rig: &Rig) {
    let (a, b) = rig.pair(&rig.config().ring_size(32 << 10).notify(Notify::Poll));
    assert!(a.send_mode().is_polled() && b.recv_mode().is_polled());
    if let Rig::Sim(device) = rig {
        assert_eq!(b.recv_mode() == Mode::Trailer, device.in_order_placement);
    }
    // Several times round the ring, with payloads that look like markers and trailers.
    let message = |n| if n % 3 == 0 { vec![[0, 1, 0xff][n / 3 % 3]; n] } else { nth(n) };
    for (from, to) in [(&a, &b), (&b, &a)] {
        for burst in (0..400).step_by(20) {
            (burst..burst + 20).for_each(|n| from.send(&message(n)).unwrap());
            (burst..burst + 20).for_each(|n| assert_eq!(next(to), message(n)));
            assert!(done(to.try_recv()).is_none());
        }
        assert_eq!((to.stats().messages_received, to.stats().data_receives), (400, 0));
    }
    close_both(a, b);
}

fn committed_messages_leave_as_one_write(rig: &Rig) {
    let (a, b) = rig.pair(&rig.config());
    for n in 0..100 {
        let mut slot = a.reserve(nth(n).len()).unwrap();
        slot.copy_from_slice(&nth(n));
        slot.commit();
    }
    assert_eq!(a.stats().writes, 0);
    a.flush().unwrap();
    assert_eq!((a.stats().writes, a.stats().messages_sent), (1, 100));
    (0..100).for_each(|n| assert_eq!(next(&b), nth(n)));
}

fn a_slot_can_be_shortened_or_abandoned(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small());
    let mut abandoned = a.reserve(100).unwrap();
    abandoned.fill(9);
    assert_eq!(kind(a.try_reserve(1)), ErrorKind::Reserved);
    assert_eq!(kind(a.send(b"")), ErrorKind::Reserved);
    assert_eq!(kind(a.shutdown()), ErrorKind::Reserved);
    drop(abandoned);
    let mut slot = a.try_reserve(100).unwrap();
    slot[..5].copy_from_slice(b"short");
    slot.truncate(5);
    slot.commit();
    a.try_flush().unwrap();
    assert_eq!(next(&b), b"short");
    close_both(a, b);
}

fn try_forms_would_block_and_queue_nothing(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small());
    assert_eq!(kind(b.try_recv()), ErrorKind::WouldBlock);
    (0..4).for_each(|n| a.send(&pattern(n, 1000)).unwrap());
    assert_eq!(kind(a.try_send(&[0; 1000])), ErrorKind::WouldBlock);
    assert_eq!(kind(a.try_reserve(1000)), ErrorKind::WouldBlock);
    assert_eq!(kind(a.wait(Interest::WRITABLE, Some(MOMENT))), ErrorKind::TimedOut);
    for n in 0..4 {
        assert_eq!(eventually(|| done(b.try_recv())).unwrap().to_vec(), pattern(n, 1000));
    }
    assert_eq!(kind(b.try_recv()), ErrorKind::WouldBlock);
    assert_eq!(a.wait(Interest::all(), Some(PATIENCE)).unwrap(), Interest::WRITABLE);
    a.try_send(&pattern(4, 1000)).unwrap();
    assert_eq!(next(&b), pattern(4, 1000));
}

fn a_timeout_leaves_the_channel_usable(rig: &Rig) {
    for wait in [Wait::Sleep, Wait::Spin] {
        let (a, b) = rig.pair(&rig.small().wait(wait));
        (0..4).for_each(|n| a.send(&pattern(n, 1000)).unwrap());
        for timeout in [Duration::ZERO, MOMENT] {
            a.set_recv_timeout(Some(timeout));
            a.set_send_timeout(Some(timeout));
            let start = Instant::now();
            assert_eq!(kind(a.recv()), ErrorKind::TimedOut);
            assert_eq!(kind(a.send(&[0; 1000])), ErrorKind::TimedOut);
            assert_eq!(kind(a.reserve(1000)), ErrorKind::TimedOut);
            assert!(start.elapsed() >= 3 * timeout);
        }
        a.set_recv_timeout(Some(Duration::MAX));
        a.set_send_timeout(Some(PATIENCE));
        (0..4).for_each(|n| assert_eq!(next(&b), pattern(n, 1000)));
        assert_works(&b, &a);
    }
}

fn an_oversized_message_is_refused(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small().max_message(3000));
    let error = a.send(&[0; 3001]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TooLarge);
    assert!(error.to_string().contains("3000 bytes"), "{error}");
    assert_eq!(kind(a.try_send(&[0; 3001])), ErrorKind::TooLarge);
    for len in [3001, u32::MAX as usize + 9, usize::MAX] {
        assert_eq!(kind(a.reserve(len)), ErrorKind::TooLarge);
    }
    for n in 0..5 {
        a.send(&pattern(n, a.max_message())).unwrap();
        assert_eq!(next(&b), pattern(n, 3000));
        assert!(done(b.try_recv()).is_none());
    }
}

fn held_messages_stay_intact_and_can_pin_the_ring(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small());
    (0..4).for_each(|n| a.send(&pattern(n, 1000)).unwrap());
    let [first, second, third, fourth] = [(); 4].map(|()| b.recv().unwrap().unwrap());
    assert_eq!(kind(b.recv()), ErrorKind::Pinned);
    drop((fourth, second));
    assert_eq!(kind(b.recv()), ErrorKind::Pinned);
    assert_eq!(first.to_vec(), pattern(0, 1000));
    drop(first);
    b.flush().unwrap();
    (4..6).for_each(|n| a.send(&pattern(n, 1000)).unwrap());
    (4..6).for_each(|n| assert_eq!(next(&b), pattern(n, 1000)));
    assert_eq!(third.to_vec(), pattern(2, 1000));
}

/// What was freed is too little to go back by itself, yet the peer needs it.
fn waiting_for_input_returns_room_behind_a_held_message(rig: &Rig) {
    let (a, b) = rig.pair(&rig.sleepy().max_message(3000).receives(64));
    (0..2).for_each(|n| a.send(&pattern(n, 900)).unwrap());
    assert_eq!(next(&b), pattern(0, 900));
    let _held = b.recv().unwrap();
    let wait = || b.wait(Interest::READABLE, Some(PATIENCE)).unwrap();
    let _a = both(wait, move || a.send(&pattern(2, 3000)).map(|()| a).unwrap());
    assert_eq!(next(&b), pattern(2, 3000));
}

fn a_message_is_written_to_a_descriptor(rig: &Rig) {
    let (a, b) = rig.pair(&rig.config());
    let (sent, mut copied) = (pattern(1, 100_000), Vec::new());
    a.send(&sent).unwrap();
    let message = b.recv().unwrap().unwrap();
    let mut tail = [0; 8];
    assert_eq!((message.copy_to(99_997, &mut tail), &tail[..3]), (3, &sent[99_997..]));
    assert_eq!(message.copy_to(usize::MAX, &mut tail), 0);
    // The message is longer than the pipe holds.
    let (mut reader, writer) = io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    both(|| message.write_to(writer).unwrap(), || reader.read_to_end(&mut copied).unwrap());
    assert!(copied == sent);
}

fn a_stream_works_with_io_copy(rig: &Rig) {
    let (a, b) = rig.pair(&rig.config().ring_size(16 << 10));
    let (mut a, mut b) = (Stream::new(a), Stream::new(b));
    let (sent, mut copied) = (pattern(2, 200_003), Vec::new());
    let write = || {
        assert_eq!(io::copy(&mut &sent[..], &mut a).unwrap(), 200_003);
        a.flush().unwrap();
        a.close().unwrap();
    };
    both(write, || {
        io::copy(&mut b, &mut copied).unwrap();
        b.close().unwrap();
    });
    assert!(copied == sent);
}

fn a_stream_keeps_the_rest_of_a_message(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small());
    let mut b = Stream::new(b);
    for message in ["", "one", "", " line\nleft over"] {
        a.send(message.as_bytes()).unwrap();
    }
    let (mut start, mut line) = ([0; 2], String::new());
    assert_eq!(b.read(&mut []).unwrap(), 0);
    b.read_exact(&mut start).unwrap();
    b.read_line(&mut line).unwrap();
    assert_eq!((&start, &*line), (b"on", "e line\n"));
    assert_eq!(kind(b.close()), ErrorKind::Unread);
}

#[cfg(mlx5)]
mod on_model {
    use immring_core::handover::Description;
    use immring_mlx5::Queues;

    use crate::rig::Rig;

    #[test]
    #[ignore = "needs the mlx5 model: run `cargo xtask test`"]
    fn the_inline_limit_fills_a_blueflame_buffer_unless_it_is_set() {
        let rig = Rig::from_environment();
        for (config, limit) in [(rig.config(), 204), (rig.config().max_inline(92), 92)] {
            let (channel, _peer) = rig.pair(&config);
            let handover = channel.hand_over().unwrap();
            let description = Description::<Queues>::from_bytes(handover.description()).unwrap();
            assert_eq!(
                (description.link.max_inline, description.queues.qp.send_blocks),
                (limit, 512)
            );
        }
    }
}
