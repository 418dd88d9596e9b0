//! Admitting a hub's channels to completion queues, and waiting on those.

use std::sync::Arc;

use immring_core::provider::CompletionQueue;
use immring_core::{Error as LinkError, Params};
use slab::Slab;

use super::devices::Watched;
use super::inbox::{Member, Queue, Queues, Shared};
use super::{Owner, Reactor, Sources, Subscription};
use crate::Result;
use crate::transport::{Completions, Device, DeviceInfo, Endpoint, News, Watcher};

/// rxe's limit, and 2 MiB on mlx5.
const QUEUE_ENTRIES: u32 = 32_767;
/// With more queues than this to poll, one that is found empty is armed, and left alone.
const MAX_IDLE_AWAKE: usize = 8;

/// The device of a queue that no newcomer can join.
const GONE: usize = usize::MAX;

/// What a hub does next, for the channel with that index.
pub(crate) enum Next {
    Ready(usize),
    /// It was reported, and the application has not polled it.
    Neglected(usize),
    Nothing,
}

#[derive(Debug)]
pub(crate) struct Pool {
    shared: Shared,
    devices: Slab<Watched>,
    /// The queues of devices that have gone, with their sizes.
    orphans: Vec<(usize, u32)>,
    pub(crate) reactor: Arc<Reactor>,
}

impl Pool {
    pub(crate) fn new() -> Result<Self> {
        let (shared, devices, orphans) = Default::default();
        Ok(Self { shared, devices, orphans, reactor: Reactor::new()? })
    }

    pub(crate) fn len(&self) -> usize {
        self.shared.get().queues.len()
    }

    /// Finds a queue for an endpoint. `watcher` is woken for its completions until its inbox is
    /// [assigned](Self::assign).
    pub(crate) fn join(
        &mut self,
        endpoint: &mut dyn Endpoint,
        info: &DeviceInfo,
        params: &Params,
        watcher: Arc<dyn Watcher>,
    ) -> Result<Member> {
        info.news.clone().map(|news| self.index_of(news, None)).transpose()?;
        let queue = self.queue_with_room(endpoint, info.device.as_ref(), params.completions())?;
        Ok(Member::join(&self.shared, queue, params.completions(), watcher))
    }

    pub(crate) fn assign(&self, inbox: usize, channel: usize) {
        self.shared.get().inboxes.assign(inbox, channel);
    }

    pub(crate) fn list(&self, inbox: usize) {
        self.shared.get().inboxes.list(inbox);
    }

    /// The channel that has been ready for longest, as of the last [`poll`](Self::poll).
    #[inline(always)]
    pub(crate) fn next_ready(&self) -> Next {
        let inboxes = &mut self.shared.get().inboxes;
        match inboxes.take_neglected() {
            Some(channel) => Next::Neglected(channel),
            None => inboxes.next_ready().map_or(Next::Nothing, Next::Ready),
        }
    }

    /// Sorts what the queues hold.
    #[inline]
    pub(crate) fn poll(&self) -> Result<()> {
        let shared = &mut *self.shared.get();
        if shared.awake.len() > MAX_IDLE_AWAKE {
            return arm_empty(shared);
        }
        for &index in &shared.awake {
            shared.queues[index].sort_all(&mut shared.inboxes);
        }
        Ok(())
    }

    /// Arms the queues that are empty, and returns whether any was awake. If none was, every later
    /// completion makes the reactor's descriptor readable.
    pub(crate) fn arm(&self) -> Result<bool> {
        let shared = &mut *self.shared.get();
        let any = !shared.awake.is_empty();
        arm_empty(shared).map(|()| any)
    }

    /// Whether some completions would show only through the reactor.
    pub(crate) fn has_armed(&self) -> bool {
        let shared = self.shared.get();
        shared.awake.len() < shared.queues.len()
    }

    pub(crate) fn take_wakeup(&mut self, index: usize, source: Sources) -> Result<()> {
        let mut shared = self.shared.get();
        let Queues { queues, awake, .. } = &mut *shared;
        let Some(queue) = queues.get_mut(index).filter(|it| it.device != Some(GONE)) else {
            return Ok(());
        };
        awake.extend(std::mem::take(&mut queue.armed).then_some(index));
        let (taken, device) = (queue.cq.take_wakeup(), queue.device);
        drop(shared);
        // Another thread may have read of the device's end.
        if let (Sources::WAKE, Some(device)) = (source, device) {
            self.check_on(device);
        }
        taken
    }

    pub(crate) fn take_device_events(&mut self, index: usize) -> Result<()> {
        let taken = self.devices.get(index).map_or(Ok(()), Watched::take_events);
        self.check_on(index);
        taken
    }

    /// A queue that overflows loses completions, so each channel claims all that it could need.
    fn queue_with_room(
        &mut self,
        endpoint: &mut dyn Endpoint,
        device: Option<&Arc<dyn Device>>,
        entries: u32,
    ) -> Result<usize> {
        let size = device.map_or(0, |it| it.max_completions().min(QUEUE_ENTRIES)).max(entries);
        let device =
            device.map(|device| self.index_of(device.clone(), Some(device))).transpose()?;
        let Queues { queues, awake, inboxes } = &mut *self.shared.get();
        let fits = |(index, queue): (usize, &mut Queue)| {
            queue.reclaim(inboxes);
            (queue.device == device && queue.spare >= entries).then_some(index)
        };
        if let Some(index) = device.and_then(|_| queues.iter_mut().find_map(fits)) {
            return Ok(index);
        }
        let subscription = Subscription::new(&self.reactor, Owner::Queue(queues.vacant_key()));
        let cq = endpoint.create_cq(size, subscription.watcher(Sources::COMPLETION))?;
        let queue = Queue {
            cq,
            device,
            spare: size,
            owed: Vec::new(),
            armed: false,
            source: queues.vacant_key() as u32,
            _subscription: subscription,
        };
        let index = *awake.push_mut(queues.insert(queue));
        if let Some(device) = device {
            self.devices[device].queues.push((index, size));
        }
        Ok(index)
    }

    fn index_of(&mut self, news: Arc<dyn News>, device: Option<&Arc<dyn Device>>) -> Result<usize> {
        if let Some((index, _)) = self.devices.iter().find(|(_, known)| known.is(&news)) {
            return Ok(index);
        }
        let subscription =
            Subscription::new(&self.reactor, Owner::Device(self.devices.vacant_key()));
        Ok(self.devices.insert(Watched::new(news, device.cloned(), subscription)?))
    }

    /// Lets go of a device if it has gone. Its channels fail by themselves.
    #[cold]
    fn check_on(&mut self, device: usize) {
        if !self.devices.get(device).is_some_and(Watched::is_gone) {
            return;
        }
        let mut device = self.devices.remove(device);
        for &(index, _) in &device.queues {
            let Queues { queues, awake, .. } = &mut *self.shared.get();
            // Its descriptor stays ready for ever.
            queues[index].cq.event_fd().inspect(|&fd| device.unwatch(fd));
            (queues[index].device, queues[index].armed) = (Some(GONE), true);
            awake.retain(|&it| it != index);
        }
        self.orphans.append(&mut device.queues);
        self.drop_orphans();
    }

    /// Drops each queue that has lost its device, once its last channel has left.
    pub(crate) fn drop_orphans(&mut self) {
        self.orphans.retain(|&(index, size)| {
            let queues = &mut self.shared.get().queues;
            let Queue { spare, owed, .. } = &queues[index];
            let is_used = spare + owed.iter().map(|(entries, _)| entries).sum::<u32>() < size;
            if !is_used {
                queues.remove(index);
            }
            is_used
        });
    }
}

/// Polls the queues that are awake, and arms the empty ones. Those are polled once more, so that
/// they miss nothing.
fn arm_empty(Queues { queues, awake, inboxes }: &mut Queues) -> Result<()> {
    let mut result = Ok(());
    awake.retain(|&index| {
        let queue = &mut queues[index];
        if !queue.sort_all(inboxes) {
            let armed = queue.cq.arm();
            (queue.armed, result) = (armed.is_ok(), result.and(armed));
            queue.sort_all(inboxes);
        }
        !queue.armed
    });
    Ok(result.map_err(LinkError::Provider)?)
}
