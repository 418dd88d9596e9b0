//! Dialling and accepting, one connection at a time.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use immring_core::Role;

use super::{Limits, Memory, QueuePair, Shapes, Span};
use crate::connection::driver::{Bare, Resolving};
use crate::front::connect::first_of;
use crate::reactor::{Deadline, Reactor, Sources, wait_readable};
use crate::transfer::Rights;
use crate::transport::{self, Endpoint, Generation, Network, sim};
use crate::{Config, Error, ErrorKind, Result, Transport};

/// A queue pair that is not connected yet. Post the receives that the peer may count on, and then
/// [`establish`](Self::establish). Dropping it rejects the peer.
#[derive(Debug)]
pub struct Opening {
    bare: Bare,
    timeout: Duration,
}

impl Opening {
    /// Finds the device that reaches `address`, and creates queues on it.
    ///
    /// # Errors
    ///
    /// If no device does, or the configuration is impossible. [`Transport::AUTO`] is, since the
    /// transports differ in what a request can be.
    pub fn dial(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        let (network, config) = (network(config)?, config.for_driver());
        first_of(address, |address| {
            let open = |it| Self::new(Resolving::new(it)?, Role::Connector, &config);
            let opening = network.dial(address, &config.settings).and_then(open);
            opening.map_err(|error| error.fatal().during(format!("connect to {address}")))
        })
    }

    /// The dialling and the accepting end on a simulated device. As on any other, each is established
    /// only with the other, so that takes two threads.
    ///
    /// # Errors
    ///
    /// If the configuration is impossible, or too large for that device.
    pub fn pair(device: immring_sim::Options, config: &Config) -> Result<(Self, Self)> {
        let [a, b] = sim::pair(device, [config.params()?; 2], &config.settings)?;
        let open = |it: Box<dyn Endpoint>, role| Self::new(Resolving::new(it)?, role, config);
        Ok((open(a, Role::Connector)?, open(b, Role::Acceptor)?))
    }

    fn new(mut resolving: Resolving, role: Role, config: &Config) -> Result<Self> {
        let (reactor, timeout) = (resolving.subscription.reactor.clone(), config.connect_timeout);
        let device = repeat(&reactor, timeout, || resolving.poll_device())?;
        Ok(Self { bare: resolving.create_queues(device, role, config)?, timeout })
    }

    /// See [`QueuePair::limits`].
    pub fn limits(&self) -> Limits {
        self.bare.limits()
    }

    /// See [`QueuePair::shapes`].
    pub fn shapes(&self) -> Shapes {
        self.bare.shapes()
    }

    /// See [`QueuePair::memory`].
    ///
    /// # Errors
    ///
    /// As there.
    pub fn memory(&self, len: usize, rights: Rights) -> Result<Memory> {
        self.bare.memory(len, rights)
    }

    /// See [`QueuePair::post_recv`].
    ///
    /// # Errors
    ///
    /// As there.
    pub fn post_recv(&mut self, tag: u64, into: Span<'_>) -> Result<()> {
        self.bare.post_recv(tag, into)
    }

    /// Connects. It sends no message of its own, so the peer can be any program that uses rdma_cm.
    ///
    /// # Errors
    ///
    /// If the peer refuses, leaves, or does not do the same within the connect timeout.
    pub fn establish(mut self) -> Result<QueuePair> {
        let reactor = self.bare.subscription.reactor.clone();
        match repeat(&reactor, self.timeout, || Ok(self.bare.poll_established()?.then_some(()))) {
            Ok(()) => Ok(QueuePair(self.bare)),
            Err(error) => {
                self.bare.abandon();
                Err(error.fatal().during("establish a connection"))
            }
        }
    }
}

/// Takes requests for queue pairs.
#[derive(Debug)]
pub struct Listener {
    inner: Box<dyn transport::Listener>,
    config: Config,
    generation: Generation,
}

impl Listener {
    /// Listens. Port 0 picks a free port.
    ///
    /// # Errors
    ///
    /// If the address is taken, or as for [`Opening::dial`].
    pub fn bind(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        let (network, config) = (network(config)?, config.for_driver());
        let inner = first_of(address, |address| {
            let listener = network.listen(address, &config.settings);
            listener.map_err(|error| error.during(format!("listen on {address}")))
        })?;
        Ok(Self { inner, config, generation: Generation::current() })
    }

    /// The address that it listens on, with its port filled in.
    pub fn local_addr(&self) -> SocketAddr {
        self.inner.local_addr()
    }

    /// Waits for a request, and creates queues for it. A slow peer can take the connect timeout on
    /// top of `timeout`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::TimedOut`], or the failure of one request. The listener goes on.
    pub fn accept(&mut self, timeout: Option<Duration>) -> Result<Opening> {
        self.generation.check()?;
        let deadline = Deadline::after(timeout);
        let request = loop {
            match self.inner.accept()? {
                Some(endpoint) => break Resolving::new(endpoint)?,
                None if deadline.has_passed() => {
                    return Err(Error::new(ErrorKind::TimedOut, "no peer came in time"));
                }
                None => wait_readable(&self.inner, deadline)?,
            }
        };
        let opening = match request.peer_addr() {
            Some(peer) if !self.config.admits(peer) => {
                Err(Error::new(ErrorKind::ConnectionRefused, "the listener's filter refused it"))
            }
            _ => Opening::new(request, Role::Acceptor, &self.config),
        };
        opening.map_err(|error| error.fatal().during("accept a peer"))
    }
}

fn network(config: &Config) -> Result<&'static dyn Network> {
    let transport = config.chosen_transport()?;
    if transport == Transport::AUTO {
        let reason = "a queue pair cannot fall back to another transport: choose rdma, tcp or shm";
        return Err(Error::new(ErrorKind::InvalidConfig, reason));
    }
    Ok(transport.network())
}

/// Repeats a step of connecting whenever its endpoint wants attention, until it yields something.
fn repeat<T>(
    reactor: &Arc<Reactor>,
    timeout: Duration,
    mut step: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let deadline = Deadline::after(Some(timeout));
    loop {
        if let Some(done) = step()? {
            return Ok(done);
        } else if deadline.has_passed() {
            let reason = format!("the peer did not answer within {timeout:?}");
            return Err(Error::new(ErrorKind::TimedOut, reason));
        }
        reactor.take_sources(deadline, Sources::empty())?;
    }
}
