//! Shortcuts for the usual case: a record that does not wrap, one WRITE with an immediate, and
//! nothing else due.
//!
//! These are all that is inlined into the application. Each does just what its namesake that ends
//! in `_in_turn` would have done, and leaves every other case to that.

use core::hint::cold_path;
use core::slice;
use core::sync::atomic::{Ordering, compiler_fence};

use super::engine::{Endpoint, Engine};
use super::receive::Record;
use super::send::{NO_WRITING, write_header};
use crate::error::Error;
use crate::flow::{Outbox, Phase};
use crate::provider::{CompletionQueue, Flags, QueuePair, Source};
use crate::terms::Mode;
use crate::transfer::Bulk;
use crate::wire::{immediate, record};

/// The next request is not a plain WRITE.
const OUT_OF_TURN: Phase = Phase::FAILED.union(Phase::PROBE_DUE).union(Phase::FENCE);
/// A control SEND may be due behind it.
const CONTROL: Phase = Phase::SHUTDOWN.union(Phase::FIN_RECEIVED).union(Phase::RETURN_DUE);

/// How far into each ring one comparison stands for several. The general way sets a limit each
/// time it takes a record, and nothing else can make it too high. Zero is always correct.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Shortcuts {
    /// An outgoing record that ends by here has room, does not wrap and has no trailer.
    write_until: u32,
    /// Nor does an incoming one that ends by here, and no bytes are due back before it. Unless
    /// this is zero, at most one message is held.
    pub(super) read_until: u32,
}

/// Marks a test that seldom holds, and keeps it one compare and branch. Without the fence, which
/// is no instruction, the compiler folds neighbouring tests into longer arithmetic.
#[inline(always)]
fn seldom(condition: bool) -> bool {
    if condition {
        cold_path();
        return true;
    }
    compiler_fence(Ordering::Acquire);
    false
}

impl<Q: QueuePair, C: CompletionQueue, T: Bulk> Engine<Q, C, T> {
    #[inline(always)]
    pub(super) fn send(&mut self, message: &[u8]) -> Result<(), Error> {
        if self.end.send_directly(&mut self.qp, message) {
            return Ok(());
        }
        cold_path();
        self.send_in_turn(message)
    }

    /// Returns whether the record can be [committed directly](Endpoint::commit_directly).
    #[inline(always)]
    pub(super) fn make_room(&mut self, len: usize) -> Result<bool, Error> {
        if !seldom(self.end.is(NO_WRITING)) && self.end.fits(len) {
            return Ok(true);
        }
        cold_path();
        self.make_room_in_turn(len)?;
        Ok(false)
    }

    #[inline(always)]
    pub(super) fn flush(&mut self) -> Result<(), Error> {
        if self.flush_directly() {
            return Ok(());
        }
        self.flush_in_turn()
    }

    /// Posts all that is due.
    pub(super) fn flush_once(&mut self) {
        if !self.flush_directly() {
            self.post_due();
        }
    }

    /// Returns whether that has sent everything.
    #[inline(never)]
    pub(super) fn flush_directly(&mut self) -> bool {
        let end = &mut self.end;
        let Outbox { tail, unsent: len, unannounced, .. } = end.state.outbox;
        if seldom(end.is(OUT_OF_TURN.union(CONTROL)))
            || seldom(len == 0 || len > immediate::MAX_WRITTEN)
            || seldom(len > tail)
            || seldom(unannounced > 0)
            || seldom(end.owes_returns())
            || !end.can_write()
            || self.bulk.transfers().is_some_and(|transfers| transfers.has_unposted())
        {
            cold_path();
            return false;
        }
        end.state.outbox.unsent = 0;
        end.write_and_ring(&mut self.qp, tail - len, len)
    }

    #[inline(always)]
    pub(super) fn receive(&mut self) -> Result<Option<Record>, Error> {
        let arrived = self.end.state.inbox.arrived > 0 || {
            // Credits come due only through completions, so the rest of a batch need not look.
            if self.end.state.credits.owed >= self.end.terms.credit_threshold {
                cold_path();
                self.post_due();
            }
            self.take_immediate()
        };
        if arrived && let Some(record) = self.end.hand_out_directly() {
            return Ok(Some(record));
        }
        cold_path();
        // Taken apart, so that the shortcut's result need not be in memory too.
        let Some(Record { header, len }) = self.receive_in_turn()? else { return Ok(None) };
        Ok(Some(Record { header, len }))
    }
}

impl Endpoint {
    pub(super) fn plan_writing(&mut self) {
        let (outbox, terms) = (&self.state.outbox, &self.terms);
        self.shortcuts.write_until = match terms.outgoing {
            Mode::Trailer => 0,
            _ => (outbox.tail + outbox.room).min(terms.ring_size - 1),
        };
    }

    pub(super) fn plan_reading(&mut self) {
        let (inbox, terms) = (&self.state.inbox, &self.terms);
        self.shortcuts.read_until = if inbox.held > 1 || terms.incoming == Mode::Trailer {
            0
        } else {
            let until_due = terms.byte_threshold.saturating_sub(inbox.freed + inbox.pinned);
            (inbox.next + until_due).min(terms.ring_size - 1)
        };
    }

    #[inline(always)]
    fn fits(&self, len: usize) -> bool {
        !seldom(len > self.terms.max_message as usize)
            && self.state.outbox.tail + record::size(len as u32, false)
                <= self.shortcuts.write_until
    }

    #[inline(always)]
    fn can_write(&self) -> bool {
        self.terms.outgoing == Mode::Imm
            && self.state.credits.can_spend()
            && !seldom(self.state.queue.free == 0)
    }

    /// Commits the record at the tail, which [fits](Self::fits) and has its header.
    #[inline(always)]
    pub(super) fn commit_directly(&mut self, len: u32) {
        let size = record::size(len, false);
        self.state.outbox.advance(size);
        self.state.outbox.unsent += size;
        self.count_message(len);
    }

    /// Returns whether the message is on its way.
    #[inline(always)]
    fn send_directly(&mut self, qp: &mut impl QueuePair, message: &[u8]) -> bool {
        let outbox = &self.state.outbox;
        if seldom(self.is(NO_WRITING.union(OUT_OF_TURN)))
            || seldom(outbox.unsent | outbox.unannounced != 0)
            || !self.fits(message.len())
            || !self.can_write()
        {
            cold_path();
            return false;
        }
        let (offset, payload, len) = (outbox.tail, self.payload(), message.len() as u32);
        let size = record::size(len, false);
        // SAFETY: the record has room at the tail, and no slot is open.
        unsafe {
            payload.copy_from_nonoverlapping(message.as_ptr(), message.len());
            write_header(payload, len);
        }
        self.count_message(len);
        self.state.outbox.advance(size);
        self.write_and_ring(qp, offset, size)
    }

    /// Writes `len` bytes of the mirror to the same place in the peer's ring, and announces them.
    /// If it returns false the link has failed, which the general way then reports.
    #[cfg_attr(target_os = "none", inline(never))]
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn write_and_ring(&mut self, qp: &mut impl QueuePair, offset: u32, len: u32) -> bool {
        let imm = self.announce(len, qp);
        let flags = self.take_unfenced_slot(Flags::empty());
        let to = self.terms.peer_ring.offset(offset.into());
        self.stats.writes += 1;
        self.stats.doorbells += 1;
        // SAFETY: a slot was free, and the mode implies immediates. The span holds committed
        // records, and the link's memory outlives the queue pair's work.
        let rung = unsafe {
            // With a call for each kind of source, a constant length stays one.
            if len <= self.terms.max_inline {
                let records = slice::from_raw_parts(self.areas.mirror(offset), len as usize);
                qp.write_and_ring(Source::Inline(records), to, imm, flags)
            } else {
                qp.write_and_ring(Source::Registered(self.areas.local(offset, len)), to, imm, flags)
            }
        };
        rung.map_err(|fault| self.fail(Error::Provider(fault))).is_ok()
    }

    /// A bad header, or one that has not arrived, is left for the general way.
    #[inline(always)]
    fn hand_out_directly(&mut self) -> Option<Record> {
        let (offset, len) = (self.state.inbox.next, self.peek_len());
        let (header, size) = (self.areas.ring(offset), record::size(len, false));
        if seldom(self.state.inbox.held > 0)
            || seldom(len > self.terms.max_message)
            || seldom(size > self.state.inbox.arrived)
            || offset + size > self.shortcuts.read_until
        {
            cold_path();
            return None;
        }
        self.state.inbox.hand_out_only(size);
        Some(self.count_record(header, len))
    }
}
