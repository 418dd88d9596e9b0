//! Completion queues that many channels share.
//!
//! Whoever polls one sorts its entries into an inbox for each channel, and lists the channels
//! that got any. Idle channels are never looked at.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use immring_core::provider::{Completion, CompletionQueue, Fault};
use immring_verbs::Generation;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::ChannelId;
use crate::device::AnyCq;
use crate::os::{Bell, lock};

/// All of a hub's queues. The lock is never contended: it only lets the hub move between threads.
#[derive(Debug, Default)]
pub(super) struct Queues {
    pub(super) queues: Vec<Queue>,
    pub(super) inboxes: Inboxes,
}

#[derive(Debug)]
pub(super) struct Queue {
    pub(super) cq: AnyCq,
    /// Entries that no channel has claimed.
    pub(super) spare: u32,
    pub(super) armed: bool,
    /// From queue pair number to inbox.
    routes: FxHashMap<u32, usize>,
}

#[derive(Debug, Default)]
pub(super) struct Inboxes {
    inboxes: Slab<Inbox>,
    ready: VecDeque<usize>,
}

#[derive(Debug)]
struct Inbox {
    completions: VecDeque<Completion>,
    owner: Owner,
    listed: bool,
}

#[derive(Debug)]
enum Owner {
    Handshake(Arc<Bell>),
    Channel(ChannelId),
}

impl Queue {
    pub(super) fn new(cq: AnyCq, spare: u32) -> Self {
        Self { cq, spare, armed: false, routes: FxHashMap::default() }
    }

    /// Moves one completion to its inbox. One that has none is from a queue pair that is gone.
    fn sort_one(&mut self, inboxes: &mut Inboxes) -> bool {
        let Some(completion) = self.cq.poll() else { return false };
        if let Some(&inbox) = self.routes.get(&completion.queue) {
            inboxes.inboxes[inbox].completions.push_back(completion);
            inboxes.list(inbox);
        }
        true
    }

    pub(super) fn sort_all(&mut self, inboxes: &mut Inboxes) {
        while self.sort_one(inboxes) {}
    }
}

impl Inboxes {
    pub(super) fn list(&mut self, index: usize) {
        let inbox = &mut self.inboxes[index];
        match &inbox.owner {
            Owner::Handshake(bell) => bell.ring(),
            Owner::Channel(_) if inbox.listed => {}
            Owner::Channel(_) => {
                inbox.listed = true;
                self.ready.push_back(index);
            }
        }
    }

    /// Gives an inbox to the channel that its handshake has become, and lists it.
    pub(super) fn assign(&mut self, index: usize, id: ChannelId) {
        self.inboxes[index].owner = Owner::Channel(id);
        self.list(index);
    }

    pub(super) fn next_ready(&mut self) -> Option<ChannelId> {
        while let Some(index) = self.ready.pop_front() {
            // The inbox may have gone, and its place been taken, since it was listed.
            if let Some(Inbox { owner: Owner::Channel(id), listed: listed @ true, .. }) =
                self.inboxes.get_mut(index)
            {
                *listed = false;
                return Some(*id);
            }
        }
        None
    }
}

/// One channel's share of a queue. It outlives the channel's queue pair.
#[derive(Debug)]
pub(crate) struct Member {
    shared: Arc<Mutex<Queues>>,
    queue: usize,
    pub(super) inbox: usize,
    number: u32,
    entries: u32,
    generation: Generation,
}

impl Member {
    /// Claims `entries` of a queue for the queue pair `number`, which has posted nothing yet.
    pub(super) fn join(
        shared: &Arc<Mutex<Queues>>,
        queue: usize,
        number: u32,
        entries: u32,
        bell: &Arc<Bell>,
    ) -> Self {
        let Queues { queues, inboxes } = &mut *lock(shared);
        // The number may be that of a stopped queue pair, whose last completions are still here.
        queues[queue].sort_all(inboxes);
        let inbox = inboxes.inboxes.insert(Inbox {
            completions: VecDeque::new(),
            owner: Owner::Handshake(bell.clone()),
            listed: false,
        });
        queues[queue].routes.insert(number, inbox);
        queues[queue].spare -= entries;
        Self {
            shared: shared.clone(),
            queue,
            inbox,
            number,
            entries,
            generation: Generation::current(),
        }
    }
}

// SAFETY: it passes on, in order, the device queue's own reports for one queue pair.
unsafe impl CompletionQueue for Member {
    fn poll(&mut self) -> Option<Completion> {
        let Queues { queues, inboxes } = &mut *lock(&self.shared);
        loop {
            let completion = inboxes.inboxes[self.inbox].completions.pop_front();
            if completion.is_some() || !queues[self.queue].sort_one(inboxes) {
                return completion;
            }
        }
    }

    /// The hub arms the queue before it sleeps.
    fn arm(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if !self.generation.is_current() {
            return;
        }
        let Queues { queues, inboxes } = &mut *lock(&self.shared);
        let queue = &mut queues[self.queue];
        // The entries are spare again only once nothing of this channel's is in them.
        queue.sort_all(inboxes);
        queue.spare += self.entries;
        if queue.routes.get(&self.number) == Some(&self.inbox) {
            queue.routes.remove(&self.number);
        }
        inboxes.inboxes.remove(self.inbox);
    }
}
