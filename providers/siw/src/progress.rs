//! Turns siw's completions, in which SENDs and WRITEs overtake READs, into a finished prefix.
//!
//! READs complete in order among themselves, and so does everything else. So no table is needed:
//! a ticket holds its request's number and whether it is a READ, and the prefix stops at the
//! first place where an outstanding READ could be.

#![forbid(unsafe_code)]

use immring_core::provider::Ticket;

/// How far a send queue has come. All but `reads` count requests from the start, and wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
pub struct Progress {
    /// Requests posted.
    pub posted: u32,
    /// Requests up to the newest one that has completed.
    pub completed: u32,
    /// Requests finished.
    pub finished: u32,
    /// How many READs are outstanding.
    pub reads: u32,
    /// While there are any: requests known to come before all of them.
    pub before_reads: u32,
}

impl Progress {
    /// Counts a request. A READ must then be signalled.
    #[inline]
    pub(crate) fn post(&mut self, is_read: bool) -> Ticket {
        if is_read {
            if self.reads == 0 {
                self.before_reads = self.posted;
            }
            self.reads = self.reads.wrapping_add(1);
        }
        self.posted = self.posted.wrapping_add(1);
        Ticket(self.posted << 1 | u32::from(is_read))
    }

    /// Counts a completion, and returns how many requests it finishes.
    #[inline]
    pub(crate) fn retire(&mut self, Ticket(ticket): Ticket) -> u32 {
        let through = ticket.wrapping_sub(self.finished << 1) >> 1;
        let mut newly = through.max(self.past_finished(self.completed));
        self.completed = self.finished.wrapping_add(newly);
        if ticket & 1 != 0 {
            self.reads = self.reads.wrapping_sub(1);
            self.before_reads = self.finished.wrapping_add(through);
        }
        if self.reads != 0 {
            newly = newly.min(self.past_finished(self.before_reads));
        }
        self.finished = self.finished.wrapping_add(newly);
        newly
    }

    /// How many unfinished requests precede that of `ticket`, if it is unfinished itself.
    pub(crate) fn position_of(&self, Ticket(ticket): Ticket) -> Option<u32> {
        let before = (ticket.wrapping_sub(self.finished << 1) >> 1).checked_sub(1)?;
        (before < self.past_finished(self.posted)).then_some(before)
    }

    /// Whether a queue of this depth can be in this state.
    pub(crate) fn fits(&self, depth: u32) -> bool {
        let unfinished = self.past_finished(self.posted);
        unfinished <= depth
            && self.past_finished(self.completed) <= unfinished
            && self.reads <= unfinished
            && (self.reads == 0 || self.past_finished(self.before_reads) < unfinished)
    }

    #[inline]
    fn past_finished(&self, count: u32) -> u32 {
        count.wrapping_sub(self.finished)
    }
}
