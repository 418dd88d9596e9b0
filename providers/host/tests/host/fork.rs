//! What a forked child finds. Nothing that it does may crash it, or harm the parent.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use immring::transfer::{Rights, Transfer};
use immring::{Connecting, ErrorKind, Interest, Listener, Notify, Result};

use crate::hub::echo_and_close;
use crate::rig::{Rig, join};
use crate::server::Server;
use crate::support::*;

everywhere!(
    a_child_may_read_and_drop_what_it_inherits,
    every_call_on_a_channel_is_refused,
    a_latest_value_channel_is_refused,
    a_child_does_not_wait_for_a_thread_that_it_lacks,
);

in_guest!(a_child_that_ran_no_fork_handler_harms_nothing);

/// Gives `state` to `child` in a forked copy of this process, and returns the parent's copy.
#[track_caller]
pub(crate) fn in_child<T>(state: T, child: impl FnOnce(T)) -> T {
    in_child_of(libc::fork, state, child)
}

#[track_caller]
fn in_child_of<T>(fork: unsafe extern "C" fn() -> i32, state: T, child: impl FnOnce(T)) -> T {
    let mut status = -1;
    // SAFETY: the C library's allocator survives a fork, and the child never returns.
    unsafe {
        match fork() {
            0 => {
                libc::alarm(PATIENCE.as_secs() as u32);
                libc::_exit(catch_unwind(AssertUnwindSafe(|| child(state))).is_err().into())
            }
            pid => assert_eq!(libc::waitpid(pid, &mut status, 0), pid),
        }
    }
    assert_eq!(status, 0, "the child failed");
    state
}

#[track_caller]
pub(crate) fn assert_forked<T>(result: Result<T>) {
    assert_eq!(kind(result.map(drop)), ErrorKind::Forked);
}

/// The kernel's ioctls work in any child, so its drops could destroy the parent's queues.
fn a_child_that_ran_no_fork_handler_harms_nothing(rig: &Rig) {
    unsafe extern "C" fn clone() -> i32 {
        // SAFETY: it is a fork. The test is alone, so no other thread holds the allocator's lock.
        unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) as i32 }
    }
    if !alone() {
        return;
    }
    for rig in [rig.clone(), rig.through_verbs()] {
        let (a, b) = in_child_of(clone, rig.pair(&rig.sleepy()), drop);
        assert_works(&a, &b);
        in_child_of(clone, a, |a| assert_forked(a.send(b"")));
    }
}

fn a_child_may_read_and_drop_what_it_inherits(rig: &Rig) {
    for notify in [Notify::Auto, Notify::Poll] {
        let (a, b) = rig.pair(&rig.small().notify(notify));
        (0..3).for_each(|n| a.send(&pattern(n, 300)).unwrap());
        let messages = [(); 3].map(|()| b.recv().unwrap().unwrap());
        let mut slot = b.reserve(4).unwrap();
        slot.copy_from_slice(b"mine");
        let (buffer, shared) = (buffer_of(&b, &[1; 64]), buffer_of(&b, &[2; 64]).into_shared());
        let grant = shared.grant(.., Rights::READ).unwrap();

        let inherited = (messages, slot, buffer, shared, grant);
        let (messages, slot, buffer, shared, grant) = in_child(inherited, |inherited| {
            let ([first, second, third], mut slot, mut buffer, mut shared, grant) = inherited;
            assert_eq!(second.to_vec(), [0; 300]);
            drop((second, first, third));
            slot.fill(9);
            slot.commit();
            buffer.fill(9);
            assert_eq!(shared.to_vec(), [0; 64]);
            shared.copy_from(0, &buffer);
            assert_forked(shared.grant(.., Rights::READ));
            assert_forked(grant.revoke());
        });

        (0..3).for_each(|n| assert_eq!(messages[n].to_vec(), pattern(n, 300)));
        assert!(*buffer == [1; 64] && shared.to_vec() == [2; 64]);
        slot.commit();
        b.flush().unwrap();
        assert_eq!(next(&a), b"mine");
        let read = carry_out(&a, Transfer::read(grant.token(), a.buffer(64).unwrap()));
        assert_eq!(*read.into_result().unwrap(), [2; 64]);
    }
}

fn every_call_on_a_channel_is_refused(rig: &Rig) {
    let (a, b) = in_child(rig.pair(&rig.sleepy()), |(a, b)| {
        assert_forked(a.send(b""));
        assert_forked(a.try_send(b""));
        assert_forked(a.reserve(1));
        assert_forked(a.try_reserve(1));
        assert_forked(a.flush());
        assert_forked(a.try_flush());
        assert_forked(a.recv());
        assert_forked(a.try_recv());
        assert_forked(a.wait(Interest::all(), None));
        assert_forked(a.arm(Interest::all()));
        assert_forked(a.buffer(1));
        assert_forked(a.shared_buffer(1));
        assert_forked(a.finish());
        assert_forked(a.try_finish());
        assert_forked(a.shutdown());
        assert_forked(a.try_shutdown());
        assert_forked(a.try_close());
        assert!(format!("{a:?} {:?}", a.stats()).contains(a.device()));
        assert_forked(a.close());
        #[cfg(feature = "tokio")]
        assert_forked(immring::tokio::Channel::from_std(b));
        #[cfg(not(feature = "tokio"))]
        drop(b);
    });
    let grant = b.shared_buffer(8).unwrap().grant(.., Rights::READ).unwrap();
    let read = || Transfer::read(grant.token(), a.buffer(8).unwrap());
    drop(in_child((read(), read()), |(one, other)| {
        assert_forked(a.start(one, None).map_err(Into::into));
        assert_forked(a.try_start(other, None).map_err(Into::into));
    }));
    both(|| exchange(a, 20), || exchange(b, 20));
}

fn a_latest_value_channel_is_refused(rig: &Rig) {
    let (mut writer, mut reader) =
        in_child(rig.latest_pair(&rig.config()), |(mut writer, mut reader)| {
            assert_forked(writer.publish(&1));
            assert_forked(writer.flush());
            assert_forked(writer.try_flush());
            assert_forked(writer.close());
            assert_forked(reader.latest());
            assert_forked(reader.wait_for_change(None));
            assert_forked(reader.close());
        });
    writer.publish(&2u64).unwrap();
    assert_eq!(reader.wait_for_change(Some(PATIENCE)).unwrap(), Some(2));
}

/// Runs `work` while another thread repeats `call`, and so mostly holds the lock that it takes.
fn while_busy<T>(call: impl Fn() + Sync, work: impl FnOnce() -> T) -> T {
    let (busy, stop) = (AtomicBool::new(false), AtomicBool::new(false));
    let repeat = || {
        while !stop.load(Relaxed) {
            call();
            busy.store(true, Relaxed);
        }
    };
    let work = || {
        eventually(|| busy.load(Relaxed).then_some(()));
        let outcome = catch_unwind(AssertUnwindSafe(work));
        stop.store(true, Relaxed);
        outcome.unwrap()
    };
    both(work, repeat).0
}

fn a_child_does_not_wait_for_a_thread_that_it_lacks(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small());
    let (sender, receiver) = b.split();
    a.send(b"held").unwrap();
    let mut inherited = (sender, receiver.recv().unwrap().unwrap());
    for _ in 0..3 {
        let child = |(sender, message): (immring::Sender, _)| {
            assert_forked(sender.send(b""));
            assert_forked(sender.try_send(b""));
            assert_forked(sender.try_reserve(1));
            assert_forked(sender.try_flush());
            assert_forked(receiver.try_recv());
            assert_forked(receiver.close());
            sender.set_timeout(None);
            assert_eq!((sender.max_message(), sender.stats()), (1024, receiver.stats()));
            drop((sender, message));
        };
        let call = || assert!(done(receiver.try_recv()).is_none());
        inherited = while_busy(call, || in_child(inherited, child));
    }
    inherited.0.send(&inherited.1.to_vec()).unwrap();
    assert_eq!(next(&a), b"held");
}

mod listening {
    use super::*;

    on_devices!(listeners_and_hubs_are_refused);

    fn listeners_and_hubs_are_refused(rig: &Rig) {
        let config = rig.sleepy();
        let listener = Listener::bind(rig.any_port(), &config).unwrap();
        let call = || assert!(done(listener.try_accept()).is_none());
        while_busy(call, || in_child((), |()| assert_forked(listener.accept())));

        let mut server = Server::new(rig, &config);
        let [(first, id), (second, _)] = [(); 2].map(|()| server.connect(&config));
        let connecting = Connecting::start(listener.local_addr(), &config).unwrap();
        let (mut server, listener, connecting) = in_child(
            (server, listener, connecting),
            |(Server { mut hub, address, .. }, _, mut connecting)| {
                assert_forked(connecting.try_finish());
                assert_forked(hub.wait(None));
                assert_forked(hub.try_wait());
                assert_forked(hub.listen(rig.any_port()));
                assert_forked(hub.connect(address));
                assert_forked(hub.get(id).unwrap().try_recv());
                hub.requeue(id);
                assert!(hub.remove(id));
            },
        );

        let (a, b) =
            both(|| connecting.finish().unwrap(), || listener.accept_timeout(PATIENCE).unwrap());
        assert_works(&a, &b);
        close_both(a, b);
        drop(join(&listener, &config));
        both(|| server.serve_until(2), || [first, second].map(echo_and_close));
        assert_eq!(server.endings, [Ok(()); 2]);
    }
}
