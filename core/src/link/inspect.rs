//! Saving and restoring a link, for the exhaustive checker. Not part of the API.

use core::ops::Range;

use super::fast::FastLimits;
use super::receive::Record;
use super::{Link, Message};
use crate::flow::State;
use crate::provider::{CompletionQueue, QueuePair};
use crate::transfer::Bulk;
use crate::wire::record;

/// All of a link that decides what it does next, apart from memory and the provider.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Snapshot<T>(State, FastLimits, T);

impl<T> Snapshot<T> {
    /// Leaves out what only the fast path uses.
    #[must_use]
    pub fn without_fast_limits(self) -> Self {
        Self(self.0, FastLimits::default(), self.2)
    }
}

#[doc(hidden)]
impl<Q: QueuePair, C: CompletionQueue, T: Bulk + Clone> Link<Q, C, T> {
    /// The receive buffers are all alike, so a snapshot forgets whose turn it is: once restored,
    /// the link expects them to complete in the order first posted.
    pub fn snapshot(&self) -> Snapshot<T> {
        self.with(|engine| {
            let state = State { next_receive: 0, ..engine.end.state };
            Snapshot(state, engine.end.fast_limits, engine.bulk.clone())
        })
    }

    /// # Safety
    ///
    /// The snapshot is this link's, and its memory and queues are restored to match.
    pub unsafe fn restore(&mut self, Snapshot(state, fast_limits, bulk): &Snapshot<T>) {
        self.with(|engine| {
            engine.end.state = *state;
            engine.end.fast_limits = *fast_limits;
            engine.bulk = bulk.clone();
        });
    }

    /// Brings back a message that was held, and forgotten, when the snapshot was taken.
    ///
    /// # Safety
    ///
    /// These are that message's [`as_ptr`](Message::as_ptr) and length, and it is dropped once.
    pub unsafe fn restore_message(&self, payload: *const u8, len: u32) -> Message<'_> {
        // SAFETY: passed on to the caller.
        unsafe { Message::new(self.endpoint(), Record { payload, len: len as usize }) }
    }

    /// The spans of the private region that the link may read before it writes them again.
    pub fn spans_in_use(&self) -> impl Iterator<Item = Range<usize>> {
        let (outbox, terms, areas) =
            self.with(|engine| (engine.end.state.outbox, engine.end.terms, engine.end.areas));
        let marks = areas.release_marks().addr() - areas.mirror(0).addr();
        let mut left = outbox.unsent + outbox.unannounced;
        let records = core::iter::from_fn(move || {
            let start = outbox.tail.wrapping_sub(left) & (terms.ring_size - 1);
            // SAFETY: an aligned word of the mirror. While any are left, it is a record's length.
            let len = u32::from_be(unsafe { areas.mirror(start).cast::<u32>().read() });
            let size = terms.outgoing.record_size(len);
            left = left.checked_sub(size).filter(|_| left > 0)?;
            Some(start as usize..(start + size) as usize)
        });
        records.chain(Some(marks..marks + (terms.ring_size / record::UNIT / u8::BITS) as usize))
    }
}
