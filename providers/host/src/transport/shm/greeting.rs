//! The one message that each end sends on the socket. The acceptor's comes first.

#![forbid(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::mapping::{Shape, SharedMapping};
use super::socket::Socket;
use crate::{Error, ErrorKind, Result};

const MAGIC: [u8; 12] = *b"immring-shm\0";
/// Covers the layout of the shared memory too.
const VERSION: u32 = 1;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    magic: [u8; 12],
    /// The highest that the sender speaks. The two ends use the lower of theirs.
    version: u32,
    receives: u32,
    ring_bytes: u32,
}

/// `passed` is this end's file and, from the acceptor, the dialler's end of the engines' socket.
pub(super) fn send(socket: &Socket, shape: Shape, passed: &[BorrowedFd<'_>]) -> Result<()> {
    let (receives, ring_bytes) = (shape.layout.receives() as u32, shape.ring_bytes);
    let greeting = Greeting { magic: MAGIC, version: VERSION, receives, ring_bytes };
    socket.send(greeting.as_bytes(), passed).map_err(|errno| match errno {
        Errno::PIPE | Errno::CONNRESET => has_left(),
        errno => Error::os("pass memory to the peer", errno),
    })
}

/// The peer's memory and, if one is expected, the socket that it has passed.
pub(super) fn receive(
    socket: &Socket,
    expects_socket: bool,
) -> Result<Option<(SharedMapping, Option<Socket>)>> {
    let mut greeting = Greeting::new_zeroed();
    let (len, mut passed) = match socket.receive(greeting.as_mut_bytes()) {
        Ok(None) => return Ok(None),
        Ok(Some((0, _))) | Err(Errno::CONNRESET) if expects_socket => {
            let reason = "the listener refused: it may have closed, or allow only its own user";
            return Err(Error::new(ErrorKind::ConnectionRefused, reason));
        }
        Ok(Some((0, _))) | Err(Errno::CONNRESET) => return Err(has_left()),
        Ok(Some(received)) => received,
        Err(errno) => return Err(Error::os("take the peer's memory", errno)),
    };
    if len != size_of::<Greeting>() || greeting.magic != MAGIC || greeting.version < VERSION {
        return Err(stranger());
    }
    let fits = |shape: &Shape| match (&passed.0[..], expects_socket) {
        ([file], false) => shape.is_kept_by(file.as_fd()),
        ([file, socket], true) => shape.is_kept_by(file.as_fd()) && Socket::is_fit(socket.as_fd()),
        _ => false,
    };
    let shape =
        Shape::new(greeting.receives, greeting.ring_bytes).filter(fits).ok_or_else(|| {
            let reason = "the peer did not pass a memfd that is sealed at its stated size";
            Error::new(ErrorKind::Protocol, reason)
        })?;
    let mapping = SharedMapping::open(passed.0.remove(0).as_fd(), shape)?;
    let engines = passed.0.pop().map(Socket::adopt).transpose();
    Ok(Some((mapping, engines.map_err(|errno| Error::os("take the peer's socket", errno))?)))
}

pub(super) fn stranger() -> Error {
    Error::new(ErrorKind::Stranger, "the peer is not an immring program on shared memory")
}

fn has_left() -> Error {
    Error::new(ErrorKind::Disconnected, "the peer left during the handshake")
}
