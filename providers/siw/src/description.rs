//! Mapped queues as plain data, which can be handed to other code in the same process.

#![forbid(unsafe_code)]

use immring_core::layout::siw::{CqControl, Cqe, RecvWqe, SendWqe};

use crate::Progress;

/// Where a ring is mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
pub struct Ring {
    /// The start of the mapping.
    pub entries: *mut u8,
    /// The number of entries, a power of two.
    pub slots: u32,
}

/// A queue pair's rings, and how far it has come. The counters of a new one are zero, and wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
pub struct QueuePairDescription {
    /// The send queue.
    pub send: Ring,
    /// The receive queue.
    pub recv: Ring,
    /// The queue pair's number.
    pub id: u32,
    /// How many requests may be unfinished: at most the send queue's slots.
    pub send_depth: u32,
    /// How many receives may be posted: at most the receive queue's slots.
    pub recv_depth: u32,
    /// Requests posted, completed and finished.
    pub progress: Progress,
    /// Requests that the kernel is sure to fetch without another doorbell.
    pub rung: u32,
    /// Receives posted.
    pub receives: u32,
}

/// A completion queue's ring, and how far it has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
pub struct CompletionQueueDescription {
    /// The completions, and after them the word that arms the queue.
    pub ring: Ring,
    /// Completions taken. It starts at zero, and wraps.
    pub polled: u32,
}

/// Why a description cannot be that of a siw queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum BadDescription {
    #[error("a ring's address is null or not a multiple of 8")]
    Address,
    #[error("a ring's slot count is not a power of two, or exceeds 2 GiB of entries")]
    SlotCount,
    #[error("a queue's depth exceeds its ring")]
    Depth,
    #[error("the counters show more unfinished requests than the queue holds")]
    Counters,
}

impl Ring {
    fn check<Entry>(&self, depth: u32) -> Result<(), BadDescription> {
        // This bound suits 32-bit CPUs, and keeps a ring well inside a ticket's 31 bits.
        let most = (i32::MAX as usize - size_of::<CqControl>()) / size_of::<Entry>();
        if self.entries.is_null() || !self.entries.cast::<Entry>().is_aligned() {
            Err(BadDescription::Address)
        } else if !self.slots.is_power_of_two() || self.slots as usize > most {
            Err(BadDescription::SlotCount)
        } else if depth > self.slots {
            Err(BadDescription::Depth)
        } else {
            Ok(())
        }
    }
}

impl QueuePairDescription {
    pub(crate) fn check(&self) -> Result<(), BadDescription> {
        self.send.check::<SendWqe>(self.send_depth)?;
        self.recv.check::<RecvWqe>(self.recv_depth)?;
        if self.progress.fits(self.send_depth) { Ok(()) } else { Err(BadDescription::Counters) }
    }
}

impl CompletionQueueDescription {
    pub(crate) fn check(&self) -> Result<(), BadDescription> {
        self.ring.check::<Cqe>(1)
    }
}
