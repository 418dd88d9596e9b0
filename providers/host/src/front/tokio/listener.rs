//! The asynchronous listener.

use std::net::{SocketAddr, ToSocketAddrs};

use tokio::io::unix::AsyncFd;

use super::{Channel, reactor_error, register};
use crate::{Config, Result};

/// An asynchronous [`Listener`](crate::Listener). Other threads wait for an RDMA device to create each
/// newcomer's queues and keys, so the runtime's tasks go on meanwhile.
#[derive(Debug)]
pub struct Listener(AsyncFd<crate::Listener>);

impl Listener {
    /// Listens. Only resolving a host name can block.
    ///
    /// # Panics
    ///
    /// Outside a runtime with I/O enabled, as tokio's own sockets do.
    ///
    /// # Errors
    ///
    /// As for [`Listener::bind`](crate::Listener::bind).
    pub fn bind(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        config.require_wakeups()?;
        register(crate::Listener::bind(address, &config.with_workers())?).map(Self)
    }

    /// Waits until one peer's handshake has succeeded or failed. If this is cancelled, the
    /// handshakes in progress stay with the listener.
    ///
    /// # Errors
    ///
    /// Why that handshake failed.
    pub async fn accept(&self) -> Result<Channel> {
        loop {
            let mut readable = self.0.readable().await.map_err(reactor_error)?;
            match self.0.get_ref().try_accept() {
                Err(error) if error.would_block() => readable.clear_ready(),
                accepted => return Channel::from_std(accepted?),
            }
        }
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.get_ref().local_addr()
    }
}
