//! Mapped queues as plain data, which can be handed to other code in the same process.

#![forbid(unsafe_code)]

use immring_core::layout::rxe::{Cqe, RecvWqe, RingHeader, Segment, SendWqe};
use immring_core::provider::{Capabilities, Limits};

/// Where a ring is mapped, and the geometry that its header states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
pub struct Ring {
    /// The start of the mapping.
    pub header: *mut u8,
    /// The number of slots, a power of two.
    pub slots: u32,
    /// The distance between slots in bytes, a power of two.
    pub slot_size: u32,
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
    /// How many requests may be unfinished: fewer than the send queue has slots.
    pub send_depth: u32,
    /// How many receives may be posted: fewer than the receive queue has slots.
    pub recv_depth: u32,
    /// The longest inline payload that the kernel granted.
    pub max_inline: u32,
    /// Requests posted.
    pub posted: u32,
    /// Requests that the doorbell has announced.
    pub rung: u32,
    /// Requests finished.
    pub finished: u32,
    /// Receives posted.
    pub receives: u32,
}

/// A completion queue's ring, and how far it has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
pub struct CompletionQueueDescription {
    /// The completions.
    pub ring: Ring,
    /// Completions taken. It starts at zero, and wraps.
    pub polled: u32,
}

/// Why a description cannot be that of an rxe queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum BadDescription {
    #[error("a ring's address is null or not a multiple of 8")]
    Address,
    #[error("a ring's slot count is not a power of two, or exceeds the address space")]
    SlotCount,
    #[error("a ring's slot size is not a power of two, or too small for its entries")]
    SlotSize,
    #[error("a queue's depth exceeds its ring")]
    Depth,
    #[error("the counters show more unfinished requests than the queue holds")]
    Counters,
}

impl Ring {
    /// The length of the mapping.
    pub(crate) fn len(&self) -> u64 {
        size_of::<RingHeader>() as u64 + u64::from(self.slots) * u64::from(self.slot_size)
    }

    fn check(&self, entry_size: u64, depth: u32) -> Result<(), BadDescription> {
        if self.header.is_null() || !self.header.cast::<RingHeader>().is_aligned() {
            Err(BadDescription::Address)
        } else if !self.slot_size.is_power_of_two() || u64::from(self.slot_size) < entry_size {
            Err(BadDescription::SlotSize)
        } else if !self.slots.is_power_of_two() || isize::try_from(self.len()).is_err() {
            Err(BadDescription::SlotCount)
        } else if depth >= self.slots {
            Err(BadDescription::Depth)
        } else {
            Ok(())
        }
    }
}

impl QueuePairDescription {
    pub(crate) fn limits(&self) -> Limits {
        let abilities =
            Capabilities::IMMEDIATE | Capabilities::ATOMICS | Capabilities::ACKNOWLEDGED;
        Limits::new(self.send_depth, self.recv_depth, self.max_inline, abilities)
    }

    pub(crate) fn check(&self) -> Result<(), BadDescription> {
        let payload = u64::from(self.max_inline).max(size_of::<Segment>() as u64);
        self.send.check(size_of::<SendWqe>() as u64 + payload, self.send_depth)?;
        self.recv.check(size_of::<RecvWqe>() as u64, self.recv_depth)?;
        let unfinished = self.posted.wrapping_sub(self.finished);
        if unfinished > self.send_depth { Err(BadDescription::Counters) } else { Ok(()) }
    }
}

impl CompletionQueueDescription {
    pub(crate) fn check(&self) -> Result<(), BadDescription> {
        self.ring.check(size_of::<Cqe>() as u64, 1)
    }
}
