//! Deciding which request is next, and posting it.
//!
//! Each request takes one send-queue slot and leaves a consistent state, so running out of slots or
//! credits midway only postpones the rest.

use core::hint::cold_path;
use core::slice;

use zerocopy::IntoBytes;

use super::engine::{Endpoint, Engine};
use super::fast::LEAN;
use crate::error::Error;
use crate::flow::Phase;
use crate::provider::{Cache, CompletionQueue, Flags, Imm, Limits, QueuePair, Remote, Source};
use crate::terms::Mode;
use crate::transfer::Bulk;
use crate::wire::control::{Control, Ending, Head, MAX_RECORDS};
use crate::wire::{Update, immediate};

impl<Q: QueuePair, C: CompletionQueue, T: Bulk> Engine<Q, C, T> {
    /// Posts as much of what is due as the budgets allow, and rings once.
    #[inline(always)]
    pub(super) fn post_due(&mut self) {
        if LEAN || !self.is_quiet() {
            self.post_due_general();
        }
    }

    #[inline(never)]
    pub(super) fn post_due_general(&mut self) {
        if self.end.is(Phase::FIN_RECEIVED) && !self.end.is(Phase::ENDED) && !self.has_record() {
            self.end.state.phase.insert(Phase::ENDED);
        }
        let free = self.end.state.queue.free;
        while self.post_next() {}
        if self.end.state.queue.free < free {
            _ = self.ring();
        }
    }

    /// Whether anything is waiting for a credit or a slot.
    pub(super) fn has_due(&mut self) -> bool {
        !self.end.is(Phase::FAILED)
            && (!self.end.state.outbox.is_flushed()
                || self.is_control_due()
                || self.has_unposted_transfer())
    }

    /// Returns whether more may follow. Data goes ahead of control, because it may carry returns.
    // Inlined, its constants are kept on the stack across the loop, which firmware cannot spare.
    #[cfg_attr(target_os = "none", inline(never))]
    pub(super) fn post_next(&mut self) -> bool {
        if self.end.is(Phase::FAILED) || self.end.state.queue.free == 0 {
            return false;
        }
        let sendable = self.sendable();
        let state = &self.end.state;
        let has_credit = state.credits.can_spend();
        if self.end.is(Phase::PROBE_DUE) {
            self.post_probe();
        } else if sendable > 0 && (has_credit || self.end.terms.outgoing.is_polled()) {
            self.post_records(sendable);
        } else if state.outbox.unannounced > 0 && self.end.terms.outgoing == Mode::Marker {
            self.post_markers();
        } else if has_credit && self.is_control_due() {
            self.post_control();
        } else {
            return self.has_unposted_transfer() && self.post_transfer();
        }
        true
    }

    /// The unsent bytes that are not behind a transfer.
    fn sendable(&mut self) -> u32 {
        let (outbox, ring_size) = (&self.end.state.outbox, self.end.terms.ring_size);
        match self.bulk.transfers().and_then(|transfers| transfers.first_held_note()) {
            Some(note) => note.wrapping_sub(outbox.head(ring_size)) & (ring_size - 1),
            None => outbox.unsent,
        }
    }

    fn post_records(&mut self, sendable: u32) {
        // Firmware's rings, and its NIC's limit, never call for a cut.
        let is_long = !LEAN && sendable > Limits::LONGEST_REQUEST;
        let most = if is_long { self.end.longest_write() } else { sendable };
        let (outbox, terms) = (&mut self.end.state.outbox, &self.end.terms);
        let (offset, len) = outbox.take_run(most, terms.ring_size);
        let written = outbox.unannounced + len;
        let ends_batch = len == sendable;
        match terms.outgoing {
            Mode::Imm if ends_batch && written <= immediate::MAX_WRITTEN => {
                outbox.unannounced = 0;
                let imm = self.end.announce(written, &self.qp);
                self.write_with(Some(imm), offset, len, offset);
            }
            Mode::Send if written == len && len <= MAX_RECORDS => self.send_records(offset, len),
            mode => {
                outbox.unannounced = if mode == Mode::Trailer { 0 } else { written };
                self.write(offset, len, offset);
            }
        }
    }

    /// Writes a span of the private region to `to` bytes past the start of the peer's ring.
    ///
    /// The span is reused once the peer has returned it, and not when the request finishes:
    /// by then the peer has the bytes, and drops any retransmission.
    pub(super) fn write(&mut self, offset: u32, len: u32, to: u32) {
        self.write_with(None, offset, len, to);
    }

    fn write_with(&mut self, imm: Option<Imm>, offset: u32, len: u32, to: u32) {
        let end = &mut self.end;
        let flags = end.take_slot(Flags::empty());
        let to = end.count_write(to);
        // SAFETY: a slot was free, only a mode that implies immediates gives one, and the link's
        // memory outlives the queue pair's work.
        unsafe { self.qp.write(end.source(offset, len, self.qp.cache()), to, imm, flags) };
    }

    /// A small batch rides in the SEND that would have announced it, which saves a request.
    fn send_records(&mut self, offset: u32, len: u32) {
        let update = self.return_everything(len);
        self.end.stats.data_sends += 1;
        // SAFETY: these are committed records, which nothing changes until they are returned.
        let records = unsafe { slice::from_raw_parts(self.end.areas.mirror(offset), len as usize) };
        self.send_parts(Head::for_records(update).as_bytes(), records, Flags::empty());
    }

    fn is_control_due(&mut self) -> bool {
        let (state, terms) = (&self.end.state, &self.end.terms);
        if state.phase.contains(Phase::ACK_SENT | Phase::ACK_RECEIVED) {
            return false;
        }
        let bytes_due = self.end.owes_bytes() || self.end.is(Phase::RETURN_DUE);
        (state.outbox.unannounced > 0 && !terms.outgoing.is_polled())
            || self.end.owes_credits()
            || (bytes_due && !self.end.is(Phase::FIN_RECEIVED))
            || !self.ending().is_empty()
    }

    /// FIN follows all data and transfers. FIN-ACK says that all was consumed.
    fn ending(&mut self) -> Ending {
        let end = &self.end;
        let mut ending = Ending::empty();
        if end.is(Phase::SHUTDOWN) && !end.is(Phase::FIN_SENT) {
            let outbox = &end.state.outbox;
            let awaits_markers = outbox.unannounced > 0 && end.terms.outgoing.is_polled();
            let transferring = self.bulk.transfers().is_some_and(|transfers| !transfers.is_idle());
            ending.set(Ending::FIN, outbox.unsent == 0 && !awaits_markers && !transferring);
        }
        if end.is(Phase::ENDED) && !end.is(Phase::ACK_SENT) {
            ending.set(Ending::FIN_ACK, !end.state.inbox.is_holding());
        }
        ending
    }

    fn post_control(&mut self) {
        let ending = self.ending();
        let polled = self.end.terms.outgoing.is_polled();
        let written =
            if polled { 0 } else { core::mem::take(&mut self.end.state.outbox.unannounced) };
        let update = self.return_everything(written);
        let end = &mut self.end;
        end.stats.control_sends += 1;
        if ending.contains(Ending::FIN) {
            end.state.phase.insert(Phase::FIN_SENT);
        }
        if ending.contains(Ending::FIN_ACK) {
            end.state.phase.insert(Phase::ACK_SENT);
        }
        // Where a completion only means "handed to TCP", a READ behind it confirms it.
        if !ending.is_empty() && !end.terms.acknowledged {
            end.state.phase.insert(Phase::PROBE_DUE);
        }
        // Closing waits for an idle send queue, so from FIN on any request may be the last.
        let flags = if end.is(Phase::FIN_SENT | Phase::ACK_SENT) {
            Flags::SIGNALLED
        } else {
            Flags::empty()
        };
        self.send_parts(Control::new(update, ending).as_bytes(), &[], flags);
    }

    fn return_everything(&mut self, written: u32) -> Update {
        let update = self.end.returns(written);
        self.end.spend(update);
        self.end.state.phase.remove(Phase::RETURN_DUE);
        self.qp.release_barrier();
        update
    }

    /// Posts one SEND of `head` and `body`, which together fit a receive buffer. Takes a slot.
    pub(super) fn send_parts(&mut self, head: &[u8], body: &[u8], flags: Flags) {
        let end = &mut self.end;
        let index = end.state.queue.next_control;
        let offset = end.areas.control_offset(index);
        let buffer = end.areas.mirror(offset);
        // SAFETY: the parts fit the buffer. There is a buffer for each slot and a slot is free,
        // so the request that last used this one has finished.
        unsafe {
            buffer.copy_from_nonoverlapping(head.as_ptr(), head.len());
            buffer.add(head.len()).copy_from_nonoverlapping(body.as_ptr(), body.len());
        }
        let len = (head.len() + body.len()) as u32;
        if len > end.terms.max_inline {
            end.state.queue.next_control =
                if index + 1 == end.terms.send_depth { 0 } else { index + 1 };
        }
        let flags = end.take_slot(flags);
        // SAFETY: a slot was free, and the link's memory outlives the queue pair's work.
        unsafe { self.qp.send(end.source(offset, len, self.qp.cache()), flags) };
    }

    /// The peer's device answers by itself. Every NIC acknowledges an empty WRITE, which needs no
    /// right that the ring lacks, but iWARP answers only a READ.
    pub(super) fn post_probe(&mut self) {
        if self.end.terms.acknowledged {
            self.post_bare_write();
        } else {
            self.end.post_bare_read(&mut self.qp);
        }
        let end = &mut self.end;
        end.state.phase.remove(Phase::PROBE_DUE);
        end.state.queue.until_probe = end.unfinished();
    }

    /// A signalled empty WRITE, which the statistics leave out. Takes a slot.
    #[inline(always)]
    pub(super) fn post_bare_write(&mut self) {
        // By way of the code for records, which saves firmware a second copy.
        self.end.state.queue.until_signal = 1;
        self.write(0, 0, 0);
        self.end.stats.writes -= 1;
    }

    /// A failure is also recorded, so a caller with no use for the result may drop it.
    pub(super) fn ring(&mut self) -> Result<(), Error> {
        self.ring_in_place()
    }

    #[inline(always)]
    pub(super) fn ring_in_place(&mut self) -> Result<(), Error> {
        self.end.stats.doorbells += 1;
        self.qp.ring().map_err(Error::Provider).inspect_err(|&error| self.end.fail(error))
    }
}

impl Endpoint {
    /// The size of as many unsent records as one request may carry. There are more than that.
    #[cold]
    #[inline(never)]
    fn longest_write(&self) -> u32 {
        let (head, mut len) = (self.state.outbox.head(self.terms.ring_size), 0);
        loop {
            let record = self.areas.mirror((head + len) & (self.terms.ring_size - 1));
            // SAFETY: this is the header of a committed record, in private memory.
            let payload = u32::from_be(unsafe { record.cast::<u32>().read() });
            match len + self.terms.outgoing.record_size(payload) {
                longer if longer <= Limits::LONGEST_REQUEST => len = longer,
                _ => return len,
            }
        }
    }

    /// A READ that matters only for its answer. It is empty where it may be: a siw peer that is
    /// busy sending answers an empty one from the last request's segment, and fails.
    pub(super) fn post_bare_read(&mut self, qp: &mut impl QueuePair) {
        let flags = self.take_unfenced_slot(Flags::SIGNALLED);
        let areas = &self.areas;
        let into = if self.terms.readable_rings { areas.spare_byte() } else { areas.local(0, 0) };
        // SAFETY: a slot was free, and the request touches at most a byte that nothing else uses.
        unsafe { qp.read(self.terms.peer_ring, into, flags) };
    }

    /// Counts a WRITE to `offset` bytes past the start of the peer's ring, and names that place.
    #[inline(always)]
    pub(super) fn count_write(&mut self, offset: u32) -> Remote {
        self.stats.writes += 1;
        self.terms.peer_ring.offset(offset.into())
    }

    /// Takes a credit for an immediate that announces `written`, and returns what fits.
    #[inline(always)]
    pub(super) fn announce(&mut self, written: u32, qp: &impl QueuePair) -> Imm {
        // One-way traffic has nothing to return.
        if self.state.credits.owed | self.state.inbox.taken == 0 {
            self.state.credits.spend(0);
            return immediate::encode(Update { written, ..Update::default() }, 0).0;
        }
        let (credits, shift) = (self.state.credits.owed, self.terms.freed_shift);
        // Most replies have a few credits, and too few bytes.
        let imm =
            if !LEAN && credits <= immediate::MAX_CREDITS && self.state.inbox.taken >> shift == 0 {
                let (imm, carried) = immediate::encode(Update { written, credits, freed: 0 }, 0);
                self.state.credits.spend(carried.credits);
                imm
            } else {
                cold_path();
                let (imm, carried) = immediate::encode(self.returns(written), shift);
                self.spend(carried);
                imm
            };
        qp.release_barrier();
        imm
    }

    #[inline(always)]
    fn returns(&self, written: u32) -> Update {
        Update { written, credits: self.state.credits.owed, freed: self.state.inbox.freed() }
    }

    #[inline(always)]
    fn spend(&mut self, carried: Update) {
        self.state.credits.spend(carried.credits);
        self.state.inbox.taken -= carried.freed;
    }

    pub(super) fn unfinished(&self) -> u32 {
        self.terms.send_depth - self.state.queue.free
    }

    #[inline(always)]
    pub(super) fn take_slot(&mut self, flags: Flags) -> Flags {
        let fence = self.take_fence();
        self.take_unfenced_slot(flags | fence)
    }

    /// The fence for the next request, if one is due.
    #[inline(always)]
    pub(super) fn take_fence(&mut self) -> Flags {
        if self.is(Phase::FENCE) {
            self.state.phase.remove(Phase::FENCE);
            return Flags::FENCE;
        }
        Flags::empty()
    }

    #[inline(always)]
    pub(super) fn take_unfenced_slot(&mut self, flags: Flags) -> Flags {
        self.state.queue.take(flags, &self.terms.signal_interval)
    }

    /// A span of the private region that no slot covers, as a payload.
    #[inline(always)]
    pub(super) fn source(&self, offset: u32, len: u32, cache: Option<&dyn Cache>) -> Source<'_> {
        if len <= self.terms.max_inline {
            self.inline(offset, len)
        } else {
            Source::Registered(self.registered(offset, len, cache))
        }
    }

    /// The same for one that is known to be within the inline limit.
    #[inline(always)]
    pub(super) fn inline(&self, offset: u32, len: u32) -> Source<'_> {
        // SAFETY: the span is initialised, and only this link writes to it.
        Source::Inline(unsafe { slice::from_raw_parts(self.areas.mirror(offset), len as usize) })
    }
}
