//! Posting a link's transfers, and the calls that start and finish them.

use super::Link;
use super::engine::Engine;
use crate::error::Error;
use crate::flow::Phase;
use crate::provider::{CompletionQueue, Flags, QueuePair, Source};
use crate::transfer::{Bulk, Operation, Refusal, Step, Transfer, Transfers};

impl<Q: QueuePair, C: CompletionQueue, T: Bulk> Engine<Q, C, T> {
    /// Posts the next request of the oldest unposted transfer, if there is one. Takes a slot.
    pub(super) fn post_fragment(&mut self) -> bool {
        let position = self.end.unfinished() + 1;
        let Some(step) = self.bulk.transfers().and_then(|transfers| transfers.next_step(position))
        else {
            return false;
        };
        let Step::Fragment { operation, local, remote, signalled, last } = step else {
            self.post_bare_read();
            return true;
        };
        let end = &mut self.end;
        let flags = if signalled { Flags::SIGNALLED } else { Flags::empty() };
        // SAFETY: a slot was free, atomics were checked at the start, and whoever started the
        // transfer keeps its memory until it is reported.
        unsafe {
            match operation {
                Operation::Write => {
                    self.qp.write(Source::Registered(local), remote, None, end.take_slot(flags))
                }
                Operation::Read => self.qp.read(remote, local, end.take_unfenced_slot(flags)),
                Operation::Atomic(atomic) => {
                    self.qp.atomic(atomic, remote, local, end.take_slot(flags))
                }
            }
        }
        // What follows could otherwise reach the peer while its memory is still being read.
        if last && operation != Operation::Write {
            end.state.phase.insert(Phase::FENCE);
        }
        true
    }
}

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
    /// memory. Without a note, later messages may overtake the transfer. On an error, nothing
    /// was queued.
    ///
    /// # Safety
    ///
    /// The transfer's local memory is registered with this link's device, and stays mapped and
    /// untouched until [`try_finish`](Self::try_finish) reports the transfer or
    /// [`stop`](Self::stop) succeeds.
    pub unsafe fn try_start(&self, transfer: &Transfer, note: Option<&[u8]>) -> Result<(), Error> {
        self.with(|engine| {
            if matches!(transfer.operation, Operation::Atomic(_)) && !engine.end.terms.atomics {
                return Err(Error::Refused(Refusal::NoAtomics));
            }
            let remote = transfer.locate().map_err(Error::Refused)?;
            match note {
                Some(note) => engine.make_room_in_turn(note.len())?,
                None => engine.end.check_writing(0)?,
            }
            if engine.bulk.is_full() {
                engine.progress();
                engine.end.health()?;
            }
            let note_offset = note.map(|_| engine.end.state.outbox.tail);
            if !engine.bulk.push(transfer, remote, note_offset, engine.end.terms.acknowledged) {
                return Err(Error::WouldBlock);
            }
            if let Some(note) = note {
                // SAFETY: `make_room_in_turn` succeeded, and nothing has been committed since.
                unsafe { engine.end.append(note) };
            }
            engine.post_due();
            Ok(())
        })
    }

    /// Reports the outcome of the oldest transfer, whose memory is then the caller's again.
    /// `None` means that no transfer is outstanding.
    ///
    /// # Errors
    ///
    /// [`Error::WouldBlock`] while the transfer goes on. [`Error::Provider`] if the link has
    /// failed and its device cannot be stopped: the memory must then be leaked.
    pub fn try_finish(&self) -> Result<Option<Result<(), Error>>, Error> {
        self.with(|engine| {
            engine.progress();
            if engine.bulk.take_finished() {
                return Ok(Some(Ok(())));
            }
            if engine.bulk.is_idle() {
                return Ok(None);
            }
            let failure = engine.end.state.failure.ok_or(Error::WouldBlock)?;
            engine.stop()?;
            engine.bulk.abandon_oldest();
            Ok(Some(Err(failure)))
        })
    }

    /// Whether [`try_finish`](Self::try_finish) has a transfer to report, as of the last poll.
    pub fn has_finished(&self) -> bool {
        self.with(|engine| {
            engine.bulk.has_finished() || (engine.end.is(Phase::FAILED) && !engine.bulk.is_idle())
        })
    }

    /// Whether both devices have atomic operations.
    pub fn has_atomics(&self) -> bool {
        self.with(|engine| engine.end.terms.atomics)
    }
}
