//! Describing a transfer.

#![forbid(unsafe_code)]

use std::ops::{Range, RangeBounds};

use immring_core::provider::Atomic;
use immring_core::transfer::{self as core, Operation};

use super::buffer::resolve;
use super::{Buffer, Refusal, Rejected, Token, TransferId};

const WORD: usize = size_of::<u64>();

/// One operation between a [`Buffer`] and memory that the peer has granted.
///
/// By default it covers the whole buffer, or for an atomic its first 8 bytes, and starts at the
/// beginning of the grant. It is checked when it is [started](crate::Channel::start).
#[derive(Debug)]
#[must_use = "a transfer does nothing until it is started"]
pub struct Transfer {
    pub(super) buffer: Buffer,
    operation: Operation,
    range: Result<Range<usize>, Refusal>,
    token: Token,
    offset: u64,
}

impl Transfer {
    /// Copies the buffer to the peer's memory.
    pub fn write(from: Buffer, to: Token) -> Self {
        Self::new(Operation::Write, from, to)
    }

    /// Copies the peer's memory to the buffer.
    pub fn read(from: Token, into: Buffer) -> Self {
        Self::new(Operation::Read, into, from)
    }

    /// Adds to a 64-bit word of the peer's, wrapping. Its
    /// [earlier value](super::Finished::previous) lands in the buffer.
    pub fn fetch_add(word: Token, add: u64, into: Buffer) -> Self {
        Self::new(Operation::Atomic(Atomic::FetchAdd(add)), into, word).range(..WORD)
    }

    /// Sets a 64-bit word of the peer's to `new` if it is `expected`. Its
    /// [earlier value](super::Finished::previous) lands in the buffer.
    pub fn compare_swap(word: Token, expected: u64, new: u64, into: Buffer) -> Self {
        Self::new(Operation::Atomic(Atomic::CompareSwap { expected, new }), into, word)
            .range(..WORD)
    }

    /// Uses only this part of the buffer.
    pub fn range(self, range: impl RangeBounds<usize>) -> Self {
        Self { range: resolve(range, self.buffer.len()), ..self }
    }

    /// Starts this many bytes into the grant.
    pub fn offset(self, offset: u64) -> Self {
        Self { offset, ..self }
    }

    /// Gives the buffer back.
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }

    /// Gives the transfer back if `start` fails, and so has not taken it.
    #[inline]
    pub(crate) fn offer(
        self,
        start: impl FnOnce(&mut Option<Self>) -> crate::Result<TransferId>,
    ) -> Result<TransferId, Rejected> {
        let mut offered = Some(self);
        start(&mut offered)
            .map_err(|error| Rejected { error, transfer: offered.expect("not taken") })
    }

    fn new(operation: Operation, buffer: Buffer, token: Token) -> Self {
        Self { range: Ok(0..buffer.len()), buffer, operation, token, offset: 0 }
    }

    pub(super) fn describe(&self) -> Result<core::Transfer, Refusal> {
        let (range, registration) = (self.range.clone()?, self.buffer.registration());
        Ok(core::Transfer {
            operation: self.operation,
            local_addr: registration.remote().offset(range.start as u64).addr,
            local_key: registration.keys.local,
            len: range.len() as u64,
            token: self.token,
            offset: self.offset,
        })
    }

    /// What an atomic has stored, once it has succeeded.
    pub(super) fn previous(&self) -> Option<u64> {
        let range =
            self.range.clone().ok().filter(|_| matches!(self.operation, Operation::Atomic(_)))?;
        self.buffer[range].try_into().ok().map(u64::from_ne_bytes)
    }
}
