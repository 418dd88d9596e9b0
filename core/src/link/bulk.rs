//! The calls that start, cancel and finish a link's transfers.

use super::Link;
use super::engine::Engine;
use crate::error::Error;
use crate::flow::Phase;
use crate::provider::{CompletionQueue, Direction, Page, QueuePair};
use crate::transfer::{Job, Operation, Outcome, Refusal, Token, Transfer, Transfers};

impl<Q: QueuePair, C: CompletionQueue> Link<Q, C> {
    /// Gives the link a queue of transfers, which a plain link saves the space of.
    pub fn with_transfers(self, transfers: Transfers) -> Link<Q, C, Transfers> {
        let Engine { end, qp, cq, bulk: () } = self.0.into_inner();
        Link::from_engine(Engine { end, qp, cq, bulk: transfers })
    }
}

impl<Q: QueuePair, C: CompletionQueue> Link<Q, C, Transfers> {
    /// Queues a transfer and then, if given, the message `note`, without waiting in between.
    ///
    /// The peer sees the note, and any later message, only once the transfer is done with its
    /// memory. Without a note, later messages may overtake the transfer.
    ///
    /// # Errors
    ///
    /// [`Error::Refused`] if the grant or the devices do not allow it, [`Error::WouldBlock`] while
    /// 16 transfers are waiting to be posted, and those of [`try_reserve`](Self::try_reserve) for
    /// the note. Nothing was queued.
    ///
    /// # Safety
    ///
    /// The transfer's local memory is registered with this link's device, and stays mapped and
    /// untouched until [`try_finish`](Self::try_finish) reports the transfer or
    /// [`stop`](Self::stop) succeeds.
    #[inline(always)]
    pub unsafe fn try_start(&self, transfer: &Transfer, note: Option<&[u8]>) -> Result<(), Error> {
        self.with(
            #[inline(always)]
            |engine| {
                if matches!(transfer.operation, Operation::Atomic(_)) && !engine.end.terms.atomics {
                    return Err(Error::Refused(Refusal::NoAtomics));
                }
                let remote = transfer.locate().map_err(Error::Refused)?;
                if engine.start_fast(transfer, remote, note) {
                    return Ok(());
                }
                engine.start_general(Job::contiguous(transfer, remote), note)
            },
        )
    }

    /// Like [`try_start`](Self::try_start), for one transfer between a list of local pages and
    /// places in one grant.
    ///
    /// Neighbours in the list that adjoin at both ends travel as one request, and all requests
    /// that fit the window take one doorbell. Where destinations overlap, either page may win.
    ///
    /// # Errors
    ///
    /// Those of `try_start`. If any page lies outside the grant, none is sent.
    ///
    /// # Safety
    ///
    /// As for `try_start`, of every page. For as long, the list too stays where and as it is.
    pub unsafe fn try_start_pages(
        &self,
        direction: Direction,
        token: &Token,
        pages: &[Page],
        note: Option<&[u8]>,
    ) -> Result<(), Error> {
        // SAFETY: a job is dropped before it is reported, and a stopped link posts nothing.
        let job = unsafe { Job::paged(direction, token, pages) }.map_err(Error::Refused)?;
        self.with(|engine| engine.start_general(job, note))
    }

    /// Whether a transfer that was started now would not have to wait for the send queue or the
    /// window, as of the last poll. That is also so if it would fail.
    ///
    /// A caller that keeps transfers back until then can drop any of them, note and all.
    #[inline]
    pub fn would_begin(&self) -> bool {
        self.with(|Engine { end, bulk, .. }| {
            end.is(Phase::SHUTDOWN | Phase::FAILED)
                || (bulk.unposted.is_empty()
                    && end.slots_for_transfers() > 0
                    && bulk.window.admits_request())
        })
    }

    /// Cancels the `nth` of the transfers that have not been reported, counting from zero, and
    /// returns whether it could. [`try_finish`](Self::try_finish) reports it in its turn, as
    /// [`Error::Cancelled`], and the link goes on.
    ///
    /// Its note is not sent. It cannot be cancelled if any of it has been posted, while a slot is
    /// open, or while 16 cancelled ones are unreported.
    #[must_use = "the transfer may go ahead"]
    pub fn cancel(&self, nth: usize) -> bool {
        self.with(|engine| {
            let Engine { end, bulk, .. } = engine;
            let mask = end.terms.ring_size - 1;
            let cancelled = !end.is(Phase::RESERVED)
                && bulk.cancel(nth, |note| {
                    // SAFETY: a note is held back until its transfer has been posted.
                    let gap = unsafe { end.withdraw(note) };
                    move |later: u32| later.wrapping_sub(gap) & mask
                });
            // Messages may have been waiting behind it.
            engine.post_due();
            cancelled
        })
    }

    /// Reports the outcome of the oldest transfer, whose memory is then the caller's again.
    /// `None` means that no transfer is outstanding. It polls unless an outcome is ready.
    ///
    /// # Errors
    ///
    /// [`Error::WouldBlock`] while the transfer goes on. [`Error::Provider`] if the link has
    /// failed and its device cannot be stopped: the memory must then be leaked.
    #[inline(always)]
    pub fn try_finish(&self) -> Result<Option<Result<(), Error>>, Error> {
        self.with(|engine| {
            if engine.bulk.take_plainly_finished() {
                return Ok(Some(Ok(())));
            }
            engine.finish()
        })
    }

    /// Whether [`try_finish`](Self::try_finish) has a transfer to report, as of the last poll.
    pub fn has_finished(&self) -> bool {
        self.with(|engine| {
            engine.bulk.has_outcome() || (engine.end.is(Phase::FAILED) && !engine.bulk.is_idle())
        })
    }

    /// Whether both devices have atomic operations.
    pub fn has_atomics(&self) -> bool {
        self.with(|engine| engine.end.terms.atomics)
    }
}

impl<Q: QueuePair, C: CompletionQueue> Engine<Q, C, Transfers> {
    #[inline(never)]
    fn start_general(&mut self, mut job: Job, note: Option<&[u8]>) -> Result<(), Error> {
        let note = match note {
            Some(note) => Some((note, self.make_room(note.len())?)),
            None => self.end.check_writing(0).map(|()| None)?,
        };
        if self.bulk.unposted.is_full() {
            self.progress();
            if self.bulk.unposted.is_full() || self.end.is(Phase::FAILED) {
                return Err(self.end.obstacle());
            }
        }
        job.note = note.map(|_| self.end.state.outbox.tail);
        job.needs_confirming = self.end.must_confirm(job.operation, note.is_some());
        self.bulk.active += 1;
        // There is room: see above.
        _ = self.bulk.unposted.push(job);
        if let Some((note, path)) = note {
            // SAFETY: `make_room` succeeded, and nothing has been committed since.
            unsafe { self.end.append(note, path) };
        }
        self.post_due();
        Ok(())
    }

    #[inline(never)]
    fn finish(&mut self) -> Result<Option<Result<(), Error>>, Error> {
        if !self.bulk.has_outcome() {
            self.drain();
            self.post_due();
        }
        match self.bulk.take_outcome() {
            Some(Outcome::Finished) => Ok(Some(Ok(()))),
            Some(Outcome::Cancelled) => Ok(Some(Err(Error::Cancelled))),
            None if self.bulk.is_idle() => Ok(None),
            None => {
                let failure = self.end.state.failure.ok_or(Error::WouldBlock)?;
                self.stop()?;
                self.bulk.abandon_oldest();
                Ok(Some(Err(failure)))
            }
        }
    }
}
