//! Each case ends its connection, and nothing forbidden is touched on the way.

use immring_core::provider::{Access, Capabilities, Imm, Local, Remote, Source, Status};

use super::{QUIET, SIGNALLED};
use crate::Keys;
use crate::pages::{PAGE, pattern};
use crate::pair::Pair;
use crate::peer::{LARGE, SCRATCH};

const WRITABLE: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE);
/// Turns a key into one that no device has issued.
pub(super) const FORGERY: u32 = 0x0055_5500;
/// The part of `b`'s memory that the cases aim at.
const TARGET: usize = 2 * PAGE;

fn place(keys: Keys, offset: usize) -> Remote {
    Remote { addr: keys.addr + offset as u64, key: keys.remote }
}

/// Rings for the bad request that was just posted. Without acknowledgements, the request may
/// succeed, and the error shows only in a receive that the dropped connection flushes.
#[track_caller]
fn assert_fails(pair: &mut Pair<'_>, statuses: &[Status]) {
    let acknowledged = pair.a.can(Capabilities::ACKNOWLEDGED);
    let before = pair.a.finished;
    if !acknowledged {
        pair.a.post_recv(SCRATCH, 8);
    }
    pair.a.ring();
    pair.watch("the request to fail", |pair| {
        pair.poll();
        !pair.a.failures.is_empty()
    });
    pair.linger();
    for _ in 0..4 {
        pair.poll();
    }
    assert!(pair.b.arrivals.is_empty(), "a receive succeeded: {:?}", pair.b.arrivals);
    if acknowledged {
        let status = pair.a.failures[0];
        assert!(statuses.contains(&status), "failed with {status:?}, not {statuses:?}");
        assert_eq!(pair.a.finished, before, "a request finished at or after the failure");
    }
}

/// A good WRITE follows the bad one, and must not be executed either.
#[track_caller]
fn assert_write_fails(pair: &mut Pair<'_>, from: Local, to: Remote, statuses: &[Status]) {
    pair.a.memory.put(0, &pattern(1, 64));
    pair.a.write(Source::Registered(from), to, None, QUIET);
    pair.a.write(pair.a.source(0, 64), pair.b.remote(PAGE + 64), None, SIGNALLED);
    assert_fails(pair, statuses);
    pair.b.memory.assert_clear(0, TARGET, "after a refused WRITE");
}

#[track_caller]
fn assert_remote_write_fails(pair: &mut Pair<'_>, to: Remote) {
    assert_write_fails(pair, pair.a.local(0, 64), to, &[Status::RemoteAccess]);
}

pub(crate) fn write_with_a_forged_key(pair: &mut Pair<'_>) {
    let to = Remote { key: pair.b.keys.remote ^ FORGERY, ..pair.b.remote(0) };
    assert_remote_write_fails(pair, to);
}

pub(crate) fn write_out_of_bounds(pair: &mut Pair<'_>) {
    let page = pair.b.register_page(WRITABLE);
    assert_remote_write_fails(pair, place(page, PAGE - 63));
}

pub(crate) fn write_with_a_revoked_key(pair: &mut Pair<'_>) {
    let page = pair.b.register_page(WRITABLE);
    let bytes = pattern(2, 64);
    pair.a.memory.put(0, &bytes);
    pair.a.write(pair.a.source(0, 64), place(page, PAGE - 64), None, QUIET);
    pair.barrier();
    pair.b.memory.assert_holds(PAGE - 64, &bytes, "the last bytes of a registration");
    pair.b.memory.clear(0, PAGE);
    pair.b.end.deregister(page);
    assert_remote_write_fails(pair, place(page, 0));
}

pub(crate) fn write_from_a_forged_key(pair: &mut Pair<'_>) {
    let from = Local { key: pair.a.keys.local ^ FORGERY, ..pair.a.local(0, 64) };
    // rxe fails the queue pair first, and then flushes this request with the rest.
    let statuses = [Status::LocalProtection, Status::LocalOperation, Status::Flushed];
    assert_write_fails(pair, from, pair.b.remote(0), &statuses);
}

pub(crate) fn read_without_the_right(pair: &mut Pair<'_>) {
    let page = pair.b.register_page(WRITABLE);
    pair.b.memory.put(0, &pattern(3, 64));
    pair.a.read(place(page, 0), pair.a.local(0, 64), SIGNALLED);
    assert_fails(pair, &[Status::RemoteAccess]);
    assert!(!pair.a.is_idle(), "a refused READ finished");
    pair.a.memory.assert_clear(0, 64, "after a refused READ");
}

pub(crate) fn send_without_a_receive(pair: &mut Pair<'_>) {
    pair.a.send(pair.a.source(0, 8), SIGNALLED);
    assert_fails(pair, &[Status::ReceiverNotReady]);
}

pub(crate) fn immediate_without_a_receive(pair: &mut Pair<'_>) {
    pair.a.write(pair.a.source(0, 8), pair.b.remote(0), Some(Imm::new(1)), SIGNALLED);
    assert_fails(pair, &[Status::ReceiverNotReady]);
}

pub(crate) fn send_beyond_its_receive(pair: &mut Pair<'_>) {
    pair.a.memory.put(0, &pattern(4, 101));
    pair.b.post_recv(0, 100);
    pair.a.send(pair.a.source(0, 101), SIGNALLED);
    assert_fails(pair, &[Status::RemoteInvalidRequest, Status::RemoteOperation]);
    pair.watch("the receive to fail", |pair| {
        pair.poll();
        !pair.b.failures.is_empty()
    });
    pair.b.memory.assert_clear(100, PAGE, "beyond a receive");
}

pub(crate) fn stop_ends_all_access(pair: &mut Pair<'_>) {
    pair.b.memory.put(0, &pattern(5, LARGE + 16));
    pair.a.post_recv(LARGE, 8);
    pair.a.read(pair.b.remote(0), pair.a.local(0, LARGE), SIGNALLED);
    pair.a.ring();
    pair.a.end.queue().stop().expect("stopping");
    pair.a.memory.clear(0, LARGE);

    pair.b.write(pair.b.source(0, 8), pair.a.remote(LARGE + 8), None, QUIET);
    pair.b.send(pair.b.source(0, 8), SIGNALLED);
    // The doorbell may already know that the connection has gone.
    let _ = pair.b.end.queue().ring();
    pair.linger();
    pair.a.memory.assert_clear(0, LARGE + 16, "after stopping");
    pair.a.end.queue().stop().expect("stopping again");
}
