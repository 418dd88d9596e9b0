//! Completions: what the device and the peer report, checked against what is outstanding.

use core::hint::cold_path;
use core::slice;

use super::engine::{Endpoint, Engine};
use super::fast::LEAN;
use crate::error::{Error, Violation};
use crate::flow::Phase;
use crate::provider::{CompletionQueue, Event, Imm, QueuePair, Status};
use crate::racy;
use crate::terms::{Mode, Terms};
use crate::transfer::Bulk;
use crate::wire::control::{self, Ending};
use crate::wire::{RECEIVE_BYTES, Update, immediate};

impl<Q: QueuePair, C: CompletionQueue, T: Bulk> Engine<Q, C, T> {
    /// Ends, even against a flood: credits go back only afterwards, and a peer that sends
    /// without them is given no more receives.
    #[inline(never)]
    pub(super) fn drain(&mut self) {
        let mut finished: u32 = 0;
        let mut more = 0;
        loop {
            // A finished request is most often followed by another.
            while !LEAN && more == 0 && self.take_immediate() {}
            let Some(count) = self.take_completion() else { break };
            more = count;
            finished = finished.saturating_add(more);
        }
        self.retire(finished);
    }

    /// Handles a completion if there is one, and returns the requests to [`retire`](Self::retire).
    #[cfg_attr(target_os = "none", inline(never))]
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn take_completion(&mut self) -> Option<u32> {
        let completion = self.cq.poll()?;
        if completion.queue != self.end.queue_id {
            self.end.meet_stray(completion.queue);
            return Some(0);
        }
        Some(self.handle(completion.event))
    }

    /// Receives are still taken after the connection has failed: an error can be reported ahead
    /// of data that was delivered before it.
    #[inline(always)]
    #[must_use = "these requests are to be retired"]
    pub(super) fn handle(&mut self, event: Event) -> u32 {
        let known = self.end.state.inbox.arrived;
        let verdict = match event {
            // SAFETY: the ticket was polled for this queue pair, and is passed on once.
            Event::Finished(ticket) => return unsafe { self.qp.retire(ticket) },
            Event::Immediate(_) if self.end.terms.incoming != Mode::Imm => {
                Err(Violation::WrongMode)
            }
            Event::Immediate(imm) => self.end.on_immediate(imm),
            Event::Received(len) => {
                self.end.admit_send(len, self.qp.cache()).and_then(|()| self.end.on_send(len))
            }
            Event::Failed(status) => {
                self.end.fail(Error::Device(status));
                return 0;
            }
        };
        self.end.refresh_arrivals(known, self.qp.cache());
        self.conclude(verdict);
        0
    }

    /// Handles the next completion if the provider offers it as an immediate, and says whether.
    #[inline(always)]
    pub(super) fn take_immediate(&mut self) -> bool {
        if self.end.terms.incoming != Mode::Imm {
            return false;
        }
        let Some(imm) = self.cq.poll_immediate(self.end.queue_id) else { return false };
        let known = self.end.state.inbox.arrived;
        let verdict = self.end.on_immediate(imm);
        self.end.refresh_arrivals(known, self.qp.cache());
        self.conclude(verdict);
        true
    }

    #[inline(always)]
    fn conclude(&mut self, verdict: Result<(), Violation>) {
        match verdict {
            Ok(()) => self.repost(),
            Err(violation) => self.end.distrust(violation),
        }
    }

    /// Posts the oldest receive again at once. Waiting for the application could deadlock.
    #[inline(always)]
    pub(super) fn repost(&mut self) {
        let end = &mut self.end;
        let index = end.state.next_receive;
        end.state.next_receive += 1;
        if end.state.next_receive == end.terms.receives {
            cold_path();
            end.state.next_receive = 0;
        }
        if !end.is(Phase::FAILED) {
            // SAFETY: this buffer's receive has just completed, and nothing borrows it any more.
            unsafe {
                self.qp.post_recv(end.areas.local(end.areas.receive_offset(index), RECEIVE_BYTES))
            };
        }
    }

    /// Takes back the slots of the oldest requests.
    #[inline(always)]
    pub(super) fn retire(&mut self, finished: u32) {
        if finished > 0 {
            self.retire_some(finished);
        }
    }

    #[inline(never)]
    fn retire_some(&mut self, finished: u32) {
        // Only queues that were handed over with false counters can report too many.
        if finished > self.end.unfinished() {
            return self.end.fail(Error::Device(Status::Malformed));
        }
        let mut answered = self.end.state.queue.retire(finished);
        if let Some(transfers) = self.bulk.transfers() {
            // On iWARP that is an answered READ, or more bytes than TCP goes on taking for a
            // dead peer. A probe behind them could take longer than the timeout.
            answered |= transfers.retire(finished, &mut self.end.stats);
            if transfers.is_idle() {
                self.end.state.phase.remove(Phase::FENCE);
            }
        }
        if answered || self.end.terms.acknowledged {
            self.end.answers += 1;
        }
    }
}

impl Endpoint {
    /// Some other link now waits in vain, so neither an earlier failure nor a close may hide this.
    #[cold]
    pub(super) fn meet_stray(&mut self, queue: u32) {
        self.state.phase.insert(Phase::FAILED | Phase::DISTRUSTED);
        self.state.failure = Some(Error::Stray { queue });
    }

    /// The content of the oldest receive buffer.
    ///
    /// # Safety
    ///
    /// That receive has completed, and is not posted again while the slice is in use.
    pub(super) unsafe fn received<'a>(&self, len: u32) -> &'a [u8] {
        let start = self.areas.mirror(self.areas.receive_offset(self.state.next_receive));
        // SAFETY: the buffer is this long, out of the peer's reach, and the device is done with it.
        unsafe { slice::from_raw_parts(start, len.min(RECEIVE_BYTES) as usize) }
    }

    #[inline(always)]
    fn on_immediate(&mut self, imm: Imm) -> Result<(), Violation> {
        if self.is(Phase::FIN_RECEIVED | Phase::DISTRUSTED) {
            cold_path();
            return Err(Violation::AfterFin);
        }
        self.stats.data_receives += 1;
        self.state.credits.receive(self.terms.receives)?;
        let in_units = immediate::decode(imm, 0);
        if LEAN || immediate::has_returns(imm) {
            self.take_back(in_units, |terms| terms.freed_shift)?;
        }
        self.arrive(in_units.written)
    }

    #[inline(never)]
    fn on_send(&mut self, len: u32) -> Result<(), Violation> {
        if self.is(Phase::DISTRUSTED) {
            return Err(Violation::Control);
        }
        // SAFETY: the receive has just completed, and is posted again only after this returns.
        let control::Parsed { update, ending, records } =
            control::parse(unsafe { self.received(len) })?;
        let has_data = update.written > 0;
        if self.is(Phase::FIN_RECEIVED) && (has_data || ending.contains(Ending::FIN)) {
            return Err(Violation::AfterFin);
        }
        if has_data && self.terms.incoming.is_polled() {
            return Err(Violation::WrongMode);
        }
        let awaits_ack = self.is(Phase::FIN_SENT) && !self.is(Phase::ACK_RECEIVED);
        if ending.contains(Ending::FIN_ACK) && !awaits_ack {
            return Err(Violation::StrayFinAck);
        }
        if !records.is_empty() {
            self.place(records)?;
        }
        self.state.credits.receive(self.terms.receives)?;
        self.take_back(update, |_| 0)?;
        self.arrive(update.written)?;
        if has_data {
            self.stats.data_receives += 1;
        } else {
            self.stats.control_receives += 1;
        }
        if ending.contains(Ending::FIN) {
            self.state.phase.insert(Phase::FIN_RECEIVED);
        }
        if ending.contains(Ending::FIN_ACK) {
            self.state.phase.insert(Phase::ACK_RECEIVED);
        }
        Ok(())
    }

    /// Copies records that came in a SEND to where a WRITE would have put them.
    fn place(&mut self, records: &[u8]) -> Result<(), Violation> {
        let (inbox, terms) = (&self.state.inbox, &self.terms);
        let offset = (inbox.next + inbox.arrived) & (terms.ring_size - 1);
        let len = records.len() as u32;
        let ring_end = terms.ring_size + terms.incoming.record_size(terms.max_message);
        if len > inbox.window(terms.ring_size) || offset + len > ring_end {
            return Err(Violation::BytesWritten);
        }
        // SAFETY: the span lies in the ring or its overhang, and within the window, where the
        // application holds nothing. The source is in the other region.
        unsafe { racy::copy(records.as_ptr(), self.areas.ring(offset), records.len()) };
        Ok(())
    }

    /// The freed bytes are in units of `1 << shift`, which is looked up only if there are any.
    #[inline(always)]
    fn take_back(
        &mut self,
        update: Update,
        shift: impl Fn(&Terms) -> u32,
    ) -> Result<(), Violation> {
        let (state, terms) = (&mut self.state, &self.terms);
        state.credits.take_back(update.credits, terms.peer_receives)?;
        if update.freed > 0 {
            state.outbox.take_back(update.freed << shift(terms), terms.ring_size)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn arrive(&mut self, written: u32) -> Result<(), Violation> {
        self.state.inbox.arrive(written, self.terms.ring_size)
    }
}
