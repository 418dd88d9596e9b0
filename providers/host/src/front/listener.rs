//! Accepting channels.

#![forbid(unsafe_code)]

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{convert, iter};

use super::connect::first_of;
use super::descriptor;
use crate::connection::Acceptor;
use crate::reactor::{Deadline, Reactor, Sources, wait_readable};
use crate::transport::Generation;
use crate::{Channel, Config, Error, ErrorKind, Result, lock};

/// Accepts channels, or the ends of [latest-value channels](crate::latest).
///
/// Handshakes advance side by side, so a slow peer delays no other, but only within the calls
/// that accept. An error from those concerns one peer, and the listener goes on, unless it is
/// [`ErrorKind::NotListening`].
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
    reactor: Arc<Reactor>,
    address: SocketAddr,
    wrap: fn(Channel) -> End,
    generation: Generation,
}

impl Listener {
    /// Listens on the first of the addresses that works. Port 0 picks a free port, and a
    /// wildcard address covers every device.
    ///
    /// # Errors
    ///
    /// An impossible configuration, no device, or an address that is taken.
    pub fn bind(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        Self::bind_for(address, config, convert::identity)
    }
}

impl<End> Listener<End> {
    pub(super) fn bind_for(
        address: impl ToSocketAddrs,
        config: &Config,
        wrap: fn(Channel) -> End,
    ) -> Result<Self> {
        let (reactor, generation) = (Reactor::new()?, Generation::current());
        let acceptor = first_of(address, |address| Acceptor::bind(address, config, &reactor, 0))?;
        let address = acceptor.local_addr();
        Ok(Self { acceptor: Mutex::new(acceptor), reactor, address, wrap, generation })
    }

    /// Blocks until one peer's handshake has succeeded or failed.
    ///
    /// # Errors
    ///
    /// Why that handshake failed, or [`ErrorKind::NotListening`] for good.
    pub fn accept(&self) -> Result<End> {
        self.accept_until(Deadline::Never)
    }

    /// Like [`accept`](Self::accept), but for at most `timeout`.
    ///
    /// # Errors
    ///
    /// As for `accept`, or [`ErrorKind::TimedOut`].
    pub fn accept_timeout(&self, timeout: Duration) -> Result<End> {
        self.accept_until(Deadline::after(Some(timeout)))
    }

    /// Like [`accept`](Self::accept), but never blocks. In an event loop, call it until it would
    /// block, and then wait for the listener's descriptor to become readable.
    ///
    /// # Errors
    ///
    /// As for `accept`, or [`ErrorKind::WouldBlock`].
    pub fn try_accept(&self) -> Result<End> {
        // In a forked child, a thread that no longer exists may hold the lock.
        self.generation.check()?;
        let mut acceptor = lock(&self.acceptor);
        loop {
            // epoll takes turns among the descriptors that are ready.
            let mut next = None;
            self.reactor
                .take_events::<1>(Deadline::Now, Sources::empty(), |it, _| next = Some(it))?;
            if let Some(connection) = acceptor.handle(next.ok_or(Error::WOULD_BLOCK)?, None)? {
                return Ok((self.wrap)(Channel::new(connection, &acceptor.config)));
            }
        }
    }

    /// [`accept`](Self::accept), until that has given [`ErrorKind::NotListening`].
    pub fn incoming(&self) -> impl Iterator<Item = Result<End>> {
        let mut is_listening = true;
        iter::from_fn(move || {
            let outcome = is_listening.then(|| self.accept())?;
            is_listening = !outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::NotListening);
            Some(outcome)
        })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn accept_until(&self, deadline: Deadline) -> Result<End> {
        loop {
            match self.try_accept() {
                Err(error) if error.would_block() && deadline.has_passed() => {
                    let late = || Error::new(ErrorKind::TimedOut, "nobody connected in time");
                    let end = lock(&self.acceptor).end.as_ref().map(Error::duplicate);
                    return Err(end.unwrap_or_else(|| late().during("accept")));
                }
                Err(error) if error.would_block() => wait_readable(self, deadline)?,
                result => return result,
            }
        }
    }
}

descriptor!(Listener<End>, |listener| listener.reactor);
