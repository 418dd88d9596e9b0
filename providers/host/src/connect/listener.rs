//! Accepting channels.

#![forbid(unsafe_code)]

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{convert, iter};

use immring_verbs::Generation;

use super::{Acceptor, first_of};
use crate::device::OwnQueue;
use crate::os::{Deadline, Poller, lock, wait_readable};
use crate::{Channel, Config, Error, ErrorKind, Result};

/// Accepts channels, or the ends of [latest-value channels](crate::latest).
///
/// Handshakes advance side by side, so a slow peer delays no other, but only within the calls
/// that accept. An error from those concerns one peer: the listener goes on.
///
/// ```no_run
/// let listener = immring::Listener::bind("0.0.0.0:7471", &immring::Config::new())?;
/// for channel in listener.incoming().flatten() {
///     std::thread::spawn(move || {
///         channel.send(b"welcome")?;
///         channel.close()
///     });
/// }
/// # Ok::<(), immring::Error>(())
/// ```
#[derive(Debug)]
pub struct Listener<End = Channel> {
    acceptor: Mutex<Acceptor>,
    poller: Arc<Poller>,
    address: SocketAddr,
    wrap: fn(Channel) -> End,
    generation: Generation,
}

impl Listener {
    /// Listens on the first of the addresses that works. Port 0 picks a free port, and a
    /// wildcard address covers every device.
    pub fn bind(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        Self::bind_for(address, config, convert::identity)
    }
}

impl<End> Listener<End> {
    pub(crate) fn bind_for(
        address: impl ToSocketAddrs,
        config: &Config,
        wrap: fn(Channel) -> End,
    ) -> Result<Self> {
        let acceptor = first_of(address, |address| Acceptor::bind(address, config))?;
        let (poller, address) = (acceptor.poller.clone(), acceptor.local_addr());
        Ok(Self {
            acceptor: Mutex::new(acceptor),
            poller,
            address,
            wrap,
            generation: Generation::current(),
        })
    }

    /// Blocks until one peer's handshake has succeeded or failed.
    pub fn accept(&self) -> Result<End> {
        self.accept_until(Deadline::Never)
    }

    /// Like [`accept`](Self::accept), but for at most `timeout`.
    pub fn accept_timeout(&self, timeout: Duration) -> Result<End> {
        self.accept_until(Deadline::after(Some(timeout)))
    }

    /// Like [`accept`](Self::accept), but never blocks. In an event loop, call it until it would
    /// block, and then wait for the listener's descriptor to become readable.
    pub fn try_accept(&self) -> Result<End> {
        // In a forked child, a thread that no longer exists may hold the lock.
        self.generation.check()?;
        lock(&self.acceptor).poll(&mut OwnQueue).map(self.wrap)
    }

    /// [`accept`](Self::accept), without end.
    pub fn incoming(&self) -> impl Iterator<Item = Result<End>> {
        iter::repeat_with(|| self.accept())
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn accept_until(&self, deadline: Deadline) -> Result<End> {
        loop {
            match self.try_accept() {
                Err(error) if error.would_block() && deadline.has_passed() => {
                    return Err(Error::new(ErrorKind::TimedOut, "nobody connected in time")
                        .during("accept"));
                }
                Err(error) if error.would_block() => wait_readable(self, deadline)?,
                result => return result,
            }
        }
    }
}

impl<End> AsFd for Listener<End> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl<End> AsRawFd for Listener<End> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
