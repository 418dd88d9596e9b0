//! A channel behind a lock, and the messages and slots that take that lock when they end. Split
//! halves and the tokio types build on it; a plain [`Channel`] pays for none of it.

mod waiters;
/// What [`waiters`] is built from, which its model check replaces.
mod sync {
    pub(super) use std::sync::atomic::{AtomicBool, AtomicUsize};
    pub(super) use std::sync::{Mutex, MutexGuard};
    pub(super) use std::thread;
}

use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard};

pub(super) use self::waiters::{Line, Place, Waiters};
use crate::connection::{Attempt, Connection};
use crate::reactor::SharedReminder;
use crate::transport::Generation;
use crate::{Channel, Domain, Error, Message, Result, Slot, Stats, lock};

#[derive(Debug)]
pub(super) struct SharedChannel {
    channel: Mutex<Channel>,
    pub(super) waiters: Arc<Waiters>,
    generation: Generation,
    reminder: SharedReminder,
    pub(super) max_message: usize,
    pub(super) domain: Domain,
}

/// The lock, held.
pub(super) struct Locked<'a> {
    owner: &'a SharedChannel,
    pub(super) channel: MutexGuard<'a, Channel>,
}

/// A place in a line, which is given up when the call ends or is cancelled.
pub(super) struct Turn<'a>(&'a SharedChannel, Place);

impl SharedChannel {
    pub(super) fn new(channel: Channel) -> Self {
        Self {
            generation: channel.connection.generation(),
            reminder: SharedReminder::new(),
            max_message: channel.max_message(),
            domain: channel.domain(),
            waiters: Arc::default(),
            channel: Mutex::new(channel),
        }
    }

    #[cfg(feature = "tokio")]
    pub(super) fn into_inner(self) -> Channel {
        self.channel.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// Fails in a forked child, where a thread that no longer exists may hold the lock.
    #[inline]
    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        self.lock_in_parent().ok_or_else(Error::forked)
    }

    /// The same, for an attempt.
    pub(super) fn lock_for_call(&self) -> Result<Locked<'_>> {
        let locked = self.lock()?;
        locked.begin_call()?;
        self.reminder.follow(locked.reminder());
        Ok(locked)
    }

    #[inline(always)]
    fn lock_in_parent(&self) -> Option<Locked<'_>> {
        self.generation.is_current().then(|| Locked { owner: self, channel: lock(&self.channel) })
    }

    /// The usual case: nobody is waiting, and the first attempt succeeds. Any obstacle is left for
    /// the attempt to meet again.
    #[inline(always)]
    pub(super) fn at_once<'a, T>(
        &'a self,
        attempt: impl FnOnce(&Locked<'a>) -> Attempt<T>,
    ) -> Option<T> {
        if self.reminder.is_due() {
            return None;
        }
        let locked = Locked { owner: self, channel: lock(&self.channel) };
        if self.waiters.is_empty() { attempt(&locked).ok() } else { None }
    }

    #[inline]
    pub(super) fn turn(&self, line: Line) -> Turn<'_> {
        Turn(self, Place::new(line))
    }

    /// A message that is too long is refused at once.
    #[inline]
    pub(super) fn line_for(&self, len: usize) -> Line {
        if len <= self.max_message { Line::Send } else { Line::Unordered }
    }

    pub(super) fn stats(&self) -> Stats {
        self.lock().map(|connection| connection.stats()).unwrap_or_default()
    }
}

impl Turn<'_> {
    #[inline(always)]
    pub(super) fn place(&mut self) -> &mut Place {
        &mut self.1
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.0.generation.is_current() {
            self.0.waiters.leave(&mut self.1);
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Connection;

    #[inline]
    fn deref(&self) -> &Connection {
        &self.channel.connection
    }
}

impl<'a> Locked<'a> {
    /// The message must not be dropped while the lock is held.
    #[inline(always)]
    pub(super) fn recv_shared(&self) -> Attempt<Option<SharedMessage<'a>>> {
        Ok(self.recv()?.map(|message| {
            // SAFETY: the channel stays in place while its owner is borrowed, and nothing borrows
            // it mutably. The wrapper touches its state only under the lock.
            let message = unsafe { mem::transmute::<Message<'_>, Message<'a>>(Message(message)) };
            SharedMessage { owner: self.owner, message: ManuallyDrop::new(message) }
        }))
    }

    /// The slot must not be dropped while the lock is held.
    #[inline]
    pub(super) fn reserve_shared(&self, len: usize) -> Attempt<SharedSlot<'a>> {
        // SAFETY: as for a message.
        let slot = unsafe { mem::transmute::<Slot<'_>, Slot<'a>>(self.reserve(len)?) };
        Ok(SharedSlot { owner: self.owner, slot: Some(slot) })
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

    #[inline]
    fn deref(&self) -> &Message<'a> {
        &self.message
    }
}

impl Drop for SharedMessage<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(connection) = self.owner.lock_in_parent() else { return };
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.message) };
        // Whoever sleeps may be waiting for just this: for a close, or for the peer to have room.
        if connection.peer_has_shut_down() || !self.owner.waiters.is_empty() {
            _ = connection.poll();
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
