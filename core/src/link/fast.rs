//! The fast path: a record that does not wrap, one WRITE with an immediate, and nothing else due.
//! A transfer of one request may go ahead of it. Polled records have [their own](polled).
//!
//! This is all that is inlined into the application. It has no rules of its own: each `_fast` call
//! recognises a case in which the general path's rules come to little, and reaches the same state
//! and the same wire bytes, though an inline record may never lie in the mirror. Every other case goes to its `_general` namesake. The checker runs
//! both from the same states, and compares.

mod polled;

use core::hint::cold_path;
use core::sync::atomic::{Ordering, compiler_fence};

use super::engine::{Endpoint, Engine};
use super::fragments::{Request, SLOTS_FOR_A_MESSAGE};
use super::receive::Record;
use super::send::NO_WRITING;
use crate::error::Error;
use crate::flow::{Outbox, Phase};
use crate::provider::{
    CompletionQueue, Fault, Flags, Imm, Local, Padded, QueuePair, Remote, Source,
};
use crate::terms::Mode;
use crate::transfer::{Bulk, Transfer, Transfers};
use crate::wire::{immediate, record};

/// Firmware has room for only the commonest cases.
pub(super) const LEAN: bool = cfg!(target_os = "none");
/// The next request cannot be a plain WRITE.
const NO_PLAIN_WRITE: Phase = Phase::FAILED.union(Phase::PROBE_DUE).union(Phase::FENCE);
/// A control SEND may be due, however little is owed.
const CONTROL_POSSIBLE: Phase = Phase::SHUTDOWN.union(Phase::FIN_RECEIVED).union(Phase::RETURN_DUE);

/// How far into each ring one comparison stands for several. The general path sets a limit each
/// time it takes a record, and nothing else can make it too high. Zero is always correct.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct FastLimits {
    /// An outgoing record that ends by here has room, does not wrap and has no trailer.
    write_until: u32,
    /// Nor does an incoming one that ends by here, and no bytes are due back before it. Unless
    /// this is zero, at most one message is held.
    read_until: u32,
}

/// Which path has found room for a record, and so commits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Path {
    Fast,
    General,
}

/// Marks a reason to leave the fast path, and keeps it one compare and branch. Without the fence,
/// which is no instruction, the compiler folds neighbouring tests into longer arithmetic.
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
        if self.end.send_fast(&mut self.qp, message) {
            return Ok(());
        }
        cold_path();
        if LEAN { self.send_general(message) } else { self.send_by_mode(message) }
    }

    /// Succeeds if a record of `len` may be put at the tail, and announced at once.
    #[inline(always)]
    pub(super) fn prepare_to_send(&mut self, len: usize) -> Result<Path, Error> {
        if self.end.can_send_fast(len) {
            return Ok(Path::Fast);
        }
        cold_path();
        self.prepare_to_send_general(len).map(|()| Path::General)
    }

    /// Announces the one record that [`prepare_to_send`](Self::prepare_to_send) allowed.
    #[inline(always)]
    pub(super) fn send_committed(&mut self) -> Result<(), Error> {
        if self.flush_fast() { Ok(()) } else { self.send_committed_general() }
    }

    /// Succeeds if a record of `len` may be put at the tail.
    #[inline(always)]
    pub(super) fn make_room(&mut self, len: usize) -> Result<Path, Error> {
        if !seldom(self.end.is(NO_WRITING)) && self.end.fits(len) {
            return Ok(Path::Fast);
        }
        cold_path();
        self.make_room_general(len)?;
        Ok(Path::General)
    }

    #[inline(always)]
    pub(super) fn flush(&mut self) -> Result<(), Error> {
        if self.flush_fast() {
            return Ok(());
        }
        self.flush_general()
    }

    #[inline(always)]
    pub(super) fn poll(&mut self) -> Result<(), Error> {
        if self.is_idle() { Ok(()) } else { self.poll_general() }
    }

    /// Whether there is certainly no completion, and nothing to post. The peer then has three
    /// quarters of the ring less what has arrived, so it needs no [unblocking](Self::unblock_peer).
    #[inline(always)]
    fn is_idle(&mut self) -> bool {
        !LEAN && self.cq.is_empty() && self.is_quiet()
    }

    /// Whether no record follows those handed out, and polling would do nothing even once they
    /// were released.
    #[inline(always)]
    pub(super) fn is_caught_up(&mut self) -> bool {
        self.end.state.inbox.arrived == 0 && !self.end.terms.incoming.is_polled() && self.is_idle()
    }

    /// Whether [`post_due`](Self::post_due) would certainly do nothing.
    #[inline(always)]
    pub(super) fn is_quiet(&mut self) -> bool {
        !seldom(!self.end.state.outbox.is_flushed()) && self.has_only_records_due(Phase::empty())
    }

    #[inline(always)]
    fn has_only_records_due(&mut self, nor: Phase) -> bool {
        !seldom(self.end.is(CONTROL_POSSIBLE | Phase::FAILED | Phase::PROBE_DUE | nor))
            && !seldom(self.has_unposted_transfer())
            && !seldom(self.end.owes_credits())
            // Not even if the messages held were released.
            && !seldom(self.end.state.inbox.taken >= self.end.terms.byte_threshold)
    }

    /// Returns whether that has sent everything.
    #[inline(never)]
    pub(super) fn flush_fast(&mut self) -> bool {
        let Outbox { tail, unsent: len, unannounced, .. } = self.end.state.outbox;
        if seldom(unannounced > 0)
            || seldom(len.wrapping_sub(1) >= immediate::MAX_WRITTEN)
            || seldom(len > tail)
            || !self.has_only_records_due(NO_PLAIN_WRITE)
            || !self.end.can_write_with_immediate()
        {
            cold_path();
            return false;
        }
        self.end.state.outbox.unsent = 0;
        self.end.write_and_ring(&mut self.qp, tail - len, len, Flags::empty())
    }

    #[inline(always)]
    pub(super) fn receive(&mut self) -> Result<Option<Record>, Error> {
        let arrived = self.end.state.inbox.arrived > 0 || {
            self.return_credits();
            self.take_immediate()
        };
        if arrived {
            if let Some(record) = self.end.hand_out_fast() {
                return Ok(Some(record));
            }
        } else if !LEAN && self.end.terms.incoming.is_polled() {
            cold_path();
            if let Some((payload, len)) = self.receive_polled() {
                return Ok(Some(Record { payload: payload.as_ptr(), len }));
            }
        } else if self.is_idle() {
            // Copied whole, or the compiler keeps the unused bytes from one call to the next.
            static WOULD_BLOCK: Error = Error::WouldBlock;
            return Err(WOULD_BLOCK);
        }
        cold_path();
        // Taken apart, so that the fast path's result need not be in memory too.
        let Some(Record { payload, len }) = self.receive_otherwise()? else { return Ok(None) };
        Ok(Some(Record { payload, len }))
    }

    /// Behind a held message, there is often nothing to do but hand the next one out.
    #[cfg_attr(not(target_os = "none"), inline(never))]
    fn receive_otherwise(&mut self) -> Result<Option<Record>, Error> {
        if !LEAN && self.end.state.inbox.arrived > 0 && !seldom(self.end.owes_bytes()) {
            return self.end.hand_out().map(Some);
        }
        self.receive_general()
    }
}

impl<Q: QueuePair, C: CompletionQueue> Engine<Q, C, Transfers> {
    /// Returns whether the transfer, which the grant allows at `remote`, is on its way.
    #[inline(always)]
    pub(super) fn start_fast(
        &mut self,
        transfer: &Transfer,
        remote: Remote,
        note: Option<&[u8]>,
    ) -> bool {
        let &Transfer { operation, local_addr: addr, local_key: key, len, .. } = transfer;
        if !self.end.can_send_fast(note.map_or(0, <[u8]>::len))
            || !self.has_only_records_due(Phase::empty())
            || seldom(len > self.bulk.window.fragment.into())
            || seldom(self.end.must_confirm(operation, note.is_some()))
            || seldom(self.end.state.queue.free <= SLOTS_FOR_A_MESSAGE)
            || seldom(!self.bulk.window.admits_request())
        {
            cold_path();
            return false;
        }
        let Self { end, qp, bulk, .. } = self;
        let local = Local { addr, len: len as u32, key };
        bulk.active += 1;
        end.post_request(qp, &mut bulk.window, Request { operation, local, remote }, true);
        // If the doorbell fails, so does the transfer.
        if let Some(note) = note {
            let fence = end.take_fence();
            end.put_and_ring(qp, note, fence);
        } else {
            _ = self.ring();
        }
        true
    }
}

impl Endpoint {
    #[inline]
    pub(super) fn plan_writing(&mut self) {
        let (outbox, terms) = (&self.state.outbox, &self.terms);
        self.fast_limits.write_until = match terms.outgoing {
            Mode::Trailer => 0,
            _ => outbox.limit.min(terms.ring_size - 1),
        };
    }

    #[inline]
    pub(super) fn plan_reading(&mut self) {
        let (inbox, terms) = (&self.state.inbox, &self.terms);
        self.fast_limits.read_until = if inbox.also_held > 0 || terms.incoming == Mode::Trailer {
            0
        } else {
            let until_due = terms.byte_threshold.saturating_sub(inbox.taken);
            (inbox.next + until_due).min(terms.ring_size - 1)
        };
    }

    #[inline(always)]
    fn fits(&self, len: usize) -> bool {
        !seldom(self.is_too_large(len))
            && self.state.outbox.tail + record::size(len as u32, false)
                <= self.fast_limits.write_until
    }

    #[inline(always)]
    fn can_write_with_immediate(&self) -> bool {
        self.terms.outgoing == Mode::Imm && !seldom(!self.can_announce(Mode::Imm))
    }

    #[inline(always)]
    fn can_send_fast(&self, len: usize) -> bool {
        self.can_write_with_immediate()
            && !seldom(self.is(NO_WRITING.union(NO_PLAIN_WRITE)))
            && !seldom(!self.state.outbox.is_flushed())
            && self.fits(len)
    }

    /// Makes a record of the `len` bytes at [`payload`](Self::payload), for a later flush.
    ///
    /// # Safety
    ///
    /// `path` has found room for at least `len`, and the record has its header.
    #[inline(always)]
    pub(super) unsafe fn commit(&mut self, len: u32, path: Path) {
        if path == Path::Fast {
            self.state.outbox.append_unwrapped(record::size(len, false));
            self.count_message(len);
        } else {
            cold_path();
            // SAFETY: passed on to the caller.
            unsafe { self.commit_general(len) };
        }
    }

    /// Returns whether the message is on its way.
    #[inline(always)]
    fn send_fast(&mut self, qp: &mut impl QueuePair, message: &[u8]) -> bool {
        if !self.can_send_fast(message.len()) {
            cold_path();
            return false;
        }
        self.put_and_ring(qp, message, Flags::empty())
    }

    /// The message [can be sent](Self::can_send_fast).
    #[inline(always)]
    fn put_and_ring(&mut self, qp: &mut impl QueuePair, message: &[u8], flags: Flags) -> bool {
        let (offset, len) = (self.state.outbox.tail, message.len() as u32);
        let size = record::size(len, false);
        let is_inline = size <= self.terms.max_inline;
        if LEAN || !is_inline {
            // SAFETY: the record has room at the tail, and no slot is open.
            unsafe { self.copy_in(offset, size, message) };
        }
        self.count_message(len);
        self.state.outbox.advance(size);
        if LEAN {
            return self.write_and_ring(qp, offset, size, flags);
        }
        let (to, imm, flags) = self.count_announced(qp, offset, size, flags);
        // SAFETY: as in `write_and_ring`.
        unsafe {
            if !is_inline {
                let from = Source::Registered(self.registered(offset, size, qp.cache()));
                return self.note_failure(qp.write_and_ring(from, to, imm, flags));
            }
            let from = Padded { head: record::header(len), body: message, trailer: None };
            qp.write_padded_and_ring(from, to, Some(imm), flags)
                || self.write_through_mirror(qp, message, imm, flags)
        }
    }

    /// Sends an inline record that the provider would not take in parts.
    ///
    /// # Safety
    ///
    /// It is the last before the tail, and its request has been counted.
    #[cold]
    #[inline(never)]
    unsafe fn write_through_mirror(
        &mut self,
        qp: &mut impl QueuePair,
        message: &[u8],
        imm: Imm,
        flags: Flags,
    ) -> bool {
        let size = record::size(message.len() as u32, false);
        let offset = self.state.outbox.tail - size;
        let to = self.terms.peer_ring.offset(offset.into());
        // SAFETY: passed on to the caller.
        let rung = unsafe {
            self.copy_in(offset, size, message);
            qp.write_and_ring(self.inline(offset, size), to, imm, flags)
        };
        self.note_failure(rung)
    }

    /// Takes the credit and the slot for a WRITE of `len` at `offset`, and counts its doorbell.
    #[inline(always)]
    fn count_announced(
        &mut self,
        qp: &impl QueuePair,
        offset: u32,
        len: u32,
        flags: Flags,
    ) -> (Remote, Imm, Flags) {
        let imm = self.announce(len, qp);
        let flags = self.take_unfenced_slot(flags);
        self.stats.doorbells += 1;
        (self.count_write(offset), imm, flags)
    }

    /// Returns whether the doorbell was rung.
    #[inline(always)]
    fn note_failure(&mut self, rung: Result<(), Fault>) -> bool {
        rung.map_err(|fault| self.fail(Error::Provider(fault))).is_ok()
    }

    /// Writes `len` bytes of the mirror to the same place in the peer's ring, and announces them.
    /// If it returns false the link has failed, which the general path then reports.
    #[cfg_attr(target_os = "none", inline(never))]
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn write_and_ring(
        &mut self,
        qp: &mut impl QueuePair,
        offset: u32,
        len: u32,
        flags: Flags,
    ) -> bool {
        let (to, imm, flags) = self.count_announced(qp, offset, len, flags);
        // SAFETY: a slot was free, and the mode implies immediates. The span holds committed
        // records, and the link's memory outlives the queue pair's work.
        let rung = unsafe {
            // With a call for each kind of source, a constant length stays one.
            match self.source(offset, len, qp.cache()) {
                from @ Source::Inline(_) => qp.write_and_ring(from, to, imm, flags),
                from @ Source::Registered(_) => qp.write_and_ring(from, to, imm, flags),
            }
        };
        self.note_failure(rung)
    }

    /// A bad header, or one that has not arrived, is left for the general path.
    #[inline(always)]
    pub(super) fn hand_out_fast(&mut self) -> Option<Record> {
        let (offset, len) = (self.state.inbox.next, self.peek_len());
        let (payload, size) = (self.areas.payload(offset), record::size(len, false));
        if seldom(self.state.inbox.is_holding())
            || seldom(self.is_too_large(len as usize))
            || seldom(!self.state.inbox.has_arrived(size))
            || offset + size > self.fast_limits.read_until
        {
            cold_path();
            return None;
        }
        self.state.inbox.hand_out_only(size);
        Some(self.count_record(payload, len))
    }

    /// # Safety
    ///
    /// The record came from this endpoint, is released once, and is not read afterwards.
    #[inline(always)]
    pub(super) unsafe fn release(&mut self, record: Record) {
        if self.fast_limits.read_until > 0 {
            self.state.inbox.release_only();
        } else {
            cold_path();
            // SAFETY: passed on to the caller.
            unsafe {
                if LEAN { self.release_general(record) } else { self.release_by_mode(record) }
            };
        }
    }
}
