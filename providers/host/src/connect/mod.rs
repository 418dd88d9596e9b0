//! Making channels. Every handshake is a state machine that never waits; the blocking calls
//! sleep on its descriptor.

mod acceptor;
mod greeting;
mod handshake;
mod listener;
mod simulated;

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

pub(crate) use self::acceptor::Acceptor;
pub(crate) use self::handshake::Handshake;
pub use self::listener::Listener;
pub(crate) use self::simulated::simulated_pair;
use crate::device::OwnQueue;
use crate::os::{Deadline, wait_readable};
use crate::{Channel, Config, Error, ErrorKind, Result};

/// A connection being made, for an event loop. Call [`try_finish`](Self::try_finish) at once, and
/// again whenever the descriptor is readable. The channel keeps the same descriptor.
///
/// On siw, one of these calls waits in the kernel for TCP to connect.
#[derive(Debug)]
pub struct Connecting(Handshake);

impl Connecting {
    /// Starts to connect.
    pub fn start(address: SocketAddr, config: &Config) -> Result<Self> {
        Handshake::dial(address, config).map(Self)
    }

    /// Yields the channel, or [`ErrorKind::WouldBlock`]. Anything else is final.
    pub fn try_finish(&mut self) -> Result<Channel> {
        self.0.poll(&mut OwnQueue)
    }

    /// Blocks until the channel is ready, or the connect timeout has passed.
    pub fn finish(mut self) -> Result<Channel> {
        loop {
            match self.try_finish() {
                Err(error) if error.would_block() => wait_readable(&self, Deadline::Never)?,
                result => return result,
            }
        }
    }
}

impl AsFd for Connecting {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Connecting {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

/// Tries each of the addresses, and keeps the last error.
pub(crate) fn first_of<T>(
    addresses: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> Result<T>,
) -> Result<T> {
    let mut result = Err(no_address());
    for address in addresses.to_socket_addrs().map_err(unresolved)? {
        result = attempt(address);
        if result.is_ok() {
            break;
        }
    }
    result
}

pub(crate) fn no_address() -> Error {
    unresolved(std::io::Error::other("the name has no address"))
}

pub(crate) fn unresolved(cause: std::io::Error) -> Error {
    Error::new(ErrorKind::InvalidConfig, cause)
        .during("resolve the address, which must be host:port or [v6]:port")
}
