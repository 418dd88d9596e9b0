//! One completion queue, and each link's view of it.

use core::cell::RefCell;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::{Entry, Inbox, Inboxes, Table};
use crate::error::Error;
use crate::link::Link;
use crate::provider::{Completion, CompletionQueue, Fault, Imm, QueuePair};
use crate::transfer::Bulk;

/// A completion queue that many links use. See the [module](super) for a loop that serves them.
#[derive(Debug)]
pub struct SharedQueue<'m, C> {
    state: RefCell<State<C>>,
    memory: PhantomData<&'m mut ()>,
}

#[derive(Debug)]
struct State<C> {
    queue: C,
    inboxes: Inboxes<usize, Lent<Inbox>, Lent<Entry>>,
    /// Entries that no link has claimed.
    spare: u32,
}

/// A slice whose lifetime the [`SharedQueue`] carries, so that a [`Member`] need not.
#[derive(Debug)]
struct Lent<T>(NonNull<[T]>);

// SAFETY: it stands for a `&mut [T]`.
unsafe impl<T: Send> Send for Lent<T> {}

impl<T> Lent<T> {
    fn new(slice: &mut [T]) -> Self {
        let len = slice.len().min(i32::MAX as usize);
        Self(NonNull::slice_from_raw_parts(NonNull::from(slice).cast(), len))
    }
}

impl<T> Deref for Lent<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: it is reached only through a borrow of the queue, which borrows the slice.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Lent<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`.
        unsafe { self.0.as_mut() }
    }
}

impl<T> Table<T> for Lent<T> {}

/// What wants attention on a [`SharedQueue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Ready {
    /// Something may have changed on the link with this tag. Use it until its calls would block:
    /// it is not reported again for what was left undone.
    Link(usize),
    /// A completion of a queue pair that has not joined, or has left.
    Stray(Completion),
}

/// Why a link could not join a [`SharedQueue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum JoinError {
    #[error("every inbox of the shared queue is taken")]
    NoInbox,
    #[error("the link needs more than the {spare} entries that the shared queue has left")]
    NoEntries { spare: u32 },
    #[error("a link with this queue pair has joined already")]
    Duplicate,
    #[error("the link reports to another completion queue")]
    OtherQueue,
}

/// A completion queue that the hand-over descriptions of several links may name.
pub trait Shareable: CompletionQueue {
    /// Where its entries are for this CPU, which tells it from other queues.
    fn address(&self) -> u64;
}

impl<'m, C: CompletionQueue> SharedQueue<'m, C> {
    /// Shares `queue` among as many links as there are `inboxes`. Each link claims its
    /// [`Params::completions`](crate::Params::completions) of the `entries`. Give no more of those
    /// than `queue` holds, and it cannot overflow either.
    pub fn new(queue: C, inboxes: &'m mut [Inbox], entries: &'m mut [Entry]) -> Self {
        let entries = Lent::new(entries);
        let spare = entries.len() as u32;
        let inboxes = Inboxes::new(Lent::new(inboxes), entries);
        Self { state: RefCell::new(State { queue, inboxes, spare }), memory: PhantomData }
    }

    /// Makes the completion queue for a [`Setup`](crate::Setup) on the queue pair `id`, which may
    /// have `entries` completions outstanding. It is reported as `tag`, at first without cause.
    ///
    /// Completions with that id which have not been reported as strays become its own. So before
    /// an id is used again, stop its last queue pair and call [`next_ready`](Self::next_ready)
    /// until it has nothing.
    ///
    /// # Errors
    ///
    /// What has run out, or [`JoinError::Duplicate`].
    pub fn join(&self, id: u32, entries: u32, tag: usize) -> Result<Member<'_, C>, JoinError> {
        let joined = with(&self.state, |State { inboxes, spare, .. }| {
            if inboxes.find(0, id).is_some() {
                return Err(JoinError::Duplicate);
            }
            let left = spare.checked_sub(entries).ok_or(JoinError::NoEntries { spare: *spare })?;
            let inbox = inboxes.open(tag).ok_or(JoinError::NoInbox)?;
            *spare = left;
            inboxes.route(inbox, 0, id);
            inboxes.list(inbox);
            Ok(inbox as u32)
        });
        let inbox = joined.unwrap_or(Err(JoinError::NoInbox))?;
        Ok(Member { state: &self.state, inbox, entries })
    }

    /// [Joins](Self::join) a link that was attached to a description, in place of its own view of
    /// the queue.
    ///
    /// # Errors
    ///
    /// Those of `join`, or [`JoinError::OtherQueue`]. The link is dropped, and since that touches
    /// nothing, its description can be attached again.
    ///
    /// # Safety
    ///
    /// The link has not been used since it was attached. It was described together with this queue,
    /// and none of its completions has been reported as a stray.
    pub unsafe fn adopt<Q: QueuePair, T: Bulk>(
        &self,
        link: Link<Q, C, T>,
        tag: usize,
    ) -> Result<Link<Q, Member<'_, C>, T>, JoinError>
    where
        C: Shareable,
    {
        // SAFETY: this only asks.
        let (id, address) = unsafe { link.with_queues(|qp, cq| (qp.id(), cq.address())) };
        if with(&self.state, |state| state.queue.address()) != Some(address) {
            return Err(JoinError::OtherQueue);
        }
        let member = self.join(id, link.completions(), tag)?;
        // SAFETY: the member reports all that the link's own view had yet to.
        Ok(unsafe { link.map_completions(|_| member) })
    }

    /// Takes what has wanted attention for longest, strays first. `None` means that the queue was
    /// found empty, and that no link has news. Data in a polled mode is no news.
    pub fn next_ready(&self) -> Option<Ready> {
        with(&self.state, |state| {
            loop {
                if let Some(stray) = state.inboxes.take_stray() {
                    return Some(Ready::Stray(stray));
                }
                match state.inboxes.next_listed().map(|(_, tag)| tag.copied()) {
                    Some(Some(tag)) => return Some(Ready::Link(tag)),
                    None if !state.sort() => return None,
                    _ => {}
                }
            }
        })?
    }

    /// Asks for one wake-up, at the next completion of any link. To sleep: arm, serve until
    /// [`next_ready`](Self::next_ready) has nothing, and only then wait.
    ///
    /// # Errors
    ///
    /// [`Error::Provider`] if the device cannot be reached.
    pub fn arm(&self) -> Result<(), Error> {
        arm(&self.state).map_err(Error::Provider)
    }

    /// As [`Link::event_received`]. Tell either the queue or one of its links, and not both.
    pub fn event_received(&self) {
        with(&self.state, |state| state.queue.event_received());
    }
}

impl<C: CompletionQueue> State<C> {
    #[inline(never)]
    fn sort(&mut self) -> bool {
        self.inboxes.sort(0, &mut self.queue, |_| true)
    }
}

/// Gives `None` only to a device's queue that calls back, which none may.
#[inline(always)]
fn with<C, T>(state: &RefCell<State<C>>, call: impl FnOnce(&mut State<C>) -> T) -> Option<T> {
    state.try_borrow_mut().ok().map(|mut state| call(&mut state))
}

fn arm<C: CompletionQueue>(state: &RefCell<State<C>>) -> Result<(), Fault> {
    /// Linux's `EBUSY`.
    const BUSY: i32 = 16;
    with(state, |state| state.queue.arm()).unwrap_or(Err(Fault::Arm(BUSY)))
}

/// One link's share of a [`SharedQueue`]. Dropping it leaves the queue.
///
/// Arming it arms the whole queue. But its polls may sort other links' completions, which then wake
/// nobody, so sleep only once [`SharedQueue::next_ready`] has nothing.
#[derive(Debug)]
pub struct Member<'q, C> {
    state: &'q RefCell<State<C>>,
    inbox: u32,
    entries: u32,
}

// SAFETY: it passes on, in order, the device queue's own reports for one queue pair.
unsafe impl<C: CompletionQueue> CompletionQueue for Member<'_, C> {
    fn poll(&mut self) -> Option<Completion> {
        with(self.state, |state| {
            if state.inboxes.is_empty(self.inbox as usize) {
                state.sort();
            }
            state.inboxes.take(self.inbox as usize)
        })?
    }

    #[inline]
    fn poll_immediate(&mut self, _: u32) -> Option<Imm> {
        with(self.state, |state| state.inboxes.take_immediate(self.inbox as usize))?
    }

    #[inline]
    fn is_empty(&mut self) -> bool {
        let inbox = self.inbox as usize;
        with(self.state, |state| state.inboxes.is_empty(inbox) && state.queue.is_empty())
            == Some(true)
    }

    fn arm(&mut self) -> Result<(), Fault> {
        arm(self.state)
    }

    fn event_received(&mut self) {
        with(self.state, |state| state.queue.event_received());
    }
}

impl<C> Drop for Member<'_, C> {
    fn drop(&mut self) {
        with(self.state, |state| {
            state.inboxes.close(self.inbox as usize);
            state.spare += self.entries;
        });
    }
}
