//! One connection, from its first packet to an open channel.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use immring_core::provider::CompletionQueue;
use immring_core::{Error as LinkError, Notify, Params, Role, SetupError};
use immring_verbs::{Connection, Context, Generation, ProtectionDomain, Transport};

use super::greeting::Greeting;
use crate::channel::{Events, Peer, Sources};
use crate::device::{AnyCq, Domain, QueueSource};
use crate::os::{Deadline, Poller};
use crate::{Channel, Config, Error, ErrorKind, Result};

/// How often an iWARP connector repeats its empty WRITE while HELLO is unanswered.
const NUDGE_PERIOD: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub(crate) struct Handshake {
    /// `None` once it has yielded its channel or failed.
    progress: Option<Progress>,
    poller: Arc<Poller>,
    peer: SocketAddr,
    role: Role,
    generation: Generation,
    pub(super) started: Instant,
}

#[derive(Debug)]
struct Progress {
    // siw cannot destroy a queue pair that is still being connected, so the connection goes first.
    connection: Connection,
    queues: Option<Queues>,
    established: bool,
    events: Events,
    config: Config,
    params: Params,
    deadline: Deadline,
}

#[derive(Debug)]
struct Queues {
    greeting: Greeting,
    domain: Domain,
    provider: &'static str,
    nudges: bool,
}

impl Handshake {
    pub(crate) fn dial(address: SocketAddr, config: &Config) -> Result<Self> {
        config
            .params()
            .and_then(|_| Ok(Connection::dial(address, &config.connection)?))
            .and_then(|connection| Self::new(connection, Role::Connector, config))
            .map_err(|error| error.during(action(Role::Connector, address)))
    }

    pub(super) fn new(connection: Connection, role: Role, config: &Config) -> Result<Self> {
        let deadline = Deadline::after(Some(config.connect_timeout));
        let events = Events::new()?;
        events.watch(&connection, Sources::CONNECTION)?;
        events.timer.repeat(Some(config.connect_timeout))?;
        // The first poll is due at once.
        events.bell.ring();
        let (poller, peer) = (events.poller.clone(), connection.peer_addr());
        let progress = Progress {
            connection,
            queues: None,
            established: false,
            events,
            config: config.clone(),
            params: config.params()?,
            deadline,
        };
        Ok(Self {
            progress: Some(progress),
            poller,
            peer,
            role,
            generation: Generation::current(),
            started: Instant::now(),
        })
    }

    /// Yields the channel, or [`ErrorKind::WouldBlock`] until the descriptor is readable.
    pub(crate) fn poll(&mut self, source: &mut dyn QueueSource) -> Result<Channel> {
        self.generation.check()?;
        let mut progress = self
            .progress
            .take()
            .ok_or_else(|| Error::new(ErrorKind::InvalidConfig, "this handshake is over"))?;
        let result = match progress.advance(self.role, source) {
            Ok(true) => progress.into_channel(),
            Ok(false) if !progress.deadline.has_passed() => {
                self.progress = Some(progress);
                return Err(Error::WOULD_BLOCK);
            }
            Ok(false) => {
                let error = progress.timed_out();
                progress.abandon();
                Err(error)
            }
            Err(error) => Err(error),
        };
        result.map_err(|error| self.explain(error))
    }

    pub(super) fn explain(&self, error: Error) -> Error {
        tracing::debug!(peer = %self.peer, %error, "handshake failed");
        error.during(action(self.role, self.peer))
    }
}

impl AsFd for Handshake {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Drop for Handshake {
    fn drop(&mut self) {
        if let Some(progress) = self.progress.take().filter(|_| self.generation.is_current()) {
            progress.abandon();
        }
    }
}

impl Progress {
    /// Returns whether the HELLOs have been exchanged.
    fn advance(&mut self, role: Role, source: &mut dyn QueueSource) -> Result<bool> {
        let ready = self.events.wait(Deadline::Now)?;
        let ticked = ready.contains(Sources::TIMER) && self.events.timer.take();
        let queues = match &mut self.queues {
            Some(queues) => queues,
            None => {
                self.events.bell.clear();
                let Some(context) = self.connection.poll_device()? else { return Ok(false) };
                let queues = self.open_queues(&context, role, source)?;
                self.queues.insert(queues)
            }
        };
        let setup = queues.greeting.setup();
        // SAFETY: this connects, arms and reads events, and does nothing else.
        let (qp, cq) = unsafe { setup.queues() };
        let failure = self.events.take_from_device(ready, qp, cq)?;
        if !self.established {
            let qp = qp.device().expect("a device's provider made the queue pair");
            if !self.connection.poll_established(qp)? {
                return Ok(false);
            }
            self.established = true;
            if queues.nudges {
                self.events.timer.repeat(Some(NUDGE_PERIOD))?;
            }
        }
        cq.arm().map_err(LinkError::Provider)?;
        if failure.is_some() || self.connection.poll_disconnected()? {
            setup.fail(LinkError::Disconnected);
        }
        let done = setup.poll()?;
        if ticked {
            setup.nudge();
        }
        Ok(done)
    }

    fn open_queues(
        &mut self,
        context: &Arc<Context>,
        role: Role,
        source: &mut dyn QueueSource,
    ) -> Result<Queues> {
        let device = context.device();
        let is_iwarp = device.transport == Transport::Iwarp;
        if is_iwarp && self.params.notify == Notify::Imm {
            return Err(SetupError::NoImmediates.into());
        }
        self.params.readable_ring = is_iwarp;
        let factory = self.config.provider.factory(device);
        let domain = ProtectionDomain::new(context)?;
        let (mut qp, mut cq) = source.open(&factory, &domain, &self.params, &self.events.bell)?;
        self.connection.prepare(qp.device().expect("a device's provider made the queue pair"))?;
        self.events.watch_queues(&mut qp, &mut cq)?;
        let domain = Domain::Device(domain);
        // SAFETY: the source made both queues for these parameters, in this domain.
        let greeting = unsafe { Greeting::new(qp, cq, &domain, &self.params, role) }?;
        Ok(Queues {
            greeting,
            domain,
            provider: factory.name,
            nudges: is_iwarp && role == Role::Connector,
        })
    }

    fn into_channel(self) -> Result<Channel> {
        let Queues { mut greeting, domain, provider, .. } =
            self.queues.expect("HELLOs need queues");
        // SAFETY: this only looks at which kind of queue it is.
        let in_hub = matches!(unsafe { greeting.setup().queues() }.1, AnyCq::Shared(_));
        let peer = Peer::Remote(self.connection);
        let mut channel = Channel::assemble(
            greeting.finish(),
            peer,
            self.events,
            domain,
            provider,
            &self.config,
        )?;
        channel.in_hub = in_hub;
        Ok(channel)
    }

    /// An unanswered iWARP dial cannot be cancelled: dropping it waits until the kernel gives up.
    fn abandon(self) {
        if !self.established && self.queues.as_ref().is_some_and(|queues| queues.nudges) {
            // Without a thread, it is dropped here.
            _ = thread::Builder::new().name("immring-abandon".into()).spawn(move || drop(self));
        }
    }

    fn timed_out(&self) -> Error {
        let stage = if self.established {
            "the peer connected, but sent no HELLO: check that it is an immring program"
        } else {
            "the peer did not answer: check that it is running and accepting, with the same bootstrap"
        };
        Error::new(
            ErrorKind::TimedOut,
            format!("timed out after {:?}; {stage}", self.config.connect_timeout),
        )
    }
}

fn action(role: Role, peer: SocketAddr) -> String {
    match role {
        Role::Connector => format!("connect to {peer}"),
        Role::Acceptor => format!("accept {peer}"),
    }
}
