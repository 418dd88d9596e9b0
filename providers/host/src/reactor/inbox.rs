//! A hub's completion queues, and each channel's view of its own.
//!
//! Core's demultiplexer does the sorting, in tables that grow.

use std::cell::{RefCell, RefMut};
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::{Arc, Weak};

use immring_core::demux::{self, Entry, Inbox, Table};
use immring_core::provider::{Completion, CompletionQueue, Fault, Imm};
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
    /// Its index among the queues.
    pub(super) source: u32,
    pub(super) _subscription: Subscription,
}

#[derive(Debug)]
pub(super) struct Inboxes {
    sorted: demux::Inboxes<Reader, Growing<Inbox<Reader>>, Growing<Entry>>,
    /// The inbox that was last reported, and its channel.
    last_ready: Option<(usize, usize)>,
}

#[derive(Debug)]
struct Growing<T>(Vec<T>);

impl<T> Deref for Growing<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Growing<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T> Table<T> for Growing<T> {
    fn grow(&mut self, empty: fn() -> T) {
        self.0.resize_with((2 * self.0.len()).max(16), empty);
    }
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
        let any = inboxes.sorted.sort(self.source, &mut self.cq, Reader::notify);
        while any && inboxes.sorted.take_stray().is_some() {}
        any
    }
}

impl Reader {
    /// Returns whether it learns of news from the list of ready inboxes.
    #[inline(always)]
    fn notify(&self) -> bool {
        let Self::Handshake(watcher) = self else { return true };
        watcher.wake();
        false
    }
}

impl Default for Inboxes {
    fn default() -> Self {
        let sorted = demux::Inboxes::new(Growing(Vec::new()), Growing(Vec::new()));
        Self { sorted, last_ready: None }
    }
}

impl Inboxes {
    /// Lists the inbox of a channel.
    #[inline(always)]
    pub(super) fn list(&mut self, index: usize) {
        self.sorted.list(index);
    }

    /// Gives an inbox to the channel that its handshake has become, and lists it.
    pub(super) fn assign(&mut self, index: usize, channel: usize) {
        *self.sorted.reader(index).expect("its member keeps it open") = Reader::Channel(channel);
        self.list(index);
    }

    #[inline(always)]
    pub(super) fn next_ready(&mut self) -> Option<usize> {
        loop {
            // The inbox may have gone, and its place been taken, since it was listed.
            if let (index, Some(&Reader::Channel(channel))) = self.sorted.next_listed()? {
                self.last_ready = Some((index, channel));
                return Some(channel);
            }
        }
    }

    /// The channel that was last ready, if it has left its completions alone.
    #[inline]
    pub(super) fn take_neglected(&mut self) -> Option<usize> {
        let (index, channel) = self.last_ready.take()?;
        (!self.sorted.is_empty(index)).then_some(channel)
    }
}

/// One channel's share of a queue. It never leaves the hub's thread.
#[derive(Debug)]
pub(crate) struct Member {
    shared: Shared,
    queue: usize,
    pub(crate) inbox: usize,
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
        let inbox = inboxes.sorted.open(Reader::Handshake(watcher)).expect("the table grows");
        queues[queue].spare -= entries;
        let generation = Generation::current();
        Self { shared: shared.clone(), queue, inbox, entries, tenant: Weak::new(), generation }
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
        inboxes.sorted.route(self.inbox, queues[self.queue].source, number);
    }
}

// SAFETY: it passes on, in order, the device queue's own reports for one queue pair.
unsafe impl CompletionQueue for Member {
    fn poll(&mut self) -> Option<Completion> {
        let Queues { queues, inboxes, .. } = &mut *self.shared.get();
        if inboxes.sorted.is_empty(self.inbox) && !queues[self.queue].sort_all(inboxes) {
            return None;
        }
        inboxes.sorted.take(self.inbox)
    }

    fn poll_immediate(&mut self, _: u32) -> Option<Imm> {
        self.shared.get().inboxes.sorted.take_immediate(self.inbox)
    }

    fn is_empty(&mut self) -> bool {
        let Queues { queues, inboxes, .. } = &mut *self.shared.get();
        inboxes.sorted.is_empty(self.inbox) && queues[self.queue].cq.is_empty()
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
        } else if !queues.remove(self.queue).armed {
            awake.retain(|&index| index != self.queue);
        }
        inboxes.sorted.close(self.inbox);
        inboxes.last_ready.take_if(|&mut (index, _)| index == self.inbox);
    }
}
