//! A hub's completion queues, and each channel's view of its own.
//!
//! Whoever polls a queue sorts its entries into an inbox for each channel, and lists the channels
//! that got any. Idle channels are never looked at.

use std::cell::{RefCell, RefMut};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use immring_core::provider::{Completion, CompletionQueue, Event, Fault, Imm};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::Subscription;
use crate::transport::{AnyCq, Completions, Generation, Watcher};

/// What a hub and its channels all refer to.
#[derive(Clone, Debug, Default)]
pub(super) struct Shared(Rc<RefCell<Queues>>);

// SAFETY: every clone belongs to one hub, which moves as a whole. A hub is not `Sync`, and its
// channels never leave it.
unsafe impl Send for Shared {}

impl Shared {
    #[inline(always)]
    pub(super) fn get(&self) -> RefMut<'_, Queues> {
        self.0.borrow_mut()
    }
}

#[derive(Debug, Default)]
pub(super) struct Queues {
    pub(super) queues: Slab<Queue>,
    /// Those that are not armed, and so have to be polled.
    pub(super) awake: Vec<usize>,
    pub(super) inboxes: Inboxes,
}

#[derive(Debug)]
pub(super) struct Queue {
    pub(super) cq: AnyCq,
    /// The device, if other channels can join. Otherwise it goes with its one channel.
    pub(super) device: Option<usize>,
    /// Entries that no channel has claimed.
    pub(super) spare: u32,
    /// Those of handshakes that were given up while another thread had their queue pairs.
    pub(super) owed: Vec<(u32, Weak<()>)>,
    pub(super) armed: bool,
    /// From queue pair number to inbox.
    pub(super) routes: FxHashMap<u32, usize>,
    pub(super) _subscription: Subscription,
}

#[derive(Debug, Default)]
pub(super) struct Inboxes {
    inboxes: Slab<Inbox>,
    ready: VecDeque<usize>,
    last_ready: Option<usize>,
}

#[derive(Debug)]
pub(super) struct Inbox {
    completions: VecDeque<Event>,
    reader: Reader,
    listed: bool,
}

#[derive(Debug)]
enum Reader {
    Handshake(Arc<dyn Watcher>),
    Channel(usize),
}

impl Queue {
    /// Entries are spare again only once their queue pair is gone, and nothing of it is in them.
    pub(super) fn reclaim(&mut self, inboxes: &mut Inboxes) {
        let gone = self.owed.extract_if(.., |(_, tenant)| tenant.strong_count() == 0);
        let entries: u32 = gone.map(|(entries, _)| entries).sum();
        if entries > 0 {
            self.sort_all(inboxes);
            self.spare += entries;
        }
    }

    /// Moves every completion to its inbox, and returns whether there was any. One that has none is
    /// from a queue pair that is gone.
    #[inline(never)]
    pub(super) fn sort_all(&mut self, inboxes: &mut Inboxes) -> bool {
        let mut any = false;
        while let Some(completion) = self.cq.poll() {
            any = true;
            if let Some(&index) = self.routes.get(&completion.queue) {
                inboxes.list(index).completions.push_back(completion.event);
            }
        }
        any
    }
}

impl Inboxes {
    #[inline(always)]
    pub(super) fn list(&mut self, index: usize) -> &mut Inbox {
        let inbox = &mut self.inboxes[index];
        match &inbox.reader {
            Reader::Handshake(watcher) => watcher.wake(),
            Reader::Channel(_) if inbox.listed => {}
            Reader::Channel(_) => {
                inbox.listed = true;
                self.ready.push_back(index);
            }
        }
        inbox
    }

    /// Gives an inbox to the channel that its handshake has become, and lists it.
    pub(super) fn assign(&mut self, index: usize, channel: usize) {
        self.inboxes[index].reader = Reader::Channel(channel);
        self.list(index);
    }

    #[inline(always)]
    pub(super) fn next_ready(&mut self) -> Option<usize> {
        while let Some(index) = self.ready.pop_front() {
            // The inbox may have gone, and its place been taken, since it was listed.
            if let Some(Inbox { reader: Reader::Channel(channel), listed: listed @ true, .. }) =
                self.inboxes.get_mut(index)
            {
                (*listed, self.last_ready) = (false, Some(index));
                return Some(*channel);
            }
        }
        None
    }

    /// The channel that was last ready, if it has left its completions alone.
    #[inline]
    pub(super) fn take_neglected(&mut self) -> Option<usize> {
        match self.inboxes.get(self.last_ready.take()?)? {
            Inbox { reader: Reader::Channel(channel), completions, .. }
                if !completions.is_empty() =>
            {
                Some(*channel)
            }
            _ => None,
        }
    }
}

/// One channel's share of a queue. It never leaves the hub's thread.
#[derive(Debug)]
pub(crate) struct Member {
    shared: Shared,
    queue: usize,
    pub(crate) inbox: usize,
    number: Option<u32>,
    entries: u32,
    /// Alive while the queue pair may outlive this.
    pub(crate) tenant: Weak<()>,
    generation: Generation,
}

impl Member {
    /// Claims `entries` of a queue, for the handshake that `watcher` wakes.
    pub(super) fn join(
        shared: &Shared,
        queue: usize,
        entries: u32,
        watcher: Arc<dyn Watcher>,
    ) -> Self {
        let Queues { queues, inboxes, .. } = &mut *shared.get();
        let reader = Reader::Handshake(watcher);
        let inbox =
            inboxes.inboxes.insert(Inbox { completions: VecDeque::new(), reader, listed: false });
        queues[queue].spare -= entries;
        let generation = Generation::current();
        Self {
            shared: shared.clone(),
            queue,
            inbox,
            number: None,
            entries,
            tenant: Weak::new(),
            generation,
        }
    }

    /// Lends the device's queue, for a queue pair to be created on it.
    pub(crate) fn with_queue<R>(&self, call: impl FnOnce(&mut AnyCq) -> R) -> R {
        call(&mut self.shared.get().queues[self.queue].cq)
    }

    /// Takes the completions of the queue pair `number`, which has posted nothing yet.
    pub(crate) fn route(&mut self, number: u32) {
        let Queues { queues, inboxes, .. } = &mut *self.shared.get();
        // The number may be that of a stopped queue pair, whose last completions are still here.
        if queues[self.queue].device.is_some() {
            queues[self.queue].sort_all(inboxes);
        }
        queues[self.queue].routes.insert(*self.number.insert(number), self.inbox);
    }
}

// SAFETY: it passes on, in order, the device queue's own reports for one queue pair.
unsafe impl CompletionQueue for Member {
    fn poll(&mut self) -> Option<Completion> {
        let Queues { queues, inboxes, .. } = &mut *self.shared.get();
        let mut event = inboxes.inboxes[self.inbox].completions.pop_front();
        if event.is_none() && queues[self.queue].sort_all(inboxes) {
            event = inboxes.inboxes[self.inbox].completions.pop_front();
        }
        Some(Completion { queue: self.number?, event: event? })
    }

    fn poll_immediate(&mut self, _: u32) -> Option<Imm> {
        let inbox = &mut self.shared.get().inboxes.inboxes[self.inbox].completions;
        let &Event::Immediate(imm) = inbox.front()? else { return None };
        inbox.pop_front();
        Some(imm)
    }

    fn is_empty(&mut self) -> bool {
        let Queues { queues, inboxes, .. } = &mut *self.shared.get();
        inboxes.inboxes[self.inbox].completions.is_empty() && queues[self.queue].cq.is_empty()
    }

    /// The hub arms the queue before it sleeps.
    fn arm(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}

impl Completions for Member {}

impl Drop for Member {
    fn drop(&mut self) {
        if !self.generation.is_current() {
            return;
        }
        let Queues { queues, awake, inboxes } = &mut *self.shared.get();
        let queue = &mut queues[self.queue];
        if queue.device.is_some() {
            queue.owed.push((self.entries, self.tenant.clone()));
            queue.reclaim(inboxes);
            if let Some(number) = self.number.filter(|it| queue.routes.get(it) == Some(&self.inbox))
            {
                queue.routes.remove(&number);
            }
        } else if !queues.remove(self.queue).armed {
            awake.retain(|&index| index != self.queue);
        }
        inboxes.inboxes.remove(self.inbox);
    }
}
