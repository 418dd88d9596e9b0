//! Dialling.

#![forbid(unsafe_code)]

use std::net::{SocketAddr, ToSocketAddrs};

use super::descriptor;
use crate::address::resolve_any;
use crate::connection::Handshake;
use crate::reactor::{Deadline, wait_readable};
use crate::{Channel, Config, Result};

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

    /// Yields the channel, or [`ErrorKind::WouldBlock`](crate::ErrorKind::WouldBlock). Anything else is final.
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
    let mut addresses = resolve_any(addresses)?;
    let last = addresses.pop().expect("there is at least one");
    addresses.into_iter().find_map(|it| attempt(it).ok()).map_or_else(|| attempt(last), Ok)
}
