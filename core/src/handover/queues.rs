//! A provider's part in a hand-over.

#![forbid(unsafe_code)]

use core::fmt;
use core::ops::RangeInclusive;
use core::ptr::{self, NonNull};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::error::{Invalid, require};
use crate::provider::Limits;

/// A queue pair and its completion queue as plain data: `repr(C)`, with addresses in `u64`s.
pub trait Queues: Copy + FromBytes + IntoBytes + Immutable {
    /// The provider's name in ASCII, padded with zeros.
    const PROVIDER: [u8; 4];

    /// The field that holds an area's address, and the area's length in bytes, if these queues
    /// have such an area. It may be asked before validation.
    fn area(&mut self, area: Area) -> Option<(&mut u64, u64)>;

    /// Checks every field, and touches nothing.
    ///
    /// # Errors
    ///
    /// The first field or area that is wrong.
    fn validate(&self) -> Result<QueueSummary, Invalid>;
}

/// What the link's part of a description has to agree with.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueSummary {
    /// The queue pair's [`id`](crate::provider::QueuePair::id).
    pub id: u32,
    /// Its limits.
    pub limits: Limits,
    /// How many of its requests are unfinished, as far as the counters tell.
    pub unfinished: RangeInclusive<u32>,
    /// How many entries the completion queue holds.
    pub completions: u32,
}

impl QueueSummary {
    /// Gathers the facts.
    pub const fn new(
        id: u32,
        limits: Limits,
        unfinished: RangeInclusive<u32>,
        completions: u32,
    ) -> Self {
        Self { id, limits, unfinished, completions }
    }
}

/// A span of memory or a register that a description names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Area {
    /// [`Memory::exposed`](crate::Memory::exposed).
    Exposed,
    /// [`Memory::private`](crate::Memory::private).
    Private,
    /// The device's send queue.
    SendRing,
    /// Its receive queue.
    RecvRing,
    /// Its completion queue.
    CompletionRing,
    /// The queue pair's counters, which the device reads from memory.
    QueuePairRecord,
    /// The completion queue's.
    CompletionRecord,
    /// The register that announces requests.
    Doorbell,
    /// The register that asks for a wake-up.
    ArmRegister,
}

impl Area {
    pub(super) const ALL: [Self; 9] = [
        Self::Exposed,
        Self::Private,
        Self::SendRing,
        Self::RecvRing,
        Self::CompletionRing,
        Self::QueuePairRecord,
        Self::CompletionRecord,
        Self::Doorbell,
        Self::ArmRegister,
    ];

    /// Makes a pointer of `start`, if it is aligned to 8 and this CPU can address `bytes` there.
    ///
    /// # Errors
    ///
    /// [`Invalid::Unreachable`], [`Invalid::Misaligned`] or [`Invalid::Null`].
    pub fn pointer(self, start: u64, bytes: u64) -> Result<NonNull<u8>, Invalid> {
        let end = start.checked_add(bytes).and_then(|end| usize::try_from(end).ok());
        require(end.is_some() && isize::try_from(bytes).is_ok(), Invalid::Unreachable(self))?;
        require(start.is_multiple_of(8), Invalid::Misaligned(self))?;
        NonNull::new(ptr::with_exposed_provenance_mut(start as usize)).ok_or(Invalid::Null(self))
    }
}

impl fmt::Display for Area {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Exposed => "the exposed memory",
            Self::Private => "the private memory",
            Self::SendRing => "the send queue",
            Self::RecvRing => "the receive queue",
            Self::CompletionRing => "the completion queue",
            Self::QueuePairRecord => "the queue pair's doorbell record",
            Self::CompletionRecord => "the completion queue's doorbell record",
            Self::Doorbell => "the doorbell register",
            Self::ArmRegister => "the arming register",
        })
    }
}
