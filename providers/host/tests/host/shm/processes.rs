//! Two real processes, one of which is killed, stopped or asleep.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, io, thread};

use immring::transfer::{Rights, Token, Transfer};
use immring::{Channel, Config, ErrorKind, Listener, Notify};
use rustix::process::{Pid, Signal, kill_process};

use super::{config, listen};
use crate::rig::patient;
use crate::support::*;

const PEER: &str = "IMMRING_TEST_SHM_LISTENER";
const TIMEOUT: Duration = Duration::from_millis(100);

struct Peer(Child);

impl Peer {
    /// Runs the current test again in a new process, where this call plays `part` and exits.
    fn playing(config: &Config, part: impl FnOnce(Channel)) -> (Self, Channel) {
        if let Ok(address) = env::var(PEER) {
            part(patient(Channel::connect(address, config).unwrap()));
            std::process::exit(0);
        }
        let listener = listen(config);
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
        command.env(PEER, listener.local_addr().to_string());
        let peer = Self(command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap());
        (peer, patient(listener.accept_timeout(PATIENCE).unwrap()))
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// Ends its [`sleep`] too.
    fn succeeds(mut self) {
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// In the peer: makes no call until the test is done with it.
fn sleep() {
    assert_eq!(io::stdin().read(&mut [0]).unwrap(), 0);
}

fn streams_cross(notify: Notify) {
    let (peer, channel) = Peer::playing(&config().notify(notify), |it| exchange(it, 5000));
    exchange(channel, 5000);
    peer.succeeds();
}

#[test]
fn streams_cross_by_immediates() {
    streams_cross(Notify::Imm);
}

#[test]
fn streams_cross_by_sends() {
    streams_cross(Notify::Send);
}

#[test]
fn streams_cross_by_polling() {
    streams_cross(Notify::Poll);
}

/// Its forked child lives on, and must not keep the connection or the address alive.
#[test]
fn a_killed_peer_is_noticed_after_all_that_it_sent() {
    let config = config().peer_timeout(None);
    let (mut peer, channel) = Peer::playing(&config, |channel| {
        let listener = listen(&config);
        // SAFETY: the child only reads, and never returns.
        if unsafe { libc::fork() } == 0 {
            _ = rustix::io::read(io::stdin(), &mut [0]);
            // SAFETY: it has no precondition.
            unsafe { libc::_exit(0) };
        }
        channel.send(listener.local_addr().to_string().as_bytes()).unwrap();
        (0..50).for_each(|n| channel.send(&nth(n)).unwrap());
        kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
    });
    let _childs_input = peer.0.stdin.take();
    assert!(!peer.0.wait().unwrap().success());
    let address = String::from_utf8(next(&channel)).unwrap();
    (0..50).for_each(|n| assert_eq!(next(&channel), nth(n)));
    assert_eq!(kind(promptly(|| channel.recv())), ErrorKind::Disconnected);
    // The child may still be letting go of it.
    eventually(|| Listener::bind(&address, &config).ok());
}

#[test]
fn a_stopped_peer_is_not_dead() {
    let (peer, channel) = Peer::playing(&config().peer_timeout(Some(TIMEOUT)), |channel| {
        let shared = channel.shared_buffer(1 << 20).unwrap();
        let grant = shared.grant(.., Rights::WRITE).unwrap();
        channel.send(&grant.token().to_bytes()).unwrap();
        assert_eq!(next(&channel), b"written");
        assert!(shared.to_vec() == pattern(1, 1 << 20));
        assert!(channel.recv().unwrap().is_none());
        channel.close().unwrap();
    });
    let token = Token::from_bytes(&next(&channel)).unwrap();
    peer.signal(Signal::STOP);
    rustix::process::waitpid(
        Some(Pid::from_child(&peer.0)),
        rustix::process::WaitOptions::UNTRACED,
    )
    .unwrap();
    let write = Transfer::write(buffer_of(&channel, &pattern(1, 1 << 20)), token);
    channel.start(write, Some(b"written")).unwrap();
    channel.set_recv_timeout(Some(5 * TIMEOUT));
    assert_eq!(kind(channel.recv()), ErrorKind::TimedOut);
    peer.signal(Signal::CONT);
    let channel = patient(channel);
    channel.finish().unwrap().unwrap().into_result().unwrap();
    channel.close().unwrap();
    peer.succeeds();
}

#[test]
fn what_was_shut_down_needs_neither_end_to_run() {
    let (peer, channel) = Peer::playing(&config(), |channel| {
        sleep();
        (0..50).for_each(|n| assert_eq!(next(&channel), nth(n)));
        assert!(channel.recv().unwrap().is_none());
    });
    peer.signal(Signal::STOP);
    (0..50).for_each(|n| channel.send(&nth(n)).unwrap());
    channel.shutdown().unwrap();
    drop(channel);
    peer.signal(Signal::CONT);
    peer.succeeds();
}

#[test]
fn a_grant_is_read_while_its_program_makes_no_call() {
    const LEN: usize = 64 << 20;
    let (peer, channel) = Peer::playing(&config().peer_timeout(None), |channel| {
        let shared = buffer_of(&channel, &pattern(2, LEN)).into_shared();
        let grant = shared.grant(.., Rights::READ).unwrap();
        channel.send(&grant.token().to_bytes()).unwrap();
        sleep();
    });
    let token = Token::from_bytes(&next(&channel)).unwrap();
    let read =
        promptly(|| carry_out(&channel, Transfer::read(token, channel.buffer(LEN).unwrap())));
    assert!(*read.into_result().unwrap() == pattern(2, LEN));
    peer.succeeds();
}

#[test]
fn a_transfer_and_its_message_leave_while_their_program_makes_no_call() {
    const LEN: usize = 2 << 20;
    let (peer, channel) = Peer::playing(&config().peer_timeout(None), |channel| {
        let token = Token::from_bytes(&next(&channel)).unwrap();
        let write = Transfer::write(buffer_of(&channel, &pattern(3, LEN)), token);
        channel.start(write, Some(b"written")).unwrap();
        sleep();
    });
    let shared = channel.shared_buffer(LEN).unwrap();
    let grant = shared.grant(.., Rights::WRITE).unwrap();
    channel.send(&grant.token().to_bytes()).unwrap();
    assert_eq!(promptly(|| next(&channel)), b"written");
    assert!(shared.to_vec() == pattern(3, LEN));
    peer.succeeds();
}
