//! An endpoint on its way to being established, and all that has been made for it.
//!
//! Three steps can wait for hardware, so any thread may [take](Opening::step) them: finding the
//! device, creating queues and keys, and connecting. What needs a hub's queues comes
//! in between, on the hub's thread.

use std::sync::Arc;

use immring_core::provider::QueuePair;
use immring_core::{Params, Role, Setup};

use super::memory::{self, Rings};
use super::owned::{OwnedEndpoint, OwnedSetup};
use crate::reactor::{Member, Pool};
use crate::transport::{AnyCq, AnyQp, DeviceInfo, Unpolled, Watcher, foreign_domain};
use crate::{Config, Result};

#[derive(Debug)]
pub(super) struct Opening {
    // siw cannot destroy a queue pair that is still being connected, so the endpoint goes first.
    pub(super) endpoint: OwnedEndpoint,
    pub(super) device: Option<DeviceInfo>,
    parts: Option<Parts>,
    pub(super) setup: Option<OwnedSetup>,
    /// Tells a hub that the queue pair may still report to its queue.
    tenancy: Arc<()>,
}

/// What a set-up is made of, in the order of dropping.
#[derive(Debug)]
struct Parts {
    qp: Option<AnyQp>,
    /// Its own, or a stand-in for the hub's.
    cq: Option<AnyCq>,
    rings: Option<Rings>,
    params: Params,
    completions: Arc<dyn Watcher>,
}

impl Opening {
    pub(super) fn new(endpoint: OwnedEndpoint) -> Self {
        Self { endpoint, device: None, parts: None, setup: None, tenancy: Arc::default() }
    }

    /// Returns whether the step that was due is done.
    pub(super) fn step(&mut self, watcher: &Arc<dyn Watcher>) -> Result<bool> {
        let endpoint = &mut *self.endpoint.inner;
        if let Some(setup) = &mut self.setup {
            // SAFETY: this connects the queue pair, and does nothing else.
            return endpoint.poll_established(unsafe { setup.get().queues() }.0);
        }
        let (Some(parts), Some(device)) = (&mut self.parts, &self.device) else {
            self.device = endpoint.poll_device(watcher)?;
            return Ok(self.device.is_some());
        };
        if parts.qp.is_none() {
            let create =
                || endpoint.create_cq(parts.params.completions(), parts.completions.clone());
            let cq = parts.cq.take().map_or_else(create, Ok)?;
            // SAFETY: all three go into one connection, which is not `Sync`.
            parts.qp = Some(unsafe { endpoint.create_qp(parts.cq.insert(cq), &parts.params) }?);
        }
        parts.rings = Some(match endpoint.memory() {
            Some(memory) => Rings(memory, Vec::new()),
            None => memory::allocate(&device.domain, &parts.params)?,
        });
        Ok(true)
    }

    /// Whether the step that was last done is the first.
    pub(super) fn needs_plan(&self) -> bool {
        self.parts.is_none() && self.setup.is_none()
    }

    /// Follows the first step. In a hub, it returns the place in a queue, which stays on its thread.
    pub(super) fn plan(
        &mut self,
        config: &Config,
        completions: Arc<dyn Watcher>,
        pool: Option<&mut Pool>,
    ) -> Result<Option<Member>> {
        let (endpoint, device) = (&mut *self.endpoint.inner, self.device.as_ref());
        let device = device.expect("the first step finds it");
        if config.settings.domain.as_ref().is_some_and(|it| !Arc::ptr_eq(it, &device.domain)) {
            return Err(foreign_domain());
        }
        let mut params = config.params()?;
        params.readable_ring = device.iwarp;
        params.max_inline = config.max_inline.or(device.max_inline).unwrap_or(params.max_inline);
        let parts = Parts { qp: None, cq: None, rings: None, params, completions };
        let parts = self.parts.insert(parts);
        let Some(pool) = pool else { return Ok(None) };
        let mut member = pool.join(endpoint, device, &params, parts.completions.clone())?;
        member.tenant = Arc::downgrade(&self.tenancy);
        parts.cq = member.with_queue(|cq| endpoint.stand_in(cq));
        if parts.cq.is_none() {
            // SAFETY: a hub is not `Sync`, and its channels never leave it.
            parts.qp = Some(member.with_queue(|cq| unsafe { endpoint.create_qp(cq, &params) })?);
        }
        Ok(Some(member))
    }

    /// Follows the second step, and posts the receives.
    pub(super) fn assemble(&mut self, role: Role, member: Option<&mut Member>) -> Result<()> {
        let Some(Parts { qp: Some(qp), cq, rings: Some(rings), params, .. }) = self.parts.take()
        else {
            unreachable!("the second step makes both");
        };
        let cq = cq.filter(|_| member.is_none()).unwrap_or_else(|| AnyCq::new(Unpolled(())));
        if let Some(member) = member {
            member.route(qp.id());
        }
        // SAFETY: the endpoint vouches for its queues, and a hub's is in place before the first poll.
        // The memory is freed only once the queue pair has stopped, and after an error here nothing
        // has been posted.
        let setup = unsafe { Setup::new(qp, cq, rings.0, &params, role) }?;
        self.setup = Some(OwnedSetup::new(setup, rings.1));
        Ok(())
    }
}
