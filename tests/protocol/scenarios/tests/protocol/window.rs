//! How much of its transfers a link posts at once.

use immring_core::provider::Access;
use immring_core::transfer::{Direction, Operation, Transfers};
use immring_core::{Error, Mode};
use immring_sim::Side::{A, B};
use immring_sim::Transport;

use crate::pages::Pages;
use crate::rig::{Buffer, Config, ready, recv};
use crate::transfers::{BulkRig, grant, is_painted, local, paint, start, whole};

const MIB: usize = 1 << 20;

/// With the default send queue, on a device that moves only when told to.
fn connect(mut config: Config, transfers: Transfers) -> BulkRig {
    config.device.stepped = true;
    config.depths(8, 127).connect().with_transfers(transfers)
}

/// Returns the destination.
fn start_write(rig: &BulkRig, len: usize, note: Option<&[u8]>) -> Buffer {
    let (ours, (theirs, token)) = (local(rig, A, len), grant(rig, B, len, Access::REMOTE_WRITE));
    paint(&ours, 1);
    start(&rig.a, &whole(Operation::Write, &ours, token), note).unwrap();
    theirs
}

#[test]
fn the_window_is_what_moves_without_a_further_call() {
    let windows = [0, 1, 1000, 64 << 10, 8 << 20].map(|size| (Transfers::with_window(size), size));
    for (transfers, size) in windows.into_iter().chain([(Transfers::default(), 4 << 20)]) {
        let rig = connect(Config::imm(), transfers);
        start_write(&rig, 9 * MIB, None);
        for round in 1..4 {
            assert!(!rig.a.would_begin());
            rig.net.fabric().run();
            assert_eq!(rig.a.try_finish(), Err(Error::WouldBlock));
            assert_eq!(rig.a.stats().bytes_transferred, round * size.max(1));
            if (round + 1) * size > 9 * MIB as u64 {
                break;
            }
        }
    }
}

#[test]
fn the_window_bounds_pages_too() {
    let rig = connect(Config::imm(), Transfers::with_window(10 * 4096));
    let pages = Pages::reversed(&rig, 100, 4096);
    pages.start(&rig, Direction::Write).unwrap();
    assert_eq!(rig.net.counters(A).writes, 10);
    assert_eq!(rig.recv(B).unwrap(), b"done");
}

#[test]
fn with_the_window_raised_64_mebibytes_and_their_note_need_no_further_call() {
    let iwarp = Config::new(Transport::Iwarp, Mode::Send);
    let trailer = Config::new(Transport::Roce, Mode::Trailer);
    for (config, window) in [(Config::imm(), 64 << 20), (iwarp, 64 << 20), (trailer, u64::MAX)] {
        let rig = connect(config, Transfers::with_window(window));
        let theirs = start_write(&rig, 64 * MIB, Some(&[7; 1000]));
        rig.net.fabric().run();
        assert_eq!(recv(&rig.b), Ok(Some(vec![7; 1000])));
        assert!(is_painted(&theirs, 1));
        assert_eq!(rig.a.try_finish(), Ok(Some(Ok(()))));
    }
}

#[test]
fn in_any_window_each_mebibyte_is_a_sign_of_life() {
    for config in [Config::imm(), Config::new(Transport::Iwarp, Mode::Send)] {
        let rig = connect(config, Transfers::with_window(u64::MAX));
        rig.settle();
        let before = rig.a.signs_of_life();
        start_write(&rig, 16 * MIB, None);
        while ready(rig.a.try_finish()).is_none() {
            assert!(rig.net.fabric().step());
        }
        assert!(rig.a.signs_of_life() >= before + 16);
    }
}

#[test]
fn a_message_finds_a_slot_while_transfers_fill_the_send_queue() {
    for config in Config::each() {
        let rig = config.unruly(1).depths(8, 8).connect().with_transfers(Transfers::default());
        rig.settle();
        start_write(&rig, MIB, None);
        assert_eq!(ready(rig.a.try_send(b"urgent")), Some(()));
        assert_eq!(rig.recv(B).unwrap(), b"urgent");
    }
}

#[test]
fn a_thousand_small_transfers_wait_unreported_and_are_counted() {
    let rig = connect(Config::imm(), Transfers::default());
    let (ours, (_, token)) = (local(&rig, A, 8), grant(&rig, B, 8, Access::REMOTE_WRITE));
    for _ in 0..1000 {
        rig.eventually(|| start(&rig.a, &whole(Operation::Write, &ours, token), None));
    }
    (0..1000).for_each(|_| assert_eq!(rig.eventually(|| rig.a.try_finish()), Some(Ok(()))));
    assert_eq!(rig.a.try_finish(), Ok(None));
    assert_eq!((rig.a.stats().transfers, rig.a.stats().bytes_transferred), (1000, 8000));
    assert_eq!((rig.b.stats().transfers, rig.b.stats().bytes_transferred), (0, 0));
}
