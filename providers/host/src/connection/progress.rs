//! One endpoint, from its first packet to the exchange of HELLOs.

use std::sync::Arc;
use std::time::Duration;

use immring_core::provider::CompletionQueue;
use immring_core::{Role, SetupError};

use super::opening::Opening;
use super::owned::OwnedEndpoint;
use super::{Connection, Obstacle};
use crate::reactor::{Deadline, Errand, Member, Pool, Sources, Subscription};
use crate::transport::{AnyCq, Completions, Watcher, threads};
use crate::{Config, Error, ErrorKind, Result};

/// How often an iWARP connector repeats its empty WRITE while HELLO is unanswered.
const NUDGE_PERIOD: Duration = Duration::from_millis(20);

/// An opening after a step, and whether that is done.
type Stepped = (Box<Opening>, Result<bool>);

#[derive(Debug)]
pub(super) struct Progress {
    /// `None` while the errand has it.
    opening: Option<Box<Opening>>,
    errand: Option<Errand<Stepped>>,
    /// Its place in a hub's queue, until it is established and no other thread can have it.
    member: Option<Member>,
    inbox: Option<usize>,
    watcher: Arc<dyn Watcher>,
    slow_to_cancel: bool,
    pub(super) established: bool,
    next_nudge: Deadline,
}

impl Progress {
    pub(super) fn new(endpoint: OwnedEndpoint, watcher: Arc<dyn Watcher>) -> Self {
        Self {
            opening: Some(Box::new(Opening::new(endpoint))),
            errand: None,
            member: None,
            inbox: None,
            watcher,
            slow_to_cancel: false,
            established: false,
            next_nudge: Deadline::Never,
        }
    }

    /// Returns whether the HELLOs have been exchanged.
    pub(super) fn advance(
        &mut self,
        role: Role,
        config: &Config,
        subscription: &Subscription,
        mut pool: Option<&mut Pool>,
    ) -> Result<bool> {
        if pool.is_none() {
            subscription.reactor.take_sources(Deadline::Now, Sources::empty())?;
        }
        if let Some(setup) = self.opening.as_mut().and_then(|it| it.setup.as_mut()) {
            // SAFETY: this reads events, and does nothing else.
            unsafe { setup.get().queues() }.1.take_wakeup()?;
        }
        while !self.established {
            if !self.step(config)? {
                return Ok(false);
            }
            self.follow_up(role, config, subscription, pool.as_deref_mut())?;
        }
        self.exchange_hellos()
    }

    /// Does what comes after a step, on the caller's thread.
    fn follow_up(
        &mut self,
        role: Role,
        config: &Config,
        subscription: &Subscription,
        pool: Option<&mut Pool>,
    ) -> Result<()> {
        let opening = self.opening.as_mut().expect("the step is done");
        let device = opening.device.as_ref().expect("the first step finds it");
        let needs_nudges = device.iwarp && role == Role::Connector;
        self.slow_to_cancel = device.slow_to_cancel;
        if opening.needs_plan() {
            self.member = opening.plan(config, subscription.watcher(Sources::COMPLETION), pool)?;
            return Ok(());
        }
        let Some(setup) = &mut opening.setup else {
            return opening.assemble(role, self.member.as_mut());
        };
        self.established = true;
        if let Some(member) = self.member.take() {
            self.inbox = Some(member.inbox);
            // SAFETY: what it replaces was never polled and stood for this very queue, so the set-up
            // still sees each of its queue pair's completions, and no others.
            *unsafe { setup.get().queues() }.1 = AnyCq::new(member);
        }
        if needs_nudges {
            self.next_nudge = Deadline::after(Some(NUDGE_PERIOD / 2));
            subscription.repeat(Some(NUDGE_PERIOD))?;
        }
        Ok(())
    }

    /// Returns whether the next step is done. A worker takes it if it would hold up other channels.
    fn step(&mut self, config: &Config) -> Result<bool> {
        let Some(mut opening) = self.opening.take() else {
            let Some((mut opening, done)) = self.errand.as_ref().and_then(Errand::take) else {
                return Ok(false);
            };
            let done = done.and_then(|done| opening.endpoint.inner.resume().map(|()| done));
            return self.take_back((opening, done));
        };
        let workers = config.workers.as_ref().filter(|_| opening.endpoint.inner.pause());
        let watcher = self.watcher.clone();
        let step = move || {
            let done = opening.step(&watcher);
            (opening, done)
        };
        let Some(workers) = workers else { return self.take_back(step()) };
        self.errand = Some(workers.start(self.watcher.clone(), step));
        Ok(false)
    }

    fn take_back(&mut self, (opening, done): Stepped) -> Result<bool> {
        self.errand = None;
        self.opening = Some(opening);
        done
    }

    fn exchange_hellos(&mut self) -> Result<bool> {
        let Some(Opening { endpoint, setup: Some(setup), .. }) = self.opening.as_deref_mut() else {
            unreachable!("an established endpoint has its queues");
        };
        let setup = setup.get();
        // SAFETY: this arms the queue, and does nothing else.
        unsafe { setup.queues() }.1.arm().map_err(Obstacle::Provider)?;
        if endpoint.inner.is_over() {
            setup.fail(Obstacle::Disconnected);
        }
        let done = setup.poll().map_err(|error| match error {
            SetupError::Link(symptom) => {
                // SAFETY: this reads a number.
                let syndrome = unsafe { setup.queues() }.0.vendor_syndrome();
                endpoint.inner.explain(symptom, false).with_vendor_syndrome(syndrome)
            }
            error => error.into(),
        })?;
        if self.next_nudge.has_passed() {
            self.next_nudge = Deadline::after(Some(NUDGE_PERIOD / 2));
            setup.nudge();
        }
        Ok(done)
    }

    pub(super) fn finish(self, subscription: Subscription, config: &Config) -> Result<Connection> {
        let Some(Opening { mut endpoint, device: Some(device), setup: Some(mut setup), .. }) =
            self.opening.map(|opening| *opening)
        else {
            unreachable!("HELLOs need queues");
        };
        let link = setup.finish(config.transfer_window as u64).expect("a set-up is finished once");
        endpoint.addresses = endpoint.inner.addresses();
        tracing::debug!(?endpoint.addresses, device.name, device.provider, "channel open");
        let (endpoint, inbox, state) = (endpoint.into(), self.inbox, Default::default());
        let connection = Connection { link, endpoint, subscription, device, inbox, state };
        connection.watch_peer(config.settings.peer_timeout()).map(|()| connection)
    }

    pub(super) fn abandon(self, role: Role) {
        if self.slow_to_cancel && role == Role::Connector && !self.established {
            // Not on a hub's workers, which a few silent listeners could then keep busy.
            threads::discard((self.opening, self.errand));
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
