//! Admitting channels to shared completion queues, and waiting on those.

#![forbid(unsafe_code)]

use std::sync::{Arc, Mutex};

use immring_core::provider::{CompletionQueue, QueuePair};
use immring_core::{Error as LinkError, Params};
use immring_verbs::{Context, DeviceCq, ProtectionDomain};

use super::queue::{Member, Queue, Queues};
use super::{ChannelId, Key};
use crate::Result;
use crate::device::{AnyCq, AnyQp, Factory, QueueSource};
use crate::os::{Bell, Poller, lock};

/// rxe's limit, and 2 MiB on mlx5.
const QUEUE_ENTRIES: u32 = 32_767;

#[derive(Debug)]
pub(super) struct Pool {
    shared: Arc<Mutex<Queues>>,
    devices: Vec<Arc<Context>>,
    poller: Arc<Poller>,
}

impl Pool {
    pub(super) fn new(poller: Arc<Poller>) -> Self {
        Self { shared: Arc::default(), devices: Vec::new(), poller }
    }

    pub(super) fn len(&self) -> usize {
        lock(&self.shared).queues.len()
    }

    pub(super) fn assign(&self, inbox: usize, id: ChannelId) {
        lock(&self.shared).inboxes.assign(inbox, id);
    }

    pub(super) fn list(&self, inbox: usize) {
        lock(&self.shared).inboxes.list(inbox);
    }

    /// The channel that has been ready for longest. It looks at the queues only when it knows of
    /// none, or if `refresh`.
    pub(super) fn next_ready(&self, refresh: bool) -> Option<ChannelId> {
        let Queues { queues, inboxes } = &mut *lock(&self.shared);
        if !refresh && let Some(id) = inboxes.next_ready() {
            return Some(id);
        }
        queues.iter_mut().for_each(|queue| queue.sort_all(inboxes));
        inboxes.next_ready()
    }

    /// Arms every queue that is not armed, and returns whether there was one.
    pub(super) fn arm(&self) -> Result<bool> {
        let mut any = false;
        for queue in lock(&self.shared).queues.iter_mut().filter(|queue| !queue.armed) {
            queue.cq.arm().map_err(LinkError::Provider)?;
            (queue.armed, any) = (true, true);
        }
        Ok(any)
    }

    pub(super) fn take_events(&self, queue: usize) -> Result<()> {
        let queue = &mut lock(&self.shared).queues[queue];
        queue.armed = false;
        device_queue(&mut queue.cq).take_events()?;
        Ok(())
    }

    /// Each failure rings the bell of the channel concerned.
    pub(super) fn take_device_events(&self, device: usize) -> Result<()> {
        Ok(self.devices[device].dispatch_events()?)
    }

    /// A queue that overflows loses completions, so each channel claims all that it could need.
    fn queue_with_room(
        &mut self,
        factory: &Factory,
        context: &Arc<Context>,
        entries: u32,
    ) -> Result<usize> {
        let queues = &mut lock(&self.shared).queues;
        let fits = |queue: &mut Queue| {
            queue.spare >= entries
                && Arc::ptr_eq(device_queue(&mut queue.cq).watch().context(), context)
        };
        if let Some(index) = queues.iter_mut().position(fits) {
            return Ok(index);
        }
        if !self.devices.iter().any(|known| Arc::ptr_eq(known, context)) {
            self.poller.add(context.async_fd(), Key::Device(self.devices.len()).into())?;
            self.devices.push(context.clone());
        }
        let size = QUEUE_ENTRIES.min(context.device().limits.max_cqe).max(entries);
        let mut cq = (factory.create_cq)(context, size)?;
        self.poller.add(device_queue(&mut cq).event_fd(), Key::Queue(queues.len()).into())?;
        tracing::debug!(device = context.device().name, size, "opened a shared completion queue");
        queues.push(Queue::new(cq, size));
        Ok(queues.len() - 1)
    }
}

impl QueueSource for Pool {
    fn open(
        &mut self,
        factory: &Factory,
        domain: &Arc<ProtectionDomain>,
        params: &Params,
        bell: &Arc<Bell>,
    ) -> Result<(AnyQp, AnyCq)> {
        let queue = self.queue_with_room(factory, domain.context(), params.completions())?;
        let qp = factory.create_qp(domain, &mut lock(&self.shared).queues[queue].cq, params)?;
        let member = Member::join(&self.shared, queue, qp.id(), params.completions(), bell);
        Ok((qp, AnyCq::Shared(member)))
    }
}

fn device_queue(cq: &mut AnyCq) -> &mut dyn DeviceCq {
    cq.device().expect("a hub's queues come from a device's provider")
}
