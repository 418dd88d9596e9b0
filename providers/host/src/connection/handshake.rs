//! Making one connection in time, by the first transport that reaches the peer.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use immring_core::Role;

use super::Connection;
use super::owned::OwnedEndpoint;
use super::progress::Progress;
use crate::reactor::{Deadline, Owner, Pool, Reactor, Sources, Subscription};
use crate::transport::{Candidate, Endpoint, Generation, sim};
use crate::{Config, Error, ErrorKind, Result};

/// How often a dial is repeated for a peer that remembers its queue pair's number.
const STALE_RETRIES: usize = 3;

/// A state machine that never waits. In a hub it is given the hub's [`Pool`] at every step.
#[derive(Debug)]
pub(crate) struct Handshake {
    /// `None` once it has yielded its connection or failed.
    progress: Option<Progress>,
    subscription: Option<Subscription>,
    /// The transports that a dialler has yet to try.
    candidates: VecDeque<Candidate>,
    /// The one being dialled, and when it lets the next have its turn if it is unanswered.
    dialling: Option<(Candidate, Deadline)>,
    /// Attempts that were refused as stale. They keep their queue pairs' numbers from the next.
    stale: Vec<Progress>,
    /// A dial that failed at once. It is reported by the first poll, as a slower failure would be.
    rebuff: Option<Error>,
    pub(crate) reactor: Arc<Reactor>,
    pub(crate) config: Config,
    peer: Option<SocketAddr>,
    role: Role,
    generation: Generation,
    pub(super) started: Instant,
}

impl Handshake {
    /// `hub` is the reactor to share, and whom its events are for.
    pub(crate) fn dial(
        address: SocketAddr,
        config: &Config,
        hub: Option<(&Pool, Owner)>,
    ) -> Result<Self> {
        let start = || {
            let candidates = config.chosen_transport()?.candidates();
            let mut handshake = Self::idle(Role::Connector, Some(address), config, hub)?;
            handshake.candidates = candidates;
            if let Err(error) = handshake.dial_next() {
                if !matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::Unreachable) {
                    return Err(error);
                }
                handshake.rebuff = Some(error);
                handshake.subscription.as_ref().inspect(|subscription| subscription.wake());
            }
            Ok(handshake)
        };
        start().map_err(|error: Error| error.fatal().during(format!("connect to {address}")))
    }

    pub(super) fn new(
        endpoint: Box<dyn Endpoint>,
        role: Role,
        config: &Config,
        hub: Option<(&Pool, Owner)>,
    ) -> Result<Self> {
        let endpoint = OwnedEndpoint::new(endpoint);
        let mut handshake = Self::idle(role, endpoint.addresses.map(|it| it.1), config, hub)?;
        handshake.begin(endpoint, None).map(|()| handshake)
    }

    fn idle(
        role: Role,
        peer: Option<SocketAddr>,
        config: &Config,
        hub: Option<(&Pool, Owner)>,
    ) -> Result<Self> {
        let subscription = match hub {
            Some((pool, owner)) => Subscription::new(&pool.reactor, owner),
            None => Subscription::alone()?,
        };
        Ok(Self {
            progress: None,
            reactor: subscription.reactor.clone(),
            subscription: Some(subscription),
            candidates: VecDeque::new(),
            dialling: None,
            stale: Vec::new(),
            rebuff: None,
            config: config.clone(),
            peer,
            role,
            generation: Generation::current(),
            started: Instant::now(),
        })
    }

    /// Dials by the first transport that does not fail at once.
    fn dial_next(&mut self) -> Result<()> {
        let (candidate, peer) = self.candidates.pop_front().zip(self.peer).ok_or_else(over)?;
        match candidate.transport.network().dial(peer, &self.config.settings) {
            Ok(endpoint) => self.begin(OwnedEndpoint::new(endpoint), Some(candidate)),
            Err(error) => self.fall_back(error),
        }
    }

    fn fall_back(&mut self, error: Error) -> Result<()> {
        if self.candidates.is_empty() {
            return Err(error);
        }
        tracing::debug!(peer = ?self.peer, %error, "trying the next transport");
        self.dial_next()
    }

    fn begin(&mut self, endpoint: OwnedEndpoint, candidate: Option<Candidate>) -> Result<()> {
        let subscription = self.subscription.as_ref().ok_or_else(over)?;
        let left = self.config.connect_timeout.saturating_sub(self.started.elapsed());
        let patience = candidate.and_then(|it| it.patience).map(|patience| patience.min(left / 2));
        self.dialling = candidate.map(|it| (it, Deadline::after(patience)));
        self.progress = Some(Progress::new(endpoint, subscription.watcher(Sources::CONNECTION)));
        // The first poll is due at once.
        subscription.wake();
        subscription.repeat(Some(patience.unwrap_or(left)))
    }

    /// Yields the connection, or [`ErrorKind::WouldBlock`] until the reactor has an event for it.
    pub(crate) fn poll(&mut self, pool: Option<&mut Pool>) -> Result<Connection> {
        self.generation.check()?;
        if let Some(error) = self.rebuff.take() {
            return Err(self.failed(error));
        }
        let (mut progress, subscription) =
            self.progress.take().zip(self.subscription.as_ref()).ok_or_else(over)?;
        let timeout = self.config.connect_timeout;
        let outcome = match progress.advance(self.role, &self.config, subscription, pool) {
            Ok(true) => {
                self.stale.clear();
                let connection =
                    progress.finish(self.subscription.take().ok_or_else(over)?, &self.config);
                return connection.map_err(|error| self.failed(error));
            }
            Ok(false) if self.started.elapsed() >= timeout => {
                let error = progress.timed_out(timeout);
                progress.abandon(self.role);
                Err(error)
            }
            Ok(false) => {
                match self.dialling.filter(|it| !progress.established && it.1.has_passed()) {
                    Some((slow, _)) => {
                        progress.abandon(self.role);
                        self.candidates.push_back(Candidate { patience: None, ..slow });
                        self.dial_next()
                    }
                    None => {
                        self.progress = Some(progress);
                        Ok(())
                    }
                }
            }
            // Once a peer has answered, another transport would only reach the same one.
            Err(error) if progress.established => Err(error),
            Err(error) if error.is_stale() && self.stale.len() < STALE_RETRIES => {
                self.stale.push(progress);
                self.dialling.inspect(|&(again, _)| self.candidates.push_front(again));
                self.dial_next()
            }
            Err(error) => {
                self.stale.clear();
                drop(progress);
                self.fall_back(error)
            }
        };
        Err(outcome.map_or_else(|error| self.failed(error), |()| Error::WOULD_BLOCK))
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

fn over() -> Error {
    Error::new(ErrorKind::InvalidConfig, "this handshake is over").fatal()
}

impl Drop for Handshake {
    fn drop(&mut self) {
        if let Some(progress) = self.progress.take().filter(|_| self.generation.is_current()) {
            progress.abandon(self.role);
        }
    }
}

/// The connecting and the accepting end on the simulated device.
pub(crate) fn simulated_pair(
    device: sim::Options,
    configs: [&Config; 2],
) -> Result<[Connection; 2]> {
    let params = [configs[0].params()?, configs[1].params()?];
    let [a, b] = sim::pair(device, params, &configs[0].settings)?;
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
