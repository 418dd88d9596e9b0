//! Failures that other RDMA software has had, each under its own name.

use std::any::Any;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc;
use std::time::Duration;
use std::{mem, thread};

use immring::transfer::{Rights, Transfer};
use immring::{Channel, ErrorKind, Event, Interest, Listener, Mode, Notify};

use crate::census::assert_leaves_nothing;
use crate::fork::{assert_forked, in_child};
use crate::rig::{Rig, join};
use crate::server::Server;
use crate::spy::HOOK;
use crate::support::*;

everywhere!(
    receives_posted_late,
    send_path_swallows_the_wake_up,
    teardown_hangs_on_events,
    fork,
    immediates_on_iwarp,
    buffer_freed_in_flight,
    close_strands_messages,
);

in_guest!(locked_memory_limit, failed_connects_leak);

/// RNR retries are always off, so a late receive would fail the channel.
fn receives_posted_late(rig: &Rig) {
    let config = rig.config().receives(32);
    let burst = |channel: Channel, first: bool| {
        if first {
            (0..30).for_each(|n| channel.try_send(&nth(n)).unwrap());
        } else {
            (0..30).for_each(|n| assert_eq!(next(&channel), nth(n)));
        }
        channel.close().unwrap();
    };
    for connector_first in [true, false] {
        if let Rig::Sim(_) = rig {
            let (a, b) = rig.pair(&config);
            both(|| burst(a, connector_first), || burst(b, !connector_first));
        } else {
            let listener = Listener::bind(rig.any_port(), &config).unwrap();
            both(
                || {
                    burst(
                        Channel::connect(listener.local_addr(), &config).unwrap(),
                        connector_first,
                    )
                },
                || burst(listener.accept_timeout(PATIENCE).unwrap(), !connector_first),
            );
        }
    }
}

fn send_path_swallows_the_wake_up(rig: &Rig) {
    let (a, b) = rig.pair(&rig.sleepy());
    (0..4).for_each(|_| a.send(&[0; 1000]).unwrap());
    let interrupt = move || {
        thread::sleep(MOMENT);
        b.send(b"while it waited").unwrap();
        thread::sleep(MOMENT);
        (0..5).for_each(|_| assert_eq!(next(&b), [0; 1000]));
        b
    };
    let _b = both(|| a.send(&[0; 1000]).unwrap(), interrupt);
    assert_eq!(a.arm(Interest::READABLE).unwrap(), Interest::READABLE);
    assert_eq!(a.try_recv().unwrap().unwrap().to_vec(), b"while it waited");
}

fn teardown_hangs_on_events(rig: &Rig) {
    for panics in [false, true] {
        let (a, b) = rig.pair(&rig.sleepy().provider(immring::Provider::VERBS));
        let (c, d) = rig.pair(&rig.sleepy());
        for (from, to) in [(&a, &b), (&b, &a), (&c, &d), (&d, &c)] {
            // The first event is taken, and the second left unread.
            for _ in 0..2 {
                assert!(to.arm(Interest::READABLE).unwrap().is_empty());
                from.send(b"event").unwrap();
                assert!(readable(&[to.as_fd()], PATIENCE));
                assert_eq!(next(to), b"event");
            }
        }
        let (sender, dropped) = mpsc::channel();
        thread::spawn(move || {
            let unwound = catch_unwind(AssertUnwindSafe(move || {
                let _channels = (a, b, c, d);
                if panics {
                    resume_unwind(Box::new(()));
                }
            }));
            sender.send(unwound.is_err())
        });
        assert_eq!(dropped.recv_timeout(PATIENCE), Ok(panics));
    }
}

fn fork(rig: &Rig) {
    let (mut a, b) = rig.pair(&rig.small());
    let send = move || {
        for n in 0..200 {
            a.send(&nth(n)).unwrap();
            if n % 50 == 25 {
                a = in_child(a, |a| {
                    assert_eq!(pattern(n, 1 << 20).len(), 1 << 20);
                    assert_forked(a.send(b"from the child"));
                });
            }
        }
        a.close().unwrap();
    };
    both(send, move || {
        (0..200).for_each(|n| assert_eq!(next(&b), nth(n)));
        b.close().unwrap();
    });
}

fn immediates_on_iwarp(rig: &Rig) {
    let (automatic, forced) = (rig.small(), rig.small().notify(Notify::Imm));
    if !rig.is_iwarp() {
        return assert_eq!(rig.pair(&forced).0.send_mode(), Mode::Imm);
    }
    assert_eq!(rig.pair(&automatic).0.send_mode(), Mode::Send);
    let errors = match rig {
        Rig::Sim(device) => vec![Channel::pair_on(*device, &forced).unwrap_err()],
        _ => {
            let listener = Listener::bind(rig.any_port(), &automatic).unwrap();
            vec![
                Listener::bind(rig.any_port(), &forced).unwrap_err(),
                Channel::connect(listener.local_addr(), &forced).unwrap_err(),
            ]
        }
    };
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("iWARP has none"), "{error}");
    }
}

/// Memory that is freed too soon faults, or shows in the memory that takes its place.
fn buffer_freed_in_flight(rig: &Rig) {
    const LEN: usize = 1 << 20;
    let orders =
        [[0, 1, 2, 3], [1, 0, 3, 2], [2, 3, 0, 1], [3, 2, 1, 0], [2, 0, 1, 3], [3, 1, 2, 0]];
    for (round, order) in orders.into_iter().enumerate() {
        let (a, b) = rig.pair(&rig.small().send_depth(2));
        let mut shared = b.shared_buffer(LEN).unwrap();
        shared.copy_from(0, &vec![0xaa; LEN]);
        let grant = shared.grant(.., Rights::READ | Rights::WRITE).unwrap();
        let (inward, outward) = (a.buffer(LEN).unwrap(), buffer_of(&a, &vec![0xaa; LEN]));
        a.start(Transfer::read(grant.token(), inward), None).unwrap();
        a.start(Transfer::write(outward, grant.token()), Some(b"note")).unwrap();
        a.set_send_timeout(Some(Duration::ZERO));
        drop(a.finish());
        mem::forget(a.try_reserve(8));

        let mut parts: [Option<Box<dyn Any + Send>>; 4] =
            [Some(Box::new(a)), Some(Box::new(b)), Some(Box::new(shared)), Some(Box::new(grant))];
        let mut successors = Vec::new();
        for (turn, index) in order.into_iter().enumerate() {
            let part = parts[index].take();
            if round >= 4 && turn == 1 {
                forget(part)
            } else {
                drop(part)
            }
            successors.push(immring_verbs::Mapping::new(LEN).unwrap());
        }
        thread::sleep(MOMENT);
        for mapping in successors {
            // SAFETY: the mapping is this long, and no device should know of it.
            let bytes = unsafe { std::slice::from_raw_parts(mapping.as_ptr().as_ptr(), LEN) };
            assert!(!bytes.contains(&0xaa), "order {order:?}");
        }
    }
}

fn close_strands_messages(rig: &Rig) {
    let finish = |channel: Channel, sends: usize, receives: usize| {
        (0..sends).for_each(|n| channel.send(&nth(n)).unwrap());
        if receives > 0 {
            channel.shutdown().unwrap();
            (0..receives).for_each(|n| assert_eq!(next(&channel), nth(n)));
            assert!(channel.recv().unwrap().is_none());
        }
        channel.close().unwrap();
    };
    for (there, back) in [(60, 0), (0, 60), (60, 60), (0, 0)] {
        let (a, b) = rig.pair(&rig.config());
        both(|| finish(a, there, back), || finish(b, back, there));
    }
}

fn locked_memory_limit(rig: &Rig) {
    if !alone() {
        return;
    }
    let limit = libc::rlimit { rlim_cur: 8 << 20, rlim_max: 8 << 20 };
    // SAFETY: no call writes to memory, and this test has the process to itself.
    unsafe {
        assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
        assert_eq!(libc::setuid(65534), 0);
        // Changing user would otherwise close /proc/self to it.
        assert_eq!(libc::prctl(libc::PR_SET_DUMPABLE, 1), 0);
    }
    let listener = Listener::bind(rig.any_port(), &rig.config()).unwrap();
    let (a, b) = join(&listener, &rig.config());
    assert_leaves_nothing(|| {
        // The ring itself fits, and its mirror does not.
        let config = rig.config().ring_size(4 << 20);
        let error = Channel::connect(listener.local_addr(), &config).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LockedMemory);
        for words in ["8388608", &config.locked_bytes().unwrap().to_string(), "ulimit -l"] {
            assert!(error.to_string().contains(words), "{error}");
        }
        assert_eq!(kind(a.buffer(8 << 20)), ErrorKind::LockedMemory);
    });
    assert_works(&a, &b);
}

fn failed_connects_leak(rig: &Rig) {
    let (config, polled) = (rig.small(), rig.small().notify(Notify::Poll));
    let listener = Listener::bind(rig.any_port(), &config).unwrap();
    let nobody = Listener::bind(rig.any_port(), &config).unwrap().local_addr();
    let _open = join(&listener, &config);
    assert_leaves_nothing(|| {
        for _ in 0..100 {
            assert_eq!(kind(Channel::connect(nobody, &config)), ErrorKind::ConnectionRefused);
        }
        for _ in 0..10 {
            let connect = || kind(Channel::connect(listener.local_addr(), &polled));
            let kinds = both(connect, || kind(listener.accept_timeout(PATIENCE)));
            assert_eq!(kinds, (ErrorKind::Mismatch, ErrorKind::Mismatch));
        }
    });
}

/// A message lands before and after the first poll, the arming and the second poll, and during
/// the sleep. Nothing else would wake the sleeper.
mod lost_wake_up {
    use super::*;

    on_devices!(in_a_blocking_call, in_an_event_loop, in_a_split_half, in_a_hub);

    const ASLEEP: usize = usize::MAX;

    fn land_at_each_point(mut peer: Channel, mut receive: impl FnMut() -> Vec<u8>) {
        // A wake-up from sleep leaves the queue unarmed, so each point starts from there.
        for point in (0..8).flat_map(|point| [ASLEEP, point]) {
            let ((reach, reached), (land, landed)) = (mpsc::channel(), mpsc::channel());
            let mut points = 0..;
            HOOK.set(Some(Box::new(move || {
                if points.next() == Some(point) && reach.send(()).is_ok() {
                    _ = landed.recv();
                }
            })));
            let send = move || {
                // The sleeper may have fewer points than this.
                _ = reached.recv_timeout(if point == ASLEEP { MOMENT } else { 5 * MOMENT });
                peer.send(&point.to_be_bytes()).unwrap();
                thread::sleep(MOMENT / 3);
                _ = land.send(());
                peer
            };
            let message;
            (message, peer) = both(|| promptly(&mut receive), send);
            assert_eq!(message, point.to_be_bytes());
        }
        HOOK.set(None);
    }

    /// With these depths, nothing but the messages makes a completion.
    fn quiet(rig: &Rig) -> immring::Config {
        rig.sleepy().receives(128).send_depth(128)
    }

    fn spied_pair(rig: &Rig) -> (Channel, Channel) {
        join(&Listener::bind(rig.any_port(), &rig.spied(quiet(rig))).unwrap(), &quiet(rig))
    }

    fn in_a_blocking_call(rig: &Rig) {
        let (peer, channel) = spied_pair(rig);
        land_at_each_point(peer, || next(&channel));
    }

    fn in_an_event_loop(rig: &Rig) {
        let (peer, channel) = spied_pair(rig);
        land_at_each_point(peer, || {
            while channel.arm(Interest::READABLE).unwrap().is_empty() {
                assert!(readable(&[channel.as_fd()], PATIENCE));
            }
            channel.try_recv().unwrap().unwrap().to_vec()
        });
    }

    fn in_a_split_half(rig: &Rig) {
        let (peer, channel) = spied_pair(rig);
        let (_sender, receiver) = channel.split();
        land_at_each_point(peer, || receiver.recv().unwrap().unwrap().to_vec());
    }

    fn in_a_hub(rig: &Rig) {
        let mut server = Server::new(rig, &rig.spied(quiet(rig)));
        let (peer, id) = server.connect(&quiet(rig));
        land_at_each_point(peer, || {
            loop {
                assert!(matches!(server.hub.wait(Some(PATIENCE)), Ok(Event::Ready(_))));
                if let Some(message) = done(server.hub.get(id).unwrap().try_recv()) {
                    return message.unwrap().to_vec();
                }
            }
        });
    }

    #[cfg(feature = "tokio")]
    mod under_tokio {
        use super::*;

        on_devices!(in_a_task);

        fn in_a_task(rig: &Rig) {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let _inside = runtime.enter();
            let (peer, channel) = spied_pair(rig);
            let channel = immring::tokio::Channel::from_std(channel).unwrap();
            land_at_each_point(peer, || {
                let received = runtime.block_on(tokio::time::timeout(PATIENCE, channel.recv()));
                received.unwrap().unwrap().unwrap().to_vec()
            });
        }
    }
}
