//! Unix sockets that never block, whatever the peer does.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType,
    sockopt,
};

use super::inherited::Descriptor;
use crate::transport::threads;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// A peer that shares a socket could clear its flags, so each call brings its own.
const SEND: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);
const RECEIVE: RecvFlags = RecvFlags::DONTWAIT.union(RecvFlags::CMSG_CLOEXEC);
/// The most descriptors that Linux passes at once.
const MOST_PASSED: usize = 253;

#[derive(Debug)]
pub(super) struct Socket(Descriptor);

impl Socket {
    pub(super) fn new(kind: SocketType) -> Result<Self> {
        Descriptor::open(|| net::socket_with(AddressFamily::UNIX, kind, FLAGS, None)).map(Self)
    }

    /// One end to keep, and one to pass on.
    pub(super) fn pair() -> Result<(Self, OwnedFd)> {
        let (own, other) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
        Ok((Self(Descriptor::open(|| Ok(own))?), other))
    }

    /// Whether a passed descriptor is the kind of socket that these are.
    pub(super) fn is_fit(fd: BorrowedFd<'_>) -> bool {
        sockopt::socket_domain(fd) == Ok(AddressFamily::UNIX)
            && sockopt::socket_type(fd) == Ok(SocketType::STREAM)
            && net::getpeername(fd).is_ok()
    }

    /// `fd` [is fit](Self::is_fit).
    pub(super) fn adopt(fd: OwnedFd) -> Result<Self> {
        Descriptor::open(|| Ok(fd)).map(Self)
    }

    pub(super) fn accept(&self) -> Result<Option<Self>> {
        unless_again(Descriptor::open(|| net::accept_with(self, FLAGS)).map(Self))
    }

    /// The peer's effective user, when it listened or dialled.
    pub(super) fn peer_user(&self) -> std::io::Result<u32> {
        // rustix cannot hold the process id 0, which a peer in another namespace has.
        let mut peer = libc::ucred { pid: 0, uid: !0, gid: !0 };
        let (fd, mut len) = (self.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        let into = (&raw mut peer).cast();
        // SAFETY: the option's value is that structure, whose length is given.
        match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) } {
            0 => Ok(peer.uid),
            _ => Err(std::io::Error::last_os_error()),
        }
    }

    /// Sends a few bytes, with up to two descriptors.
    pub(super) fn send(&self, bytes: &[u8], passed: &[BorrowedFd<'_>]) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(passed)));
        net::sendmsg(self, &[IoSlice::new(bytes)], &mut control, SEND).map(drop)
    }

    /// Returns how many bytes came, which is zero at the end, or `None` if none has yet.
    pub(super) fn receive(&self, bytes: &mut [u8]) -> Result<Option<(usize, Passed)>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_PASSED))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = net::recvmsg(self, &mut [IoSliceMut::new(bytes)], &mut control, RECEIVE);
        let Some(received) = unless_again(received)? else { return Ok(None) };
        let mut passed = Passed(Vec::new());
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                passed.0.extend(descriptors);
            }
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE);
        }
        Ok(Some((received.bytes, passed)))
    }

    /// Makes the other end readable. If that fails, it is readable already or has gone.
    pub(super) fn ring(&self) {
        _ = net::send(self, &[0], SEND);
    }

    /// Takes what [`ring`](Self::ring) has sent, and returns whether the peer may ring again.
    pub(super) fn take_rings(&self) -> bool {
        match self.receive(&mut [0; 64]) {
            Ok(None) => true,
            Ok(Some((len, passed))) => len > 0 && passed.0.is_empty(),
            Err(_) => false,
        }
    }

    pub(super) fn has_hung_up(&self) -> bool {
        let mut polled = [PollFd::new(self, PollFlags::RDHUP)];
        poll(&mut polled, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    pub(super) fn hang_up(&self) {
        _ = net::shutdown(self, Shutdown::Both);
    }
}

impl Drop for Socket {
    /// Closing would release any descriptors that are still unread on this thread.
    fn drop(&mut self) {
        if !self.0.generation.is_current() {
            return;
        }
        self.hang_up();
        let mut unread = Passed(Vec::new());
        while let Ok(Some((1.., mut passed))) = self.receive(&mut [0; 4096]) {
            unread.0.append(&mut passed.0);
        }
        // Likewise those in a listener's backlog.
        while let Ok(Some(_)) = self.accept() {}
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Descriptors from the peer. Take out those that prove to be fit. Closing any other can block for
/// as long as the peer likes, as with a lingering socket, so that is left to a thread.
#[derive(Debug)]
pub(super) struct Passed(pub(super) Vec<OwnedFd>);

impl Drop for Passed {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            threads::discard(std::mem::take(&mut self.0));
        }
    }
}

fn unless_again<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Errno::AGAIN) => Ok(None),
        result => result.map(Some),
    }
}
