//! A connection with no link on it: its queues are the program's own.

mod memory;
mod queues;
mod request;
mod staging;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use immring_core::Role;
use immring_core::provider::{CompletionQueue, Limits, QueuePair, Shapes};

pub use self::memory::{Memory, Span};
use self::queues::Queues;
pub use self::request::{Completion, Failure, Payload, Request};
use super::Obstacle;
use super::owned::OwnedEndpoint;
use super::transfer::Rights;
use crate::reactor::{Deadline, Sources, Subscription, coarse_time};
use crate::transport::{Completions, DeviceInfo, Endpoint, Watcher, foreign_domain, threads};
use crate::{Config, Error, Result};

/// How often the device's own events are taken. Ticks start at the shorter period, and double.
const TICK: Duration = Duration::from_secs(1);
const FIRST_TICK: Duration = Duration::from_millis(20);
/// With those ticks, nudges go on for about three seconds.
const NUDGES: u8 = 8;

/// An endpoint whose device is not known yet.
#[derive(Debug)]
pub(crate) struct Resolving {
    endpoint: OwnedEndpoint,
    pub(crate) subscription: Subscription,
    watcher: Arc<dyn Watcher>,
}

impl Resolving {
    pub(crate) fn new(endpoint: Box<dyn Endpoint>) -> Result<Self> {
        let (endpoint, subscription) = (OwnedEndpoint::new(endpoint), Subscription::alone()?);
        Ok(Self { endpoint, watcher: subscription.watcher(Sources::CONNECTION), subscription })
    }

    pub(crate) fn peer_addr(&self) -> Option<SocketAddr> {
        self.endpoint.addresses.map(|(_, peer)| peer)
    }

    pub(crate) fn poll_device(&mut self) -> Result<Option<DeviceInfo>> {
        self.endpoint.inner.poll_device(&self.watcher)
    }

    /// `device` is what [`poll_device`](Self::poll_device) found.
    pub(crate) fn create_queues(
        self,
        device: DeviceInfo,
        role: Role,
        config: &Config,
    ) -> Result<Bare> {
        let Self { mut endpoint, subscription, .. } = self;
        if config.settings.domain.as_ref().is_some_and(|it| !Arc::ptr_eq(it, &device.domain)) {
            return Err(foreign_domain());
        }
        let mut params = config.params()?;
        params.max_inline = config.max_inline.or(device.max_inline).unwrap_or(params.max_inline);
        let may_nudge = device.iwarp && role == Role::Connector;
        let asked = params.with_send_depth(params.send_depth + u32::from(may_nudge));
        let watcher = subscription.watcher(Sources::COMPLETION);
        let mut cq = endpoint.inner.create_cq(asked.completions(), watcher)?;
        // SAFETY: all three go into one value, which uses them only through `&mut self`.
        let qp = unsafe { endpoint.inner.create_qp(&mut cq, &asked) }?;
        Ok(Bare {
            nudges: if may_nudge && qp.limits().send_depth >= asked.send_depth {
                NUDGES
            } else {
                0
            },
            // SAFETY: they have just been made, and are nudged only if they have the room.
            queues: unsafe { Queues::new(qp, cq, &device, &params) }?,
            endpoint,
            subscription,
            device,
            role,
            tick: FIRST_TICK,
            checked_at: 0,
            is_established: false,
            is_armed: false,
            is_over: false,
            ended_by: None,
        })
    }
}

/// A queue pair, from its creation to its end.
#[derive(Debug)]
pub(crate) struct Bare {
    // siw cannot destroy a queue pair that is still being connected, so the endpoint goes first.
    endpoint: OwnedEndpoint,
    queues: Queues,
    pub(crate) subscription: Subscription,
    pub(crate) device: DeviceInfo,
    role: Role,
    /// siw can sit on the connector's first message until more bytes follow. Until something has
    /// arrived, this many more ticks supply them.
    nudges: u8,
    tick: Duration,
    checked_at: i64,
    is_established: bool,
    is_armed: bool,
    /// Whether the transport has seen the connection end. Completions may still be waiting.
    is_over: bool,
    /// Set as the queue pair is stopped.
    ended_by: Option<Error>,
}

impl Bare {
    pub(crate) fn poll_established(&mut self) -> Result<bool> {
        self.check()?;
        self.is_established = self.endpoint.inner.poll_established(&mut self.queues.qp)?;
        if self.is_established {
            // News that came with the last step is looked at by the first poll.
            self.subscription.wake();
            self.subscription.repeat(Some(if self.nudges > 0 { self.tick } else { TICK }))?;
        }
        Ok(self.is_established)
    }

    /// Drops a connection that could not be established, without waiting for its listener.
    pub(crate) fn abandon(self) {
        if self.device.slow_to_cancel && self.role == Role::Connector {
            threads::discard(self);
        }
    }

    pub(crate) fn limits(&self) -> Limits {
        self.queues.limits()
    }

    pub(crate) fn shapes(&self) -> Shapes {
        self.queues.qp.shapes()
    }

    pub(crate) fn failure(&self) -> Option<Failure> {
        self.queues.failure
    }

    pub(crate) fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        self.endpoint.addresses
    }

    pub(crate) fn memory(&self, len: usize, rights: Rights) -> Result<Memory> {
        self.queues.generation.check()?;
        Memory::new(&self.device.domain, len, rights).map_err(|it| it.during("register memory"))
    }

    /// Only once it is established.
    pub(crate) fn post(&mut self, tag: u64, request: Request<'_>) -> Result<()> {
        self.check()?;
        // SAFETY: it has not ended.
        unsafe { self.queues.post(tag, request) }.map_err(|error| error.during("post a request"))
    }

    pub(crate) fn post_recv(&mut self, tag: u64, into: Span<'_>) -> Result<()> {
        self.check()?;
        // SAFETY: it has not ended.
        unsafe { self.queues.post_recv(tag, into) }.map_err(|error| error.during("post a receive"))
    }

    pub(crate) fn ring(&mut self) -> Result<()> {
        self.check()?;
        self.queues.qp.ring().map_err(|fault| self.end(Obstacle::Provider(fault)))
    }

    /// Yields whatever succeeded, even after the end, before it yields the cause of that.
    pub(crate) fn poll(&mut self) -> Result<Option<Completion>> {
        self.queues.generation.check()?;
        if let Some(completion) = self.queues.poll() {
            if !matches!(completion, Completion::Finished { .. }) {
                self.nudges = 0;
            }
            return Ok(Some(completion));
        }
        match self.queues.failure {
            Some(failure) => Err(self.end(Obstacle::Device(failure.status))),
            None if self.is_over => Err(self.end(Obstacle::Disconnected)),
            None => self.check().map(|()| None),
        }
    }

    /// Arms the completion queue unless it is armed, and returns whether it had to.
    pub(crate) fn arm(&mut self) -> Result<bool> {
        if self.is_armed {
            return Ok(false);
        }
        self.queues.cq.arm().map_err(|fault| self.end(Obstacle::Provider(fault)))?;
        self.is_armed = true;
        Ok(true)
    }

    /// Takes events at most every few milliseconds, for a caller that only ever polls.
    pub(crate) fn check_on_peer(&mut self) -> Result<()> {
        let now = coarse_time();
        if now != std::mem::replace(&mut self.checked_at, now) {
            self.take_events(Deadline::Now)?;
        }
        Ok(())
    }

    /// Waits for the descriptor until `deadline`, and takes all its events.
    pub(crate) fn take_events(&mut self, deadline: Deadline) -> Result<()> {
        let ready = self.subscription.reactor.take_sources(deadline, Sources::empty())?;
        if ready.intersects(Sources::COMPLETION | Sources::WAKE) {
            self.is_armed = false;
            self.queues.cq.take_wakeup()?;
        }
        if ready.contains(Sources::TIMER) {
            self.on_tick()?;
        }
        if !(ready - Sources::COMPLETION).is_empty() {
            self.is_over |= self.endpoint.inner.is_over();
        }
        Ok(())
    }

    fn on_tick(&mut self) -> Result<()> {
        self.take_device_events()?;
        if self.nudges > 0 && self.ended_by.is_none() {
            self.nudges -= 1;
            // SAFETY: it has not ended.
            unsafe { self.queues.nudge() };
            // The next poll reports a failure, after whatever has succeeded.
            _ = self.ring();
        }
        self.tick = if self.nudges > 0 { TICK.min(self.tick * 2) } else { TICK };
        self.subscription.repeat(Some(self.tick))
    }

    fn take_device_events(&self) -> Result<()> {
        self.device.device.as_ref().map_or(Ok(()), |device| device.take_events())
    }

    fn check(&self) -> Result<()> {
        self.queues.generation.check()?;
        self.ended_by.as_ref().map_or(Ok(()), |cause| Err(cause.duplicate()))
    }

    /// Stops the queue pair and tells the peer, unless that is done, and returns the cause.
    fn end(&mut self, symptom: Obstacle) -> Error {
        if let Some(first) = &self.ended_by {
            return first.duplicate();
        }
        // The device may know the reason behind a flush.
        _ = self.take_device_events();
        let endpoint = &mut self.endpoint.inner;
        endpoint.is_over();
        let syndrome = self.queues.qp.vendor_syndrome();
        let cause = endpoint.explain(symptom, true).fatal().with_vendor_syndrome(syndrome);
        // If this fails, it is tried again before any memory is given back.
        _ = self.queues.qp.stop();
        endpoint.disconnect();
        self.ended_by.insert(cause).duplicate()
    }
}

impl Drop for Bare {
    /// The queue pair stops before the peer is told of the disconnection.
    fn drop(&mut self) {
        let must_wait = self.device.slow_to_cancel && !self.is_established;
        if !must_wait && self.queues.generation.is_current() {
            _ = self.queues.qp.stop();
        }
    }
}
