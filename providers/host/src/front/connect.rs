//! Dialling.

#![forbid(unsafe_code)]

use std::net::{SocketAddr, ToSocketAddrs};

use super::descriptor;
use crate::connection::Handshake;
use crate::reactor::{Deadline, wait_readable};
use crate::{Channel, Config, Error, ErrorKind, Result};

/// A connection being made, for an event loop. Call [`try_finish`](Self::try_finish) at once, and
/// again whenever the descriptor is readable. The channel keeps the same descriptor.
///
/// On siw, one of these calls waits in the kernel for TCP to connect.
#[derive(Debug)]
pub struct Connecting(Handshake);

impl Connecting {
    /// Starts to connect.
    ///
    /// # Errors
    ///
    /// An impossible configuration, or no device.
    pub fn start(address: SocketAddr, config: &Config) -> Result<Self> {
        Handshake::dial(address, config, None).map(Self)
    }

    /// Yields the channel, or [`ErrorKind::WouldBlock`]. Anything else is final.
    ///
    /// # Errors
    ///
    /// As for [`Channel::connect`].
    pub fn try_finish(&mut self) -> Result<Channel> {
        self.0.poll(None).map(|connection| Channel::new(connection, &self.0.config))
    }

    /// Blocks until the channel is ready, or the connect timeout has passed.
    ///
    /// # Errors
    ///
    /// As for [`Channel::connect`].
    pub fn finish(mut self) -> Result<Channel> {
        loop {
            match self.try_finish() {
                Err(error) if error.would_block() => wait_readable(&self, Deadline::Never)?,
                result => return result,
            }
        }
    }
}

descriptor!(Connecting, |connecting| connecting.0.reactor);

/// Tries each of the addresses, and keeps the last error.
pub(super) fn first_of<T>(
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

pub(super) fn no_address() -> Error {
    unresolved(std::io::Error::other("the name has no address"))
}

pub(super) fn unresolved(cause: std::io::Error) -> Error {
    Error::new(ErrorKind::InvalidConfig, cause)
        .during("resolve the address, which must be host:port or [v6]:port")
}
