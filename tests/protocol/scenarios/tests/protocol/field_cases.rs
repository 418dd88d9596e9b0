//! Failures that other RDMA software has had.

use immring_core::{Error, Mode, Notify, SetupError};
use immring_sim::Side::{self, A, B};
use immring_sim::Transport;

use crate::app::{Load, run};
use crate::rig::{Config, Net, Rig, commit, fill, ready, recv};

#[track_caller]
fn assert_receives_fill(rig: &Rig, side: Side, count: usize, len: usize) {
    for nth in 0..count {
        assert_eq!(rig.recv(side), Some(vec![nth as u8; len]));
    }
}

#[test]
fn receives_posted_late() {
    for config in Config::each().flat_map(|it| [it.minimal(), it.depths(64, 128)]) {
        for first in Side::BOTH {
            // The second end is not polled until the first has used all that it was given.
            let rig = config.connect();
            let sent = [first, first.peer()].map(|side| fill(rig.link(side), 8));
            rig.net.assert_lawful();
            // HELLO took one credit, and the last may be kept for returns.
            assert!(sent[0] as u32 >= config.params[0].receives - 2, "{sent:?} is no full window");
            assert_receives_fill(&rig, first.peer(), sent[0], 8);
            assert_receives_fill(&rig, first, sent[1], 8);
            rig.close();
        }
    }

    // The acceptor sends before the connector has so much as seen its HELLO.
    for config in Config::each() {
        let net = Net::new(config);
        let [mut a, mut b] = Side::BOTH.map(|side| net.setup(side).unwrap());
        assert_eq!([a.poll(), b.poll()], [Ok(false), Ok(true)]);
        let b = b.finish();
        let sent = fill(&b, 8);
        assert_eq!(a.poll(), Ok(true));
        assert_receives_fill(&Rig { a: a.finish(), b, net }, A, sent, 8);
    }
}

#[test]
fn unsignalled_requests_fill_the_queue() {
    for config in Config::each() {
        for depth in [config.min_send_depth(), 3, 4, 16] {
            // All that B ever posts is returns.
            for len in [0, 300] {
                let rig = config.depths(3, depth).connect();
                let mut sent = 0;
                while rig.net.counters(B).sends < 100 * u64::from(depth) {
                    rig.send(A, &vec![sent as u8; len]);
                    assert_eq!(rig.recv(B), Some(vec![sent as u8; len]));
                    rig.eventually(|| rig.a.try_flush());
                    sent += 1;
                }
                assert!(sent >= 100 * depth);
                rig.close();
            }
        }
    }
}

#[test]
fn window_opens_before_the_send_queue_drains() {
    for config in Config::each() {
        let rig = config.depths(3, 8).connect();
        rig.settle();
        rig.net.fabric().hold_completions(A, true);
        let before = rig.net.counters(A).requests();
        for _ in 0..20 {
            let sent = fill(&rig.a, 300);
            assert_receives_fill(&rig, B, sent, 300);
            rig.settle();
        }
        assert!((7..=8).contains(&(rig.net.counters(A).requests() - before)));
        assert_eq!(rig.a.try_send(&[]), Err(Error::WouldBlock));
        commit(&rig.a, &[9; 300]).unwrap();
        assert_eq!(rig.a.try_flush(), Err(Error::WouldBlock));
        rig.net.fabric().hold_completions(A, false);
        assert_eq!(rig.recv(B).unwrap(), [9; 300]);
        rig.close();
    }
}

#[test]
fn zero_length_scatter_entry() {
    for mut config in Config::each() {
        for limit in [0, 64] {
            config.device.max_inline = limit;
            let rig = config.connect();
            for batch in [&[0][..], &[1], &[0, 0], &[0, 1, 0], &[1, 0]].repeat(200) {
                for &len in batch {
                    rig.eventually(|| commit(&rig.a, &[1][..len]));
                }
                rig.eventually(|| rig.a.try_flush());
                for &len in batch {
                    assert_eq!(rig.recv(B), Some(vec![1; len]));
                }
                assert_eq!(recv(&rig.b), Err(Error::WouldBlock));
            }
            rig.send(A, &[]);
            rig.a.shutdown().unwrap();
            assert_eq!([rig.recv(B), rig.recv(B)], [Some(vec![]), None]);
        }
    }
}

#[test]
fn credit_stuck_behind_data() {
    for config in Config::each() {
        let rig = config.minimal().connect();
        for len in [0, 24, 100, 183].repeat(5) {
            // Committed messages that cannot go yet must not keep returns from going.
            let counts = Side::BOTH.map(|side| {
                let fits =
                    |nth: &usize| ready(commit(rig.link(side), &vec![*nth as u8; len])).is_some();
                (0..).take_while(fits).count()
            });
            assert!(counts[0] > 0 && counts[1] > 0);
            assert_receives_fill(&rig, B, counts[0], len);
            assert_receives_fill(&rig, A, counts[1], len);
            // This fails unless the control traffic stops.
            rig.settle();
        }
        rig.close();
    }
}

/// Runs `call`, arm, `call` and sleep on `side`, with all pending traffic landing before the
/// `point`-th of them. Returns whether the call succeeded, at once or after a wake-up.
fn wait_with_arrival_at(rig: &Rig, side: Side, point: usize, call: impl Fn() -> bool) -> bool {
    let land = |at| {
        if at == point {
            rig.net.fabric().run();
        }
    };
    land(0);
    if call() {
        return true;
    }
    land(1);
    rig.link(side).arm().unwrap();
    land(2);
    if call() {
        return true;
    }
    land(3);
    let woken = rig.net.fabric().take_wakeup(side);
    woken && call()
}

#[test]
fn lost_wake_up() {
    for config in Config::each() {
        for point in 0..4 {
            // Waiting for room.
            let rig = config.ring(256).unruly(0).connect();
            rig.send(A, &[0; 180]);
            rig.recv(B).unwrap();
            rig.b.poll().unwrap();
            assert!(
                wait_with_arrival_at(&rig, A, point, || ready(rig.a.try_send(&[0; 180])).is_some())
            );

            // Waiting for a message, or in polled mode for the end.
            let rig = config.unruly(0).connect();
            if config.mode.is_polled() { rig.a.shutdown() } else { rig.a.try_send(b"x") }.unwrap();
            assert!(wait_with_arrival_at(&rig, B, point, || ready(recv(&rig.b)).is_some()));
        }
    }
}

#[test]
fn send_path_swallows_the_wake_up() {
    for config in Config::each() {
        let rig = config.ring(256).connect();
        rig.send(A, &[0; 180]);
        rig.send(B, b"news");
        assert_eq!(rig.a.try_send(&[0; 180]), Err(Error::WouldBlock));
        assert!(rig.a.is_readable());
        assert_eq!(recv(&rig.a).unwrap().unwrap(), b"news");
    }
}

#[test]
fn immediates_on_iwarp() {
    let config = Config::new(Transport::Iwarp, Mode::Send).with(|it| it.notify = Notify::Auto);
    assert_eq!(config.connect().a.send_mode(), Mode::Send);
    let forced = Net::new(config.with(|it| it.notify = Notify::Imm)).setup(A);
    assert_eq!(forced.err(), Some(SetupError::NoImmediates));
}

#[test]
fn inline_limit_differs() {
    for mut config in Config::each() {
        for limit in [0, 64] {
            config.device.max_inline = limit;
            let rig = config.unruly(0).connect();
            for len in 0..=130 {
                rig.send(A, &vec![len as u8; len]);
                assert_eq!(rig.recv(B), Some(vec![len as u8; len]));
            }
            rig.close();
            let counters = rig.net.counters(A);
            assert_eq!(counters.inlined > 0, limit > 0);
            assert!(counters.inlined + 60 < counters.requests());
        }
    }
}

/// A link keeps offsets and amounts, and no counter that could wrap. Tickets do wrap.
#[test]
fn counter_wrap() {
    for mut config in Config::each() {
        for wrap in [1 << 16, 1 << 24, 0u32] {
            for distance in 2..10 {
                config.device.first_ticket = wrap.wrapping_sub(distance);
                let rig = config.depths(32, 8).connect();
                let mut bursts = Vec::new();
                for _ in 0..4 {
                    rig.a.probe();
                    rig.settle();
                    rig.net.fabric().hold_completions(A, true);
                    let before = rig.net.counters(A).requests();
                    let sent = fill(&rig.a, 300);
                    bursts.push(rig.net.counters(A).requests() - before);
                    rig.net.fabric().hold_completions(A, false);
                    assert_receives_fill(&rig, B, sent, 300);
                    rig.settle();
                }
                assert_eq!(bursts, [8; 4]);
            }
        }
    }
    let rig = Config::imm().minimal().unruly(0).connect();
    run(&rig, Load { messages: [70_000, 0], longest: 8 });
}

/// Markers need WRITEs to land in turn, which is why polling is never chosen unasked.
#[test]
fn flag_seen_before_data() {
    for mut config in Config::each() {
        config.device.reorder_writes = true;
        if config.mode == Mode::Marker {
            assert_eq!(Net::new(config).setup(A).err(), Some(SetupError::UnorderedWrites));
            config.device.reorder_writes = false;
        }
        for seed in 0..4 {
            run(&config.ring(1024).unruly(seed).connect(), Load::both_ways(500));
        }
    }
    let mut config = Config::imm().with(|it| it.notify = Notify::Auto);
    config.device.in_order_placement = true;
    assert_eq!(config.connect().a.send_mode(), Mode::Imm);
}

#[test]
fn close_strands_messages() {
    for config in Config::each().flat_map(|it| [it.minimal(), it]) {
        // Each application stops its queue pair as soon as its close has succeeded.
        for messages in [[1, 0], [0, 1], [1, 1], [3, 3], [0, 0]] {
            for seed in 0..30 {
                let rig = config.unruly(seed).connect();
                run(&rig, Load { messages, longest: usize::MAX });
                let received = [&rig.b, &rig.a].map(|link| link.stats().messages_received as u32);
                assert_eq!(received, messages);
                assert_eq!([recv(&rig.a), recv(&rig.b)], [Ok(None), Ok(None)]);
            }
        }
    }
}
