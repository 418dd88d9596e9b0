//! What goes on while the application makes no call.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, panic, thread};

use immring::transfer::{Rights, Transfer};
use immring::{Channel, Config, ErrorKind, Interest};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::support::*;

/// No tick makes up for a lost wake-up.
fn untimed() -> Config {
    config().peer_timeout(None)
}

/// Long enough for the thread to find a channel left alone.
fn rest() {
    thread::sleep(Duration::from_millis(100));
}

fn deputies() -> Vec<PathBuf> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let name = |task: &PathBuf| fs::read_to_string(task.join("comm")).unwrap_or_default();
    tasks.filter(|task| name(task) == "immring-deputy\n").collect()
}

fn wake_ups() -> u128 {
    let status = fs::read_to_string(deputies()[0].join("status")).unwrap();
    let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    count.unwrap().trim().parse().unwrap()
}

#[test]
fn a_read_of_64_mib_finishes_while_the_granting_program_makes_no_call() {
    const LEN: usize = 64 << 20;
    let (owner, reader) = pair(&untimed());
    let (mut shared, bytes) = (owner.shared_buffer(LEN).unwrap(), pattern(1, LEN));
    shared.copy_from(0, &bytes);
    let grant = shared.grant(.., Rights::READ).unwrap();
    let read = Transfer::read(grant.token(), reader.buffer(LEN).unwrap());
    assert!(*carry_out(&reader, read).unwrap() == bytes);
}

#[test]
fn a_program_that_only_sends_still_serves_its_grants() {
    let (owner, reader) = pair(&untimed().receives(32_768).send_depth(32_768));
    let shared = owner.shared_buffer(8).unwrap();
    let grant = shared.grant(.., Rights::READ).unwrap();
    reader.start(Transfer::read(grant.token(), reader.buffer(8).unwrap()), None).unwrap();
    // Too few for the sender to need a completion.
    let served = (0..16_000).any(|_| {
        owner.send(b"").unwrap();
        thread::sleep(Duration::from_micros(200));
        reader.try_finish().is_ok()
    });
    assert!(served);
}

#[test]
fn bytes_that_the_socket_had_no_room_for_leave_without_another_call() {
    let (sender, receiver) = pair(&untimed().ring_size(32 << 20));
    let message = pattern(2, 4 << 20);
    rest();
    for _ in 0..7 {
        let mut slot = sender.reserve(message.len()).unwrap();
        slot.copy_from_slice(&message);
        slot.commit();
    }
    sender.flush().unwrap();
    (0..7).for_each(|_| assert!(next(&receiver) == message));
}

#[test]
fn an_armed_channel_is_readable_even_if_the_thread_has_emptied_its_socket() {
    let (sender, receiver) = pair(&untimed());
    assert!(receiver.arm(Interest::READABLE).unwrap().is_empty());
    sender.send(b"hello").unwrap();
    // The answer to its READ shows that the thread has read all before it.
    sender.shutdown().unwrap();
    let descriptor = receiver.as_fd();
    let mut polled = [PollFd::new(&descriptor, PollFlags::IN)];
    assert_eq!(poll(&mut polled, Some(&Timespec::try_from(PATIENCE).unwrap())), Ok(1));
    assert_eq!(next(&receiver), b"hello");
}

#[test]
fn a_revoke_is_final_while_the_thread_is_placing_a_write() {
    const LEN: usize = 32 << 20;
    let (owner, writer) = pair(&untimed());
    let mut shared = owner.shared_buffer(LEN).unwrap();
    let grant = shared.grant(.., Rights::WRITE).unwrap();
    let (token, mut buffer) = (grant.token(), writer.buffer(LEN).unwrap());
    buffer.fill(1);
    let write_until_refused = move || loop {
        match carry_out(&writer, Transfer::write(buffer, token)) {
            Ok(written) => buffer = written,
            Err(error) => return error,
        }
    };
    let revoke_midway = || {
        let (start, mut byte) = (Instant::now(), [0]);
        while shared.copy_to(LEN / 4, &mut byte) == 1 && byte == [0] {
            assert!(start.elapsed() < PATIENCE);
            thread::sleep(Duration::from_micros(100));
        }
        grant.revoke().unwrap();
        shared.copy_from(0, &vec![2; LEN]);
    };
    let (_, error) = both(revoke_midway, write_until_refused);
    assert_eq!(error.kind(), ErrorKind::Access, "{error}");
    assert!(shared.to_vec().iter().all(|&byte| byte == 2));
}

#[test]
fn the_thread_starts_late_and_once_and_wakes_for_no_message() {
    if !alone() {
        return;
    }
    let simulated = Channel::pair(&Config::new()).unwrap();
    rest();
    assert_eq!(deputies().len(), 0);
    drop(simulated);

    let [(a, b), _idle] = [(); 2].map(|()| pair(&untimed()));
    // On a busy machine it may take longer to come to rest.
    let is_asleep = |_| (wake_ups(), rest(), wake_ups());
    assert!((0..100).map(is_asleep).any(|(before, (), after)| before == after));
    assert_eq!(deputies().len(), 1);

    let (start, before) = (Instant::now(), wake_ups());
    for _ in 0..10_000 {
        for (from, to) in [(&a, &b), (&b, &a)] {
            from.send(b"ping").unwrap();
            assert_eq!(next(to), b"ping");
        }
    }
    // A look each millisecond at most, and a few more whenever this thread loses its CPU.
    let (woken, allowed) = (wake_ups() - before, 2 * start.elapsed().as_millis() + 10);
    assert!(woken <= allowed, "{woken} wake-ups in {:?}", start.elapsed());
}

#[test]
fn a_forked_child_starts_its_own_thread_and_leaves_the_parents_sockets_alone() {
    if !alone() {
        return;
    }
    let inherited = pair(&untimed());
    inherited.0.send(b"before").unwrap();
    // SAFETY: the C library's allocator survives a fork, and the child never returns.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| {
            assert_eq!(inherited.1.recv().unwrap_err().kind(), ErrorKind::Forked);
            drop(inherited);
            let (a, b) = pair(&untimed());
            write_and_read_back(&a, &b, 100_000);
        }));
        // SAFETY: it ends the child without running the parent's clean-up.
        unsafe { libc::_exit(outcome.is_err().into()) };
    }
    let mut status = -1;
    // SAFETY: it writes one integer.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    let (a, b) = inherited;
    assert_eq!(next(&b), b"before");
    rest();
    write_and_read_back(&a, &b, 100_000);
    close_both(a, b);
}
