//! How many system calls it takes to wake a receiver that sleeps.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{mem, thread};

use immring::{Channel, Event, Hub, Interest};

use crate::rig::Rig;
use crate::support::*;

/// Not tcp, where every look at the queue is a read of the socket.
macro_rules! wherever_queues_are_memory {
    ($($scenario:ident),* $(,)?) => {
        in_guest!($($scenario),*);
        mod on_model {
            $(#[test]
            #[ignore = "needs the mlx5 model: run `cargo xtask test`"]
            fn $scenario() {
                super::$scenario(&crate::rig::Rig::from_environment());
            })*
        }
        mod on_shm {
            $(#[test]
            fn $scenario() {
                super::$scenario(&crate::rig::Rig::Software(immring::Transport::SHM));
            })*
        }
    };
}

wherever_queues_are_memory!(
    blocking_takes_two,
    a_split_half_takes_two,
    an_event_loop_takes_three,
    a_hub_takes_three,
    tokio_takes_three,
);

const MESSAGES: usize = 15;

/// From now on, each system call of this thread waits for an answer on the descriptor.
fn report_system_calls() -> OwnedFd {
    let (code, k) = ((libc::BPF_RET | libc::BPF_K) as u16, libc::SECCOMP_RET_USER_NOTIF);
    let program =
        libc::sock_fprog { len: 1, filter: &mut libc::sock_filter { code, jt: 0, jf: 0, k } };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the program is valid, and the kernel copies it. The result is a new descriptor.
    unsafe {
        let listener = libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program);
        assert!(listener >= 0, "{}", std::io::Error::last_os_error());
        OwnedFd::from_raw_fd(listener as i32)
    }
}

/// Lets the next system call go ahead, once `note` has seen its number.
fn allow_one(listener: &OwnedFd, note: impl FnOnce(i64)) {
    // SAFETY: zero is valid for both structures, and each is what its request takes.
    unsafe {
        let mut call: libc::seccomp_notif = mem::zeroed();
        if libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) == 0 {
            note(call.data.nr.into());
            let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
            let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
            libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer);
        }
    }
}

/// Sends a message whenever `receive` has been quiet for a while. Most of them must cost it no more
/// than `budget`: a few also pay for credits, or for the keepalive.
fn check(rig: &Rig, budget: usize, sender: &Channel, mut receive: impl FnMut() + Send) {
    let (listener, received) = (OnceLock::new(), AtomicUsize::new(0));
    let mut calls = vec![Vec::new(); MESSAGES + 1];
    thread::scope(|scope| {
        let receiver = scope.spawn(|| {
            listener.set(report_system_calls()).unwrap();
            for _ in 0..MESSAGES {
                receive();
                received.fetch_add(1, SeqCst);
            }
        });
        let (listener, mut sent) = (eventually(|| listener.get()), 0);
        // It hangs up once the thread has made its last call.
        while !(receiver.is_finished() && has_hung_up(listener)) {
            if readable(&[listener.as_fd()], Duration::from_millis(20)) {
                allow_one(listener, |number| calls[received.load(SeqCst)].push(number));
            } else if sent == received.load(SeqCst) && sent < MESSAGES {
                sender.send(b"wake up").unwrap();
                sent += 1;
            }
        }
    });
    calls.pop();
    // A clock that the kernel does not map is the machine's cost.
    calls.iter_mut().for_each(|it| it.retain(|&number| number != libc::SYS_clock_gettime));
    calls.sort_by_key(Vec::len);
    let usual = &calls[MESSAGES / 2];
    // rxe alone is armed through the kernel.
    let arming = usize::from(rig.is_emulated() && !rig.is_iwarp());
    println!("{} system calls: {usual:?}", usual.len());
    assert!((1..=budget + arming).contains(&usual.len()), "{calls:?}");
}

fn has_hung_up(listener: &OwnedFd) -> bool {
    let mut poll = [rustix::event::PollFd::new(listener, rustix::event::PollFlags::IN)];
    rustix::event::poll(&mut poll, Some(&Default::default())).unwrap();
    poll[0].revents().contains(rustix::event::PollFlags::HUP)
}

fn blocking_takes_two(rig: &Rig) {
    let (a, b) = rig.pair(&rig.config());
    check(rig, 2, &a, move || drop(b.recv().unwrap().unwrap()));
}

fn a_split_half_takes_two(rig: &Rig) {
    let (a, b) = rig.pair(&rig.config());
    let (_sender, receiver) = b.split();
    check(rig, 2, &a, || drop(receiver.recv().unwrap().unwrap()));
}

fn an_event_loop_takes_three(rig: &Rig) {
    let (a, b) = rig.pair(&rig.config());
    check(rig, 3, &a, move || {
        while b.arm(Interest::READABLE).unwrap().is_empty() {
            assert!(readable(&[b.as_fd()], PATIENCE));
        }
        drop(b.try_recv().unwrap().unwrap());
    });
}

fn a_hub_takes_three(rig: &Rig) {
    let mut hub = Hub::new(&rig.config()).unwrap();
    let (address, config) = (hub.listen(rig.any_port()).unwrap(), rig.config());
    let dialling = thread::spawn(move || Channel::connect(address, &config).unwrap());
    while !dialling.is_finished() {
        _ = hub.wait(Some(MOMENT));
    }
    check(rig, 3, &dialling.join().unwrap(), move || {
        while !matches!(hub.wait(Some(PATIENCE)).unwrap(), Event::Ready(id) if done(hub.get(id).unwrap().try_recv()).is_some())
        {
        }
    });
}

fn tokio_takes_three(rig: &Rig) {
    let (a, b) = rig.pair(&rig.config());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let b = runtime.block_on(async { immring::tokio::Channel::from_std(b) }).unwrap();
    check(rig, 3, &a, || drop(runtime.block_on(b.recv()).unwrap().unwrap()));
}
