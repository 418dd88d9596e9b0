//! One connection, from its first packet to an open link.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use immring_core::provider::CompletionQueue;
use immring_core::{Role, Setup, SetupError};

use super::owned::{OwnedEndpoint, OwnedSetup};
use super::{Connection, Obstacle, memory};
use crate::reactor::{Deadline, Owner, Pool, Reactor, Sources, Subscription};
use crate::transport::{Completions, DeviceInfo, Endpoint, Generation, Watcher, sim};
use crate::{Config, Error, ErrorKind, Result};

/// How often an iWARP connector repeats its empty WRITE while HELLO is unanswered.
const NUDGE_PERIOD: Duration = Duration::from_millis(20);

/// A state machine that never waits. In a hub it is given the hub's [`Pool`] at every step.
#[derive(Debug)]
pub(crate) struct Handshake {
    /// `None` once it has yielded its connection or failed.
    progress: Option<(Progress, Subscription)>,
    pub(crate) reactor: Arc<Reactor>,
    pub(crate) config: Config,
    peer: Option<SocketAddr>,
    role: Role,
    generation: Generation,
    pub(super) started: Instant,
}

#[derive(Debug)]
struct Progress {
    // siw cannot destroy a queue pair that is still being connected, so the endpoint goes first.
    endpoint: OwnedEndpoint,
    queues: Option<Queues>,
    watcher: Arc<dyn Watcher>,
    established: bool,
    next_nudge: Deadline,
}

#[derive(Debug)]
struct Queues {
    setup: OwnedSetup,
    device: DeviceInfo,
    inbox: Option<usize>,
}

impl Handshake {
    /// `hub` is the reactor to share, and whom its events are for.
    pub(crate) fn dial(
        address: SocketAddr,
        config: &Config,
        hub: Option<(&Pool, Owner)>,
    ) -> Result<Self> {
        config
            .params()
            .and_then(|_| config.transport.0.dial(address, &config.settings))
            .and_then(|endpoint| Self::new(endpoint, Role::Connector, config, hub))
            .map_err(|error| error.fatal().during(format!("connect to {address}")))
    }

    pub(super) fn new(
        endpoint: Box<dyn Endpoint>,
        role: Role,
        config: &Config,
        hub: Option<(&Pool, Owner)>,
    ) -> Result<Self> {
        let (endpoint, started) = (OwnedEndpoint::new(endpoint), Instant::now());
        let subscription = match hub {
            Some((pool, owner)) => Subscription::new(&pool.reactor, owner),
            None => Subscription::alone()?,
        };
        subscription.repeat(Some(config.connect_timeout))?;
        // The first poll is due at once.
        subscription.wake();
        let (peer, watcher) = (endpoint.addresses, subscription.watcher(Sources::CONNECTION));
        let next_nudge = Deadline::Never;
        let progress = Progress { endpoint, queues: None, watcher, established: false, next_nudge };
        Ok(Self {
            reactor: subscription.reactor.clone(),
            progress: Some((progress, subscription)),
            config: config.clone(),
            peer: peer.map(|(_, peer)| peer),
            role,
            generation: Generation::current(),
            started,
        })
    }

    /// Yields the connection, or [`ErrorKind::WouldBlock`] until the reactor has an event for it.
    pub(crate) fn poll(&mut self, pool: Option<&mut Pool>) -> Result<Connection> {
        self.generation.check()?;
        let over = || Error::new(ErrorKind::InvalidConfig, "this handshake is over").fatal();
        let (mut progress, subscription) = self.progress.take().ok_or_else(over)?;
        let result = match progress.advance(self.role, &self.config, &subscription, pool) {
            Ok(true) => progress.finish(subscription, &self.config),
            Ok(false) if self.started.elapsed() < self.config.connect_timeout => {
                self.progress = Some((progress, subscription));
                return Err(Error::WOULD_BLOCK);
            }
            Ok(false) => {
                let error = progress.timed_out(self.config.connect_timeout);
                progress.abandon(self.role);
                Err(error)
            }
            Err(error) => Err(error),
        };
        result.map_err(|error| self.failed(error))
    }

    pub(super) fn failed(&self, error: Error) -> Error {
        tracing::debug!(peer = ?self.peer, %error, "handshake failed");
        match (self.role, self.peer) {
            (Role::Connector, Some(peer)) => error.fatal().during(format!("connect to {peer}")),
            (Role::Acceptor, Some(peer)) => error.fatal().during(format!("accept {peer}")),
            (_, None) => error.fatal(),
        }
    }
}

impl Drop for Handshake {
    fn drop(&mut self) {
        if let Some((progress, _)) = self.progress.take().filter(|_| self.generation.is_current()) {
            progress.abandon(self.role);
        }
    }
}

impl Progress {
    /// Returns whether the HELLOs have been exchanged.
    fn advance(
        &mut self,
        role: Role,
        config: &Config,
        subscription: &Subscription,
        pool: Option<&mut Pool>,
    ) -> Result<bool> {
        if pool.is_none() {
            subscription.take_events(Deadline::Now, Sources::empty())?;
        }
        let queues = match &mut self.queues {
            Some(queues) => queues,
            None => {
                let Some(device) = self.endpoint.inner.poll_device(&self.watcher)? else {
                    return Ok(false);
                };
                let watcher = subscription.watcher(Sources::COMPLETION);
                let queues =
                    Queues::new(&mut *self.endpoint.inner, device, role, config, watcher, pool)?;
                self.queues.insert(queues)
            }
        };
        let setup = queues.setup.get();
        // SAFETY: this connects, arms and reads events, and does nothing else.
        let (qp, cq) = unsafe { setup.queues() };
        cq.take_wakeup()?;
        if !self.established {
            if !self.endpoint.inner.poll_established(qp)? {
                return Ok(false);
            }
            self.established = true;
            if queues.device.iwarp && role == Role::Connector {
                self.next_nudge = Deadline::after(Some(NUDGE_PERIOD / 2));
                subscription.repeat(Some(NUDGE_PERIOD))?;
            }
        }
        cq.arm().map_err(Obstacle::Provider)?;
        if self.endpoint.inner.is_over() {
            setup.fail(Obstacle::Disconnected);
        }
        let done = setup.poll().map_err(|error| match error {
            SetupError::Link(symptom) => self.endpoint.inner.explain(symptom, false),
            error => error.into(),
        })?;
        if self.next_nudge.has_passed() {
            self.next_nudge = Deadline::after(Some(NUDGE_PERIOD / 2));
            setup.nudge();
        }
        Ok(done)
    }

    fn finish(self, subscription: Subscription, config: &Config) -> Result<Connection> {
        let Self { mut endpoint, queues, .. } = self;
        let Queues { mut setup, device, inbox } = queues.expect("HELLOs need queues");
        let link = setup.finish().expect("a set-up is finished once");
        endpoint.addresses = endpoint.inner.addresses();
        tracing::debug!(?endpoint.addresses, device.name, device.provider, "channel open");
        let (endpoint, state) = (endpoint.into(), Default::default());
        let connection = Connection { link, endpoint, subscription, device, inbox, state };
        connection.start_ticking(config.settings.peer_timeout()).map(|()| connection)
    }

    fn abandon(self, role: Role) {
        let is_slow = self.queues.as_ref().is_some_and(|queues| queues.device.slow_to_cancel);
        if is_slow && role == Role::Connector && !self.established {
            // Without a thread, it is dropped here.
            _ = thread::Builder::new().name("immring-abandon".into()).spawn(move || drop(self));
        }
    }

    fn timed_out(&self, timeout: Duration) -> Error {
        let stage = if self.established {
            "the peer connected, but sent no HELLO: check that it is an immring program"
        } else {
            "the peer did not answer: check that it is running and accepting, with the same bootstrap"
        };
        Error::new(ErrorKind::TimedOut, format!("timed out after {timeout:?}; {stage}"))
    }
}

impl Queues {
    fn new(
        endpoint: &mut dyn Endpoint,
        device: DeviceInfo,
        role: Role,
        config: &Config,
        watcher: Arc<dyn Watcher>,
        pool: Option<&mut Pool>,
    ) -> Result<Self> {
        let mut params = config.params()?;
        params.readable_ring = device.iwarp;
        let (qp, cq, inbox) = if let Some(pool) = pool {
            let (qp, cq, inbox) = pool.join(endpoint, device.device.as_ref(), &params, watcher)?;
            (qp, cq, Some(inbox))
        } else {
            let mut cq = endpoint.create_cq(params.completions(), watcher)?;
            // SAFETY: all three go into one connection, which is not `Sync`.
            (unsafe { endpoint.create_qp(&mut cq, &params) }?, cq, None)
        };
        let (memory, registrations) = match endpoint.memory() {
            Some(memory) => (memory, Vec::new()),
            None => memory::allocate(&device.domain, &params)?,
        };
        // SAFETY: the endpoint vouches for its queues. The memory is freed only once the queue pair
        // has stopped, and after an error here nothing has been posted.
        let setup = unsafe { Setup::new(qp, cq, memory, &params, role) }?;
        Ok(Self { setup: OwnedSetup::new(setup, registrations), device, inbox })
    }
}

/// The connecting and the accepting end on the simulated device.
pub(crate) fn simulated_pair(
    device: sim::Options,
    configs: [&Config; 2],
) -> Result<[Connection; 2]> {
    let [a, b] = sim::pair(device, [configs[0].params()?, configs[1].params()?])?;
    let unhurried = |config: &Config| config.clone().connect_timeout(Duration::from_secs(86_400));
    let mut a = Handshake::new(a, Role::Connector, &unhurried(configs[0]), None)?;
    let mut b = Handshake::new(b, Role::Acceptor, &unhurried(configs[1]), None)?;
    // The device delivers at each doorbell, so nothing has to wait.
    let mut accepted = None;
    loop {
        match (a.poll(None), accepted) {
            (Ok(a), Some(b)) => return Ok([a, b]),
            (Err(error), _) if !error.would_block() => return Err(error),
            _ => accepted = b.poll(None).map(Some).or_else(Error::unless_would_block)?,
        }
    }
}
