//! What a channel costs, what it refuses, and how it ends.

use immring_core::provider::{Fault, Status};
use immring_core::{Error, Mode};
use immring_sim::Side::{A, B};
use immring_sim::Transport;

use crate::rig::{Config, Rig, bytes, commit, fill, ready, recv};

/// 128 receives, and a ring of 256 records of 64 bytes.
fn roomy() -> Rig {
    Config::imm().ring(256 * 64).depths(128, 128).connect()
}

#[test]
fn streaming_costs_at_most_one_control_send_per_32_messages() {
    const MESSAGES: u64 = 100_000;
    for burst in [1, 7, 32, 100, 1000] {
        let rig = roomy();
        let before = [A, B].map(|side| rig.net.counters(side));
        let mut sent = 0;
        while sent < MESSAGES {
            let flushed = (0..burst).take_while(|_| ready(rig.a.try_send(&[7; 56])).is_some());
            sent += flushed.count() as u64;
            while ready(rig.b.try_recv()).is_some() {}
        }
        let [a, b] = [A, B].map(|side| rig.net.counters(side));
        assert_eq!((a.immediates, rig.b.stats().messages_received), (sent, sent));
        let controls = a.sends + b.sends - before[0].sends - before[1].sends;
        println!("bursts of up to {burst}: one control SEND per {} messages", sent / controls);
        assert!(controls * 32 <= sent, "{controls} control SENDs for {sent} messages");
        assert_eq!(controls, rig.a.stats().control_sends + rig.b.stats().control_sends);
    }
}

#[test]
fn request_and_response_cost_no_control_send() {
    let rig = roomy();
    for nth in 0..20_000u32 {
        rig.a.try_send(&[nth as u8; 56]).unwrap();
        assert_eq!(recv(&rig.a), Err(Error::WouldBlock));
        let request = recv(&rig.b).unwrap().unwrap();
        rig.b.try_send(&request).unwrap();
        assert_eq!(recv(&rig.b), Err(Error::WouldBlock));
        assert_eq!(recv(&rig.a).unwrap().unwrap(), [nth as u8; 56]);
    }
    // Each end has sent its HELLO.
    assert_eq!([A, B].map(|side| rig.net.counters(side).sends), [1, 1]);
}

#[test]
fn a_batch_is_one_write_and_one_doorbell() {
    for config in Config::each() {
        let rig = config.connect();
        let before = rig.net.counters(A);
        for nth in 0..40 {
            commit(&rig.a, &[nth; 20]).unwrap();
        }
        assert_eq!(rig.net.counters(A), before);
        rig.a.try_flush().unwrap();
        let after = rig.net.counters(A);
        let announcements = u64::from(matches!(config.mode, Mode::Send | Mode::Marker));
        assert_eq!(after.requests() - before.requests(), 1 + announcements);
        assert_eq!(after.doorbells - before.doorbells, 1);
        for nth in 0..40 {
            assert_eq!(rig.recv(B).unwrap(), [nth; 20]);
        }
    }
}

#[test]
fn a_batch_too_long_for_the_immediate_is_announced_by_a_send() {
    let rig = Config::imm().ring(16 << 20).with(|it| it.max_message = 4 << 20).connect();
    for nth in 0..3 {
        commit(&rig.a, &vec![nth; 4 << 20]).unwrap();
    }
    rig.a.try_flush().unwrap();
    assert_eq!((rig.net.counters(A).immediates, rig.a.stats().control_sends), (0, 1));
    for nth in 0..3 {
        assert!(rig.recv(B).unwrap() == vec![nth; 4 << 20]);
    }
}

#[test]
fn misuse_is_refused_and_does_no_harm() {
    for config in Config::each() {
        let rig = config.connect();
        let too_large = Error::TooLarge { max: 1024 };
        assert_eq!(rig.a.try_send(&[0; 1025]), Err(too_large));
        assert_eq!(rig.a.try_reserve(usize::MAX).unwrap_err(), too_large);

        let slot = rig.a.try_reserve(1).unwrap();
        assert_eq!(rig.a.try_reserve(1).unwrap_err(), Error::Reserved);
        assert_eq!(rig.a.try_send(&[]), Err(Error::Reserved));
        assert_eq!(rig.a.shutdown(), Err(Error::Reserved));
        drop(slot);

        rig.send(A, &[1; 1024]);
        rig.a.shutdown().unwrap();
        assert_eq!(rig.a.try_send(&[]), Err(Error::Shutdown));
        assert_eq!([rig.recv(B), rig.recv(B)], [Some(vec![1; 1024]), None]);
        // The other direction is still open.
        rig.send(B, b"reply");
        assert_eq!(rig.recv(A).unwrap(), b"reply");
        rig.close();
    }
}

#[test]
fn the_oldest_held_message_pins_the_ring() {
    for config in Config::each() {
        let rig = config.connect();
        rig.send(A, b"oldest");
        let oldest = rig.b.try_recv().unwrap().unwrap();
        assert!(!rig.b.is_pinned());
        for _ in 0..3 {
            rig.send(A, &[0; 1024]);
            rig.recv(B).unwrap();
        }
        rig.settle();
        assert!(rig.b.is_pinned() && !rig.a.is_writable(1024));
        assert_eq!(bytes(&oldest), b"oldest");
        drop(oldest);
        rig.settle();
        assert!(!rig.b.is_pinned() && rig.a.is_writable(1024));
    }
}

/// Otherwise a receiver that holds a message could wait for ever without being pinned.
#[test]
fn a_receiver_that_is_not_pinned_gets_its_next_message() {
    for config in Config::each() {
        let rig = config.with(|it| it.max_message = 2040).connect();
        rig.send(A, &[0; 900]);
        rig.recv(B).unwrap();
        rig.send(A, &[0; 1900]);
        let _held = rig.b.try_recv().unwrap().unwrap();
        assert!(!rig.b.is_pinned());
        assert_eq!(recv(&rig.b), Err(Error::WouldBlock));
        rig.send(A, &[1; 2040]);
        assert_eq!(rig.recv(B).unwrap(), [1; 2040]);
    }
}

#[test]
fn a_receiver_that_only_polls_becomes_readable_too() {
    for config in Config::each() {
        let rig = config.with(|it| it.max_message = 2040).connect();
        rig.send(A, &[0; 900]);
        rig.recv(B).unwrap();
        rig.send(A, &[0; 1900]);
        let _held = rig.b.try_recv().unwrap().unwrap();
        rig.send(A, &[1; 2040]);
        rig.settle();
        assert!(rig.b.is_readable());
    }
}

#[test]
fn an_ended_link_never_asks_to_be_retried() {
    let rig = Config::imm().connect();
    rig.a.fail(Error::WouldBlock);
    assert_eq!(recv(&rig.a), Err(Error::Stopped));
    assert_eq!(rig.a.try_send(b"late"), Err(Error::Stopped));
}

#[test]
fn a_clean_close_means_consumed() {
    for config in Config::each() {
        let rig = config.connect();
        rig.send(A, b"last");
        assert_eq!(rig.a.try_close(), Err(Error::WouldBlock));
        assert_eq!(rig.b.try_close(), Err(Error::Unread));
        let held = rig.b.try_recv().unwrap().unwrap();
        rig.settle();
        assert_eq!(
            [rig.a.try_close(), rig.b.try_close()],
            [Err(Error::WouldBlock), Err(Error::Unread)]
        );
        drop(held);
        rig.close();
    }
}

#[test]
fn leaving_with_unread_messages_is_an_error_at_the_peer() {
    for config in Config::each() {
        let rig = config.connect();
        rig.send(A, b"unread");
        rig.a.shutdown().unwrap();
        rig.b.shutdown().unwrap();
        rig.settle();
        rig.b.stop().unwrap();
        rig.a.fail(Error::Disconnected);
        assert_eq!(rig.a.try_close(), Err(Error::Disconnected));
    }
}

#[test]
fn a_cut_stream_keeps_what_arrived_and_never_ends_cleanly() {
    for config in Config::each() {
        for steps in 0..60 {
            let rig = config.unruly(steps).connect();
            let sent = fill(&rig.a, 300);
            for _ in 0..steps {
                rig.net.fabric().step();
            }
            let announced = rig.net.counters(B).receives_consumed - 1;
            rig.net.fabric().kill(A);
            rig.b.fail(Error::Disconnected);
            let mut received = 0;
            let error = loop {
                match recv(&rig.b) {
                    Ok(message) => assert_eq!(message, Some(vec![received; 300])),
                    Err(error) => break error,
                }
                received += 1;
            };
            assert!((announced..=sent as u64).contains(&received.into()));
            assert_eq!((error, rig.b.try_close()), (Error::Disconnected, Err(Error::Disconnected)));
        }
    }
}

#[test]
fn device_faults_are_named() {
    for config in Config::each() {
        let rig = config.connect();
        rig.net.fabric().fail_doorbell(A, 13);
        let fault = Err(Error::Provider(Fault::Doorbell(13)));
        assert_eq!([rig.a.try_send(b"x"), rig.a.try_send(b"x"), rig.a.try_close()], [fault; 3]);

        let rig = config.connect();
        rig.net.fabric().fail_request(A, 0, Status::BadResponse);
        rig.a.try_send(b"x").unwrap();
        let failure = Err(Error::Device(Status::BadResponse));
        assert_eq!([rig.a.poll(), rig.a.try_send(b"x"), rig.a.try_flush()], [failure; 3]);
        rig.net.assert_lawful();
    }
}

#[test]
fn a_probe_is_answered_by_the_device_alone() {
    for config in Config::each() {
        let rig = config.minimal().connect();
        fill(&rig.a, 8);
        for _ in 0..10 {
            rig.a.poll().unwrap();
            let before = rig.a.signs_of_life();
            rig.a.probe();
            rig.a.poll().unwrap();
            assert!(rig.a.signs_of_life() > before);
        }
    }
}

#[test]
fn nothing_passes_for_life_across_a_cut_link() {
    for config in Config::each() {
        let rig = config.connect();
        rig.settle();
        rig.net.fabric().cut_link(true);
        let before = rig.a.signs_of_life();
        rig.a.probe();
        assert!(fill(&rig.a, 8) > 0);
        rig.a.poll().unwrap();
        assert_eq!(rig.a.signs_of_life(), before);
    }
}

#[test]
fn a_dead_peer_fails_the_probe() {
    for config in Config::each() {
        let rig = config.connect();
        rig.net.fabric().kill(B);
        rig.a.probe();
        let iwarp = config.device.transport == Transport::Iwarp;
        let status = if iwarp { Status::Flushed } else { Status::RetriesExhausted };
        assert_eq!(recv(&rig.a), Err(Error::Device(status)));
    }
}
