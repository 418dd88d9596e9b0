//! Clean ends, and cut ones.

use std::io::{self, Read};
use std::thread;
use std::time::Duration;

use immring::{ErrorKind, Interest, Notify, Stream, Wait};

use crate::rig::Rig;
use crate::support::*;

everywhere!(
    half_close_ends_one_direction,
    what_was_shut_down_survives_a_drop,
    close_refuses_unread_messages,
    a_close_that_meets_a_message_is_no_clean_end_for_its_sender,
    a_cut_stream_is_never_a_clean_end,
    a_cut_reaches_a_byte_stream_as_an_error,
    a_cut_wakes_a_blocked_sender,
    a_caller_that_never_blocks_learns_of_a_cut,
);

fn half_close_ends_one_direction(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small());
    a.send(b"").unwrap();
    a.reserve(3).unwrap().commit();
    a.shutdown().unwrap();
    a.try_shutdown().unwrap();
    assert_eq!(kind(a.send(b"late")), ErrorKind::Shutdown);
    assert_eq!(kind(a.reserve(1)), ErrorKind::Shutdown);
    assert_eq!((next(&b).len(), next(&b).len()), (0, 3));
    assert!(b.recv().unwrap().is_none() && b.try_recv().unwrap().is_none());
    let answer = move || {
        (0..60).for_each(|n| b.send(&nth(n)).unwrap());
        b.close().unwrap();
    };
    both(answer, move || {
        (0..60).for_each(|n| assert_eq!(next(&a), nth(n)));
        assert!(a.recv().unwrap().is_none());
        a.close().unwrap();
    });
}

fn what_was_shut_down_survives_a_drop(rig: &Rig) {
    let (a, b) = rig.pair(&rig.config());
    (0..50).for_each(|n| a.send(&nth(n)).unwrap());
    a.shutdown().unwrap();
    drop(a);
    thread::sleep(MOMENT);
    (0..50).for_each(|n| assert_eq!(next(&b), nth(n)));
    assert!(b.recv().unwrap().is_none());
}

fn close_refuses_unread_messages(rig: &Rig) {
    let (a, b) = rig.pair(&rig.sleepy());
    a.send(b"unread").unwrap();
    b.wait(Interest::READABLE, Some(PATIENCE)).unwrap();
    assert_eq!(kind(b.try_close()), ErrorKind::Unread);
    let held = b.recv().unwrap().unwrap();
    assert_eq!(kind(b.try_close()), ErrorKind::Unread);
    assert_eq!(kind(a.try_close()), ErrorKind::WouldBlock);
    assert_eq!(held.to_vec(), b"unread");
    drop(held);
    let wait = || promptly(|| b.wait(Interest::CLOSED, Some(PATIENCE))).unwrap();
    assert_eq!(both(wait, || a.close().unwrap()).0, Interest::CLOSED);
    b.try_close().unwrap();
}

fn a_close_that_meets_a_message_is_no_clean_end_for_its_sender(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small());
    a.send(b"never read").unwrap();
    assert_eq!(kind(b.close()), ErrorKind::Unread);
    assert_cut(kind(a.close()));
}

/// RoCE may report a request that was under way as unanswered, ahead of the disconnection.
#[track_caller]
pub(crate) fn assert_cut(kind: ErrorKind) {
    assert!(matches!(kind, ErrorKind::Disconnected | ErrorKind::PeerTimeout), "{kind:?}");
}

fn a_cut_stream_is_never_a_clean_end(rig: &Rig) {
    let config = rig.sleepy().receives(64);
    for config in [config.clone(), config.clone().wait(Wait::Spin), config.notify(Notify::Poll)] {
        let (a, b) = rig.pair(&config);
        a.send(b"delivered").unwrap();
        b.wait(Interest::READABLE, Some(PATIENCE)).unwrap();
        drop(a);
        assert_eq!(next(&b), b"delivered");
        for _ in 0..2 {
            assert_eq!(kind(promptly(|| b.recv())), ErrorKind::Disconnected);
        }
        assert_eq!(kind(b.send(b"")), ErrorKind::Disconnected);
        assert_eq!(kind(b.shutdown()), ErrorKind::Disconnected);
        assert_eq!(kind(b.close()), ErrorKind::Disconnected);
    }
}

fn a_cut_reaches_a_byte_stream_as_an_error(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small());
    drop(b);
    let error = Stream::new(a).read_to_end(&mut Vec::new()).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
}

fn a_cut_wakes_a_blocked_sender(rig: &Rig) {
    let (a, b) = rig.pair(&rig.sleepy());
    let sent = fill(&a);
    let cut = move || {
        thread::sleep(MOMENT);
        drop(b);
    };
    assert_cut(
        both(|| promptly(|| (sent..).find_map(|n| a.send(&nth(n)).err())), cut).0.unwrap().kind(),
    );
}

fn a_caller_that_never_blocks_learns_of_a_cut(rig: &Rig) {
    for by_timeout in [false, true] {
        let (a, b) = rig.pair(&rig.sleepy());
        a.set_recv_timeout(Some(Duration::ZERO));
        drop(b);
        let failure = eventually(|| {
            let kind = kind(if by_timeout { a.recv() } else { a.try_recv() });
            (!matches!(kind, ErrorKind::WouldBlock | ErrorKind::TimedOut)).then_some(kind)
        });
        assert_eq!(failure, ErrorKind::Disconnected);
    }
}
