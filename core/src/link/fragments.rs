//! Posting the requests of transfers.

use super::engine::{Endpoint, Engine};
use crate::flow::Phase;
use crate::provider::{CompletionQueue, Direction, Flags, Local, QueuePair, Remote, Source};
use crate::terms::Mode;
use crate::transfer::{Bulk, Job, Operation, Stage, Window};

/// What a message may take: a WRITE, and its notification.
pub(super) const SLOTS_FOR_A_MESSAGE: u32 = 2;

/// One request of a transfer.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) operation: Operation,
    pub(super) local: Local,
    pub(super) remote: Remote,
}

impl<Q: QueuePair, C: CompletionQueue, T: Bulk> Engine<Q, C, T> {
    #[inline(always)]
    pub(super) fn has_unposted_transfer(&mut self) -> bool {
        self.bulk.transfers().is_some_and(|transfers| !transfers.unposted.is_empty())
    }

    /// Posts what fits of the oldest unposted transfer, and returns whether that was all of it.
    pub(super) fn post_transfer(&mut self) -> bool {
        let Some(transfers) = self.bulk.transfers() else { return false };
        let Some(job) = transfers.unposted.first_mut() else { return false };
        let posted = self.end.post_job(&mut self.qp, &mut transfers.window, job);
        // Without the second test, the compiler keeps a panic.
        if posted && !transfers.unposted.is_empty() {
            transfers.unposted.remove(0);
        }
        posted
    }
}

impl Endpoint {
    /// Transfers leave room for a message, or a long one would keep `try_send` from ever finding
    /// any. They get at least half the queue, so a request that they wait for is signalled.
    #[inline(always)]
    pub(super) fn slots_for_transfers(&self) -> u32 {
        let shared = self.terms.send_depth < 2 * SLOTS_FOR_A_MESSAGE;
        self.state.queue.free.saturating_sub(if shared { 0 } else { SLOTS_FOR_A_MESSAGE })
    }

    /// On iWARP nothing but a READ behind it shows that a WRITE was accepted. And a peer that polls
    /// for trailers may have a device that places the note ahead of earlier WRITEs.
    #[inline(always)]
    pub(super) fn must_confirm(&self, operation: Operation, has_note: bool) -> bool {
        matches!(operation, Operation::Write)
            && (!self.terms.acknowledged || (has_note && self.terms.outgoing == Mode::Trailer))
    }

    /// Posts what fits of `job`, and returns whether that was all of it.
    #[inline(always)]
    pub(super) fn post_job(
        &mut self,
        qp: &mut impl QueuePair,
        window: &mut Window,
        job: &mut Job,
    ) -> bool {
        while self.slots_for_transfers() > 0 && window.has_room_for_checkpoint() {
            if job.stage == Stage::Posted {
                self.post_confirmation(qp, window);
                return true;
            }
            if !window.is_open() {
                break;
            }
            if job.is_between_pages() {
                self.post_pages(qp, window, job);
                if self.slots_for_transfers() == 0 {
                    break;
                }
            }
            if self.post_fragment(qp, window, job) {
                return true;
            }
        }
        false
    }

    /// Posts the leading pages that need no flag and no merging. It leaves the window open.
    #[inline(never)]
    fn post_pages(&mut self, qp: &mut impl QueuePair, window: &mut Window, job: &mut Job) {
        let direction = match job.operation {
            Operation::Read => Direction::Read,
            Operation::Write if !self.is(Phase::FENCE) => Direction::Write,
            _ => return,
        };
        let most = self.slots_for_transfers().min(self.state.queue.until_signal - 1);
        let grant = job.grant;
        let (pages, bytes) = job.take_pages(most, window.uneventful_bytes());
        window.post(bytes);
        self.state.queue.take_unsignalled(pages.len() as u32);
        // SAFETY: each page has a slot and is not empty, and whoever started the transfer keeps
        // its memory until it is reported.
        unsafe { qp.post_pages(direction, grant, pages) };
    }

    /// Takes a slot, and returns whether the request ends the transfer.
    #[inline(always)]
    fn post_fragment(
        &mut self,
        qp: &mut impl QueuePair,
        window: &mut Window,
        job: &mut Job,
    ) -> bool {
        let (local, remote) = job.take_fragment(window.fragment);
        let last = job.stage == Stage::Posted && !job.needs_confirming;
        self.post_request(qp, window, Request { operation: job.operation, local, remote }, last);
        last
    }

    /// Takes a slot, and room for a checkpoint. `last` says that the request ends its transfer.
    #[inline(always)]
    pub(super) fn post_request(
        &mut self,
        qp: &mut impl QueuePair,
        window: &mut Window,
        Request { operation, local, remote }: Request,
        last: bool,
    ) {
        // A request that is signalled anyway saves a checkpoint of its own, except on iWARP,
        // where only enough bytes make a completion a sign of life.
        let is_signalled = self.state.queue.until_signal == 1 && self.terms.acknowledged;
        let mut flags = Flags::empty();
        if window.post(local.len) || last || is_signalled {
            window.add_checkpoint(self.unfinished() + 1, last);
            flags = Flags::SIGNALLED;
        }
        // SAFETY: a slot was free, atomics were checked at the start, and whoever started the
        // transfer keeps its memory until it is reported.
        unsafe {
            match operation {
                Operation::Write => {
                    qp.write(Source::Registered(local), remote, None, self.take_slot(flags))
                }
                Operation::Read => qp.read(remote, local, self.take_unfenced_slot(flags)),
                Operation::Atomic(atomic) => {
                    qp.atomic(atomic, remote, local, self.take_slot(flags))
                }
            }
        }
        // What follows could otherwise reach the peer while its memory is still being read.
        if last && operation != Operation::Write {
            self.state.phase.insert(Phase::FENCE);
        }
    }

    /// See [`must_confirm`](Self::must_confirm). Takes a slot.
    #[inline(never)]
    fn post_confirmation(&mut self, qp: &mut impl QueuePair, window: &mut Window) {
        window.add_checkpoint(self.unfinished() + 1, true);
        self.post_bare_read(qp);
        if self.terms.outgoing == Mode::Trailer {
            self.state.phase.insert(Phase::FENCE);
        }
    }
}
