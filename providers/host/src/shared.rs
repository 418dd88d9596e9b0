//! A channel behind a lock, and the messages and slots that take that lock when they end. Split
//! halves and the tokio types build on it; a plain [`Channel`] pays for none of it.

use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard};

use immring_verbs::Generation;

use crate::channel::Attempt;
use crate::os::lock;
use crate::{Channel, Message, Result, Slot, Stats};

#[derive(Debug)]
pub(crate) struct SharedChannel {
    channel: Mutex<Channel>,
    generation: Generation,
    pub(crate) max_message: usize,
}

/// The lock, held.
pub(crate) struct Locked<'a> {
    owner: &'a SharedChannel,
    pub(crate) guard: MutexGuard<'a, Channel>,
}

impl SharedChannel {
    pub(crate) fn new(channel: Channel) -> Self {
        Self {
            generation: channel.link.generation,
            max_message: channel.max_message(),
            channel: Mutex::new(channel),
        }
    }

    /// Fails in a forked child, where a thread that no longer exists may hold the lock.
    pub(crate) fn lock(&self) -> Result<Locked<'_>> {
        self.generation.check()?;
        Ok(Locked { owner: self, guard: lock(&self.channel) })
    }

    pub(crate) fn stats(&self) -> Stats {
        self.lock().map(|channel| channel.stats()).unwrap_or_default()
    }
}

impl Deref for Locked<'_> {
    type Target = Channel;

    fn deref(&self) -> &Channel {
        &self.guard
    }
}

impl<'a> Locked<'a> {
    /// As [`Channel::attempt_recv`]. The message must not be dropped while the lock is held.
    pub(crate) fn attempt_recv(&self) -> Attempt<Option<Option<SharedMessage<'a>>>> {
        Ok(self.guard.attempt_recv()?.map(|end| end.map(|message| self.share(message))))
    }

    /// The message must not be dropped while the lock is held.
    pub(crate) fn try_recv(&self) -> Result<Option<SharedMessage<'a>>> {
        Ok(self.guard.try_recv()?.map(|message| self.share(message)))
    }

    /// The slot must not be dropped while the lock is held.
    pub(crate) fn attempt_reserve(&self, len: usize) -> Attempt<SharedSlot<'a>> {
        let slot = self.link.try_reserve(len)?;
        // SAFETY: as for a message.
        let slot = unsafe { mem::transmute::<Slot<'_>, Slot<'a>>(slot) };
        Ok(SharedSlot { owner: self.owner, slot: Some(slot) })
    }

    fn share(&self, message: Message<'_>) -> SharedMessage<'a> {
        // SAFETY: the channel stays in place while its owner is borrowed, and nothing borrows it
        // mutably. The wrapper touches its state only under the lock.
        let message = unsafe { mem::transmute::<Message<'_>, Message<'a>>(message) };
        SharedMessage { owner: self.owner, message: ManuallyDrop::new(message) }
    }
}

/// A [`Message`] that can move between threads and be held across an `await`.
#[derive(Debug)]
pub struct SharedMessage<'a> {
    owner: &'a SharedChannel,
    message: ManuallyDrop<Message<'a>>,
}

// SAFETY: a message's methods only read its own record, and its destructor runs under the lock.
unsafe impl Send for SharedMessage<'_> {}
// SAFETY: as above.
unsafe impl Sync for SharedMessage<'_> {}

impl<'a> Deref for SharedMessage<'a> {
    type Target = Message<'a>;

    fn deref(&self) -> &Message<'a> {
        &self.message
    }
}

impl Drop for SharedMessage<'_> {
    fn drop(&mut self) {
        let Ok(channel) = self.owner.lock() else { return };
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.message) };
        // Another thread may be asleep in `close`, waiting for just this.
        if channel.link.peer_has_shut_down() {
            _ = channel.link.poll();
        }
    }
}

/// A [`Slot`] that can move between threads and be held across an `await`. Dropping it sends
/// nothing.
#[derive(Debug)]
#[must_use = "a slot sends nothing unless it is committed"]
pub struct SharedSlot<'a> {
    owner: &'a SharedChannel,
    /// `None` only once it has ended.
    slot: Option<Slot<'a>>,
}

// SAFETY: a slot's bytes are its own, and it ends under the lock.
unsafe impl Send for SharedSlot<'_> {}

impl SharedSlot<'_> {
    /// Shortens the message to `len` bytes. Does nothing if it is no longer than that.
    pub fn truncate(&mut self, len: usize) {
        if let Some(slot) = &mut self.slot {
            slot.truncate(len);
        }
    }

    /// Queues the message. The next flush sends all queued messages as one.
    pub fn commit(mut self) {
        if let Ok(_locked) = self.owner.lock()
            && let Some(slot) = self.slot.take()
        {
            slot.commit();
        }
    }
}

impl Deref for SharedSlot<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.slot.as_deref().unwrap_or_default()
    }
}

impl DerefMut for SharedSlot<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.slot.as_deref_mut().unwrap_or_default()
    }
}

impl Drop for SharedSlot<'_> {
    fn drop(&mut self) {
        if let Some(slot) = self.slot.take() {
            match self.owner.lock() {
                Ok(_locked) => drop(slot),
                Err(_) => mem::forget(slot),
            }
        }
    }
}
