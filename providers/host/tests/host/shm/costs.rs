//! What a channel takes from the system. Each test has a process to itself.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use immring::{Channel, Notify};

use super::{config, listen, pair, shared_mappings};
use crate::rig::join;
use crate::support::*;

/// From now on, any system call of this thread kills the process, except one that sleeps.
fn forbid_system_calls() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_clock_nanosleep as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        // The sleep goes on by this, once a leak checker has stopped the thread.
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_restart_syscall as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(BPF_RET, 0, libc::SECCOMP_RET_KILL_PROCESS),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program is valid, and the kernel copies it.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }, 0);
}

#[test]
fn messages_take_no_system_call_while_both_ends_are_awake() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if !alone() {
        return;
    }
    // The timer runs, but its first tick must not fall within a slow run.
    let config = config().peer_timeout(Some(Duration::from_secs(3600)));
    let modes = [Notify::Imm, Notify::Send, Notify::Poll];
    let pairs = modes.map(|it| pair(&config.clone().notify(it)));
    let cross = |from: &Channel, to: &Channel, len: usize| {
        // Credits go both ways first: a call that is refused may ask whether the peer is there.
        [from, to, from].iter().for_each(|end| end.try_flush().unwrap());
        from.try_send(&[7; 2000][..len]).unwrap();
        assert_eq!(to.try_recv().unwrap().unwrap().len(), len);
    };
    // Several times round the rings and the queues: one way, and then both.
    let converse = move |(a, b): &(Channel, Channel)| {
        for round in 0..4000 {
            cross(a, b, round % 2000);
            if round >= 2000 {
                cross(b, a, 64);
            }
        }
    };
    thread::spawn(move || {
        // The handshake leaves both ends armed.
        pairs.iter().for_each(converse);
        forbid_system_calls();
        pairs.iter().for_each(converse);
        DONE.store(true, SeqCst);
        thread::sleep(Duration::from_secs(86_400));
    });
    eventually(|| DONE.load(SeqCst).then_some(()));
}

#[test]
fn a_channel_takes_little_and_leaves_nothing() {
    if !alone() {
        return;
    }
    let count = |folder| fs::read_dir(folder).unwrap().count();
    let sockets = || {
        let links = fs::read_dir("/proc/self/fd").unwrap().map(|fd| fs::read_link(fd?.path()));
        links.flatten().filter(|link| link.to_string_lossy().starts_with("socket:")).count()
    };
    // The thread stays, with its descriptors.
    drop(pair(&config()));
    let before = (count("/proc/self/fd"), count("/proc/self/task"), sockets());

    let config = config().ring_size(4096);
    let listener = listen(&config);
    let (address, listening) = (listener.local_addr(), sockets());
    let pairs: Vec<_> = (0..20).map(|_| join(&listener, &config)).collect();
    pairs.iter().for_each(|(a, b)| assert_works(a, b));
    assert_eq!(sockets() - listening, 2 * 2 * pairs.len());
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let field = |name| {
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
    };
    // Each end's memory counts twice here, since the peer is in the same process.
    let pages = field("RssShmem:") / rustix::param::page_size();
    assert!(pages <= 4 * 2 * 2 * pairs.len(), "{pages} pages");
    assert_eq!((field("VmLck:"), field("VmPin:")), (0, 0));

    drop((pairs, listener));
    assert_eq!((count("/proc/self/fd"), count("/proc/self/task"), sockets()), before);
    assert_eq!(shared_mappings(), []);
    let names = fs::read_to_string("/proc/net/unix").unwrap();
    assert!(!names.contains(&format!("immring/listener/{address}\n")));
}
