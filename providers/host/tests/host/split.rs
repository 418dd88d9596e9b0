//! The halves of a channel, on threads of their own.

use std::io::{self, Read};
use std::thread;

use immring::{Channel, Config, ErrorKind, Notify, Stream};

use crate::closing::assert_cut;
use crate::rig::Rig;
use crate::support::*;

everywhere!(
    four_threads_stream_both_ways,
    four_threads_stream_in_polled_mode,
    a_split_stream_echoes_with_io_copy,
    messages_and_slots_end_on_other_threads,
    the_halves_time_out_separately,
    closing_waits_for_the_receiver_to_let_go,
    dropping_the_sender_cuts_the_channel,
    a_cut_wakes_both_halves,
);

fn four_threads_stream_both_ways(rig: &Rig) {
    stream_on_four_threads(rig, &rig.sleepy());
}

fn four_threads_stream_in_polled_mode(rig: &Rig) {
    stream_on_four_threads(rig, &rig.config().notify(Notify::Poll));
}

fn stream_on_four_threads(rig: &Rig, config: &Config) {
    let count = if matches!(rig, Rig::Sim(_)) { 3000 } else { 150 };
    let run = |channel: Channel| {
        let (sender, receiver) = channel.split();
        let send = move || {
            for n in 0..count {
                if n % 3 == 0 {
                    let mut slot = promptly(|| sender.reserve(nth(n).len())).unwrap();
                    slot.copy_from_slice(&nth(n));
                    slot.commit();
                } else {
                    promptly(|| sender.send(&nth(n))).unwrap();
                }
            }
            promptly(|| sender.close()).unwrap();
        };
        both(send, move || {
            for n in 0..count {
                assert_eq!(promptly(|| receiver.recv()).unwrap().unwrap().to_vec(), nth(n));
            }
            assert!(receiver.recv().unwrap().is_none());
            promptly(|| receiver.close()).unwrap();
        });
    };
    let (a, b) = rig.pair(config);
    both(|| run(a), || run(b));
}

fn a_split_stream_echoes_with_io_copy(rig: &Rig) {
    let (client, server) = rig.pair(&rig.sleepy().ring_size(16 << 10));
    let (sent, mut echoed) = (pattern(3, 150_001), Vec::new());
    let echo = move || {
        let (mut writer, mut reader) = Stream::new(server).split();
        io::copy(&mut reader, &mut writer).unwrap();
        writer.close().unwrap();
    };
    let (mut writer, mut reader) = Stream::new(client).split();
    let write = || {
        io::copy(&mut &sent[..], &mut writer).unwrap();
        writer.shutdown().unwrap();
    };
    let read = || {
        reader.read_to_end(&mut echoed).unwrap();
        reader.close().unwrap();
    };
    both(|| both(write, read), echo);
    assert!(echoed == sent);
}

fn messages_and_slots_end_on_other_threads(rig: &Rig) {
    let (a, b) = rig.pair(&rig.config());
    let (sender, receiver) = b.split();
    (0..20).for_each(|n| a.send(&nth(n)).unwrap());
    for n in (0..20).step_by(2) {
        let (message, mut slot) =
            (receiver.recv().unwrap().unwrap(), sender.try_reserve(1024).unwrap());
        let answer = move || {
            let len = message.copy_to(0, &mut slot);
            slot.truncate(len);
            slot.commit();
        };
        both(|| assert_eq!(receiver.recv().unwrap().unwrap().to_vec(), nth(n + 1)), answer);
        sender.flush().unwrap();
        assert_eq!(next(&a), nth(n));
    }
}

fn the_halves_time_out_separately(rig: &Rig) {
    let (a, b) = rig.pair(&rig.sleepy());
    (0..4).for_each(|_| b.send(&[0; 1000]).unwrap());
    let (sender, receiver) = b.split();
    assert_eq!(kind(receiver.try_recv()), ErrorKind::WouldBlock);
    assert_eq!(kind(sender.try_send(&[0; 1000])), ErrorKind::WouldBlock);
    sender.set_timeout(Some(MOMENT));
    // Whichever half was asleep on the descriptor, the other takes over.
    let time_out = || {
        (0..2).for_each(|_| assert_eq!(kind(sender.send(&[0; 1000])), ErrorKind::TimedOut));
        a.send(b"at last").unwrap();
    };
    let receive = || promptly(|| receiver.recv()).unwrap().unwrap().to_vec();
    assert_eq!(both(time_out, receive).1, b"at last");
}

fn closing_waits_for_the_receiver_to_let_go(rig: &Rig) {
    let (a, b) = rig.pair(&rig.sleepy());
    let (sender, receiver) = b.split();
    a.send(b"held").unwrap();
    let held = receiver.recv().unwrap().unwrap();
    let let_go = || {
        thread::sleep(2 * MOMENT);
        drop(held);
    };
    promptly(|| both(|| both(|| a.close().unwrap(), || sender.close().unwrap()), let_go));
}

fn dropping_the_sender_cuts_the_channel(rig: &Rig) {
    let (a, b) = rig.pair(&rig.sleepy());
    let (sender, receiver) = b.split();
    let give_up = || {
        thread::sleep(MOMENT);
        drop(sender);
    };
    assert_eq!(both(|| kind(promptly(|| receiver.recv())), give_up).0, ErrorKind::Aborted);
    assert_eq!(kind(promptly(|| a.recv())), ErrorKind::Disconnected);
}

fn a_cut_wakes_both_halves(rig: &Rig) {
    let (a, b) = rig.pair(&rig.sleepy());
    (0..4).for_each(|_| b.send(&[0; 1000]).unwrap());
    let (sender, receiver) = b.split();
    let cut = || {
        thread::sleep(MOMENT);
        drop(a);
    };
    let block = || both(|| kind(sender.send(&[0; 1000])), || kind(receiver.recv()));
    let ((sending, receiving), ()) = promptly(|| both(block, cut));
    assert_cut(sending);
    assert_cut(receiving);
}
