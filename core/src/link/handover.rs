//! Giving a link up, and taking one over.

use super::Link;
use super::engine::Engine;
use crate::error::Error;
use crate::flow::Phase;
use crate::handover::{Invalid, LinkDescription};
use crate::provider::{CompletionQueue, QueuePair};
use crate::terms::Mode;
use crate::transfer::Bulk;

impl<Q: QueuePair, C: CompletionQueue, T: Bulk> Link<Q, C, T> {
    /// Describes the link as it stands. This is [`hand_over`](Self::hand_over) for a host that
    /// keeps the link, unused, in order to [`stop`](Self::stop) it in the end.
    ///
    /// # Errors
    ///
    /// [`Error::WouldBlock`] until every transfer has been reported, [`Error::Reserved`] or
    /// [`Error::Unread`] if a slot or a message was leaked, or the link's failure.
    pub fn describe(&self) -> Result<LinkDescription, Error> {
        self.with(|Engine { end, qp, bulk, .. }| {
            if let Some(failure) = end.state.failure {
                Err(failure)
            } else if end.is(Phase::RESERVED) {
                Err(Error::Reserved)
            } else if end.state.inbox.is_holding() {
                Err(Error::Unread)
            } else if bulk.transfers().is_some_and(|all| !all.is_idle() || all.has_outcome()) {
                Err(Error::WouldBlock)
            } else {
                end.areas.clean(qp.cache());
                Ok(LinkDescription::of(end))
            }
        })
    }

    /// Takes the link apart as it stands, for [`resume`](Link::resume). Messages that are
    /// committed, in flight or unread go with it, and so does a close that has begun.
    ///
    /// # Errors
    ///
    /// Those of [`describe`](Self::describe), with the link.
    #[allow(clippy::result_large_err, reason = "there is no allocator to box the link with")]
    pub fn hand_over(self) -> Result<(LinkDescription, Q, C), (Self, Error)> {
        let description = match self.describe() {
            Ok(description) => description,
            Err(error) => return Err((self, error)),
        };
        let Engine { qp, cq, .. } = self.0.into_inner();
        Ok((description, qp, cq))
    }

    /// Carries on with what `wrap` makes of the completion queue.
    ///
    /// # Safety
    ///
    /// The result reports all that the queue had yet to of this link's queue pair, and no others
    /// with its id.
    #[inline]
    pub unsafe fn map_completions<D: CompletionQueue>(
        self,
        wrap: impl FnOnce(C) -> D,
    ) -> Link<Q, D, T> {
        let Engine { end, qp, cq, bulk } = self.0.into_inner();
        Link::from_engine(Engine { end, qp, cq: wrap(cq), bulk })
    }

    /// How many completions it can have outstanding.
    pub(crate) fn completions(&self) -> u32 {
        self.with(|engine| engine.end.terms.receives + engine.end.terms.send_depth)
    }
}

impl<Q: QueuePair, C: CompletionQueue> Link<Q, C> {
    /// Carries on where [`hand_over`](Self::hand_over) left off. It touches neither the
    /// memory nor the queues, though it invalidates the memory in a [cache](QueuePair::cache).
    ///
    /// # Errors
    ///
    /// Those of [`LinkDescription::validate`], that `qp` has another id, or
    /// [`Invalid::Incoherent`].
    ///
    /// # Safety
    ///
    /// If the description is accepted:
    ///
    /// - `qp` and `cq` are the queues that were handed over with it, or take their place;
    /// - its two regions are the link's memory as this CPU sees it, and stay mapped until the
    ///   link is gone and the queue pair has been stopped;
    /// - the link that was described is used for nothing but `stop`, and no other resumes.
    pub unsafe fn resume(description: &LinkDescription, qp: Q, cq: C) -> Result<Self, Invalid> {
        let end = description.restore(&qp.limits())?;
        if end.queue_id != qp.id() {
            return Err(Invalid::OutOfRange("queue"));
        }
        if let Some(cache) = qp.cache() {
            if end.terms.incoming != Mode::Imm || !end.areas.suit_a_cache() {
                return Err(Invalid::Incoherent);
            }
            // SAFETY: that was just checked, and the memory was another link's until now.
            unsafe { end.areas.invalidate(cache) };
        }
        Ok(Self::from_engine(Engine { end, qp, cq, bulk: () }))
    }
}
