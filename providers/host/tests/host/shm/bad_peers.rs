//! Peers that misuse the socket or the memory. Each harms only its own channel.

use std::io::{IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use immring::{ErrorKind, Listener};
use immring_core::racy;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fstat, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};

use super::{config, listen, pair, shared_mappings};
use crate::rig::join;
use crate::support::*;

/// A dialler that has been greeted, and will answer with the listener's own greeting.
struct Impostor {
    socket: OwnedFd,
    greeting: [u8; 24],
    /// The listener's.
    file: OwnedFd,
}

impl Impostor {
    fn connect(listener: &Listener, name: &str) -> OwnedFd {
        let abstractly = |name: &str| SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap();
        let flags = SocketFlags::CLOEXEC;
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).unwrap();
        let bind = |port| net::bind(&socket, &abstractly(&format!("{name}:{port}"))).ok();
        (1..1024).find_map(bind).unwrap();
        let name = format!("immring/listener/{}", listener.local_addr());
        net::connect(&socket, &abstractly(&name)).unwrap();
        socket
    }

    fn greeted_by(listener: &Listener) -> Self {
        let socket = Self::connect(listener, "immring/dialler/127.0.0.1");
        eventually(|| {
            assert!(done(listener.try_accept()).is_none());
            readable(&[socket.as_fd()], MOMENT).then_some(())
        });
        let (mut greeting, mut space) = ([0; 24], [MaybeUninit::uninit(); 64]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let into = &mut [IoSliceMut::new(&mut greeting)];
        net::recvmsg(&socket, into, &mut control, RecvFlags::CMSG_CLOEXEC).unwrap();
        let Some(RecvAncillaryMessage::ScmRights(mut passed)) = control.drain().next() else {
            panic!("no descriptor came")
        };
        Self { file: passed.next().unwrap(), socket, greeting }
    }

    fn size(&self) -> u64 {
        fstat(&self.file).unwrap().st_size as u64
    }

    fn send(&self, bytes: &[u8], passed: OwnedFd) {
        let (mut space, passed) = ([MaybeUninit::uninit(); 64], [passed.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&passed)));
        net::sendmsg(&self.socket, &[IoSlice::new(bytes)], &mut control, SendFlags::empty())
            .unwrap();
    }
}

fn memfd(size: u64, seals: SealFlags) -> OwnedFd {
    let file = memfd_create("impostor", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&file, size).unwrap();
    fcntl_add_seals(&file, seals).unwrap();
    file
}

/// The first takes as long to close as the second stays open.
fn lingering() -> (OwnedFd, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    stream.set_nonblocking(true).unwrap();
    while stream.write(&[0; 1 << 16]).is_ok() {}
    sockopt::set_socket_linger(&stream, Some(PATIENCE)).unwrap();
    (stream.into(), listener.accept().unwrap().0)
}

#[track_caller]
fn assert_refused(listener: &Listener, expected: ErrorKind) {
    let start = Instant::now();
    assert_eq!(kind(listener.accept_timeout(PATIENCE)), expected);
    assert!(start.elapsed() < PATIENCE / 2, "the listener was held up");
    let (a, b) = join(listener, &config());
    assert_works(&a, &b);
}

#[test]
fn a_peer_cannot_shrink_memory() {
    let listener = listen(&config());
    let files: [fn(u64) -> OwnedFd; 4] = [
        |size| memfd(size, SealFlags::empty()),
        |size| memfd(size, SealFlags::GROW | SealFlags::SEAL),
        |size| memfd(size - 4096, SealFlags::SHRINK),
        |_| std::io::pipe().unwrap().0.into(),
    ];
    for file in files {
        let impostor = Impostor::greeted_by(&listener);
        assert_eq!(ftruncate(&impostor.file, 0), Err(Errno::PERM));
        impostor.send(&impostor.greeting, file(impostor.size()));
        assert_refused(&listener, ErrorKind::Protocol);
    }
}

#[test]
fn a_stranger_is_named() {
    let listener = listen(&config());
    for name in ["somebody", "immring/dialler/127.0.0.2"] {
        let _socket = Impostor::connect(&listener, name);
        assert_refused(&listener, ErrorKind::Stranger);
    }
    let impostor = Impostor::greeted_by(&listener);
    impostor.send(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", memfd(impostor.size(), SealFlags::SHRINK));
    assert_refused(&listener, ErrorKind::Stranger);
}

#[test]
fn a_descriptor_that_is_slow_to_close_holds_nobody_up() {
    // A process that another test starts could be the last to close it.
    if !alone() {
        return;
    }
    let listener = listen(&config());
    for is_behind_another in [false, true] {
        let (impostor, (slow, _reader)) = (Impostor::greeted_by(&listener), lingering());
        if is_behind_another {
            impostor.send(&impostor.greeting, memfd(0, SealFlags::empty()));
        }
        impostor.send(&impostor.greeting, slow);
        assert_refused(&listener, ErrorKind::Protocol);
    }
}

#[test]
fn scribbling_ends_only_its_own_channel() {
    if !alone() {
        return;
    }
    let (c, d) = pair(&config());
    let others = shared_mappings();
    for seed in 0..20 {
        let (a, b) = pair(&config().ring_size(4096));
        assert_works(&a, &b);
        for range in shared_mappings().into_iter().filter(|range| !others.contains(range)) {
            let (noise, start) = (pattern(seed, range.len()), range.start as *mut u8);
            // SAFETY: the channels keep this mapped, and a peer could do the same at any time.
            unsafe { racy::copy(noise.as_ptr(), start, noise.len()) };
        }
        // The first end to notice leaves, which the other may then hear of first.
        let kinds = [kind(a.recv()), kind(b.recv())];
        assert!(kinds.contains(&ErrorKind::Protocol), "{kinds:?}");
        assert!(kinds.iter().all(|it| [ErrorKind::Protocol, ErrorKind::Disconnected].contains(it)));
        assert_works(&c, &d);
    }
}
