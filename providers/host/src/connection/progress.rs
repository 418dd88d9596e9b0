//! One endpoint, from its first packet to the exchange of HELLOs.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use immring_core::provider::CompletionQueue;
use immring_core::{Role, Setup, SetupError};

use super::owned::{OwnedEndpoint, OwnedSetup};
use super::{Connection, Obstacle, memory};
use crate::reactor::{Deadline, Pool, Sources, Subscription};
use crate::transport::{Completions, DeviceInfo, Endpoint, Watcher, foreign_domain};
use crate::{Config, Error, ErrorKind, Result};

/// How often an iWARP connector repeats its empty WRITE while HELLO is unanswered.
const NUDGE_PERIOD: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub(super) struct Progress {
    // siw cannot destroy a queue pair that is still being connected, so the endpoint goes first.
    endpoint: OwnedEndpoint,
    queues: Option<Queues>,
    watcher: Arc<dyn Watcher>,
    pub(super) established: bool,
    next_nudge: Deadline,
}

#[derive(Debug)]
struct Queues {
    setup: OwnedSetup,
    device: DeviceInfo,
    inbox: Option<usize>,
}

impl Progress {
    pub(super) fn new(endpoint: OwnedEndpoint, watcher: Arc<dyn Watcher>) -> Self {
        Self { endpoint, queues: None, watcher, established: false, next_nudge: Deadline::Never }
    }

    /// Returns whether the HELLOs have been exchanged.
    pub(super) fn advance(
        &mut self,
        role: Role,
        config: &Config,
        subscription: &Subscription,
        pool: Option<&mut Pool>,
    ) -> Result<bool> {
        if pool.is_none() {
            subscription.reactor.take_sources(Deadline::Now, Sources::empty())?;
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

    pub(super) fn finish(self, subscription: Subscription, config: &Config) -> Result<Connection> {
        let Self { mut endpoint, queues, .. } = self;
        let Queues { mut setup, device, inbox } = queues.expect("HELLOs need queues");
        let link = setup.finish(config.transfer_window as u64).expect("a set-up is finished once");
        endpoint.addresses = endpoint.inner.addresses();
        tracing::debug!(?endpoint.addresses, device.name, device.provider, "channel open");
        let (endpoint, state) = (endpoint.into(), Default::default());
        let connection = Connection { link, endpoint, subscription, device, inbox, state };
        connection.start_ticking(config.settings.peer_timeout()).map(|()| connection)
    }

    pub(super) fn abandon(self, role: Role) {
        let is_slow = self.queues.as_ref().is_some_and(|queues| queues.device.slow_to_cancel);
        if is_slow && role == Role::Connector && !self.established {
            // Without a thread, it is dropped here.
            _ = thread::Builder::new().name("immring-abandon".into()).spawn(move || drop(self));
        }
    }

    pub(super) fn timed_out(&self, timeout: Duration) -> Error {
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
        if config.settings.domain.as_ref().is_some_and(|it| !Arc::ptr_eq(it, &device.domain)) {
            return Err(foreign_domain());
        }
        let mut params = config.params()?;
        params.readable_ring = device.iwarp;
        params.max_inline = config.max_inline.or(device.max_inline).unwrap_or(params.max_inline);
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
