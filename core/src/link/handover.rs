//! Giving a link up, and taking one over.

use super::Link;
use super::engine::Engine;
use crate::error::Error;
use crate::flow::Phase;
use crate::handover::{Invalid, LinkDescription};
use crate::provider::{CompletionQueue, QueuePair};
use crate::transfer::Bulk;

impl<Q: QueuePair, C: CompletionQueue, T: Bulk> Link<Q, C, T> {
    /// Whether [`hand_over`](Self::hand_over) would succeed.
    ///
    /// # Errors
    ///
    /// [`Error::WouldBlock`] until every transfer has been reported, [`Error::Reserved`] or
    /// [`Error::Unread`] if a slot or a message was leaked, or the link's failure.
    pub fn check_hand_over(&self) -> Result<(), Error> {
        self.with(|Engine { end, bulk, .. }| {
            if let Some(failure) = end.state.failure {
                Err(failure)
            } else if end.is(Phase::RESERVED) {
                Err(Error::Reserved)
            } else if end.state.inbox.held > 0 {
                Err(Error::Unread)
            } else if bulk.transfers().is_some_and(|all| !all.is_idle() || all.has_finished()) {
                Err(Error::WouldBlock)
            } else {
                Ok(())
            }
        })
    }

    /// Takes the link apart as it stands, for [`resume`](Link::resume). Messages that are
    /// committed, in flight or unread go with it, and so does a close that has begun.
    ///
    /// # Errors
    ///
    /// Those of [`check_hand_over`](Self::check_hand_over), with the link.
    #[allow(clippy::result_large_err, reason = "there is no allocator to box the link with")]
    pub fn hand_over(self) -> Result<(LinkDescription, Q, C), (Self, Error)> {
        if let Err(error) = self.check_hand_over() {
            return Err((self, error));
        }
        let Engine { end, qp, cq, .. } = self.0.into_inner();
        Ok((LinkDescription::of(&end), qp, cq))
    }
}

impl<Q: QueuePair, C: CompletionQueue> Link<Q, C> {
    /// Carries on where [`hand_over`](Self::hand_over) left off. On an error, nothing has been
    /// touched.
    ///
    /// # Safety
    ///
    /// If the description is accepted:
    ///
    /// - `qp` and `cq` are the queues that were handed over with it, or take their place;
    /// - its two regions are the link's memory as this CPU sees it, and stay mapped until the
    ///   link is gone and the queue pair has been stopped;
    /// - no other link resumes from it.
    pub unsafe fn resume(description: &LinkDescription, qp: Q, cq: C) -> Result<Self, Invalid> {
        let end = description.restore(&qp.limits())?;
        if end.queue_id != qp.id() {
            return Err(Invalid::OutOfRange("queue"));
        }
        let mut engine = Engine { end, qp, cq, bulk: () };
        // No message is held, and releasing counts on the marks to say the same.
        engine.end.with_marks(|_, marks| marks.fill(0));
        Ok(Self::from_engine(engine))
    }
}
