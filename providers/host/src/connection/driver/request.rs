//! What a program asks of its queue pair, and what it hears back.

#![forbid(unsafe_code)]

use std::slice;

use immring_core::provider::{Atomic, Flags, Status};

use super::Span;
use crate::connection::transfer::Token;

/// One work request. It is signalled unless it is made [`quiet`](Self::quiet).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request<'a> {
    pub(super) operation: Operation<'a>,
    pub(super) flags: Flags,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Operation<'a> {
    /// A WRITE, or without a token a SEND.
    Give { from: Payload<'a>, to: Option<Token>, imm: Option<u32> },
    /// An atomic, or without one a READ.
    Fetch { atomic: Option<Atomic>, from: Token, into: Span<'a> },
}

/// The bytes of a SEND or WRITE.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Payload<'a> {
    /// Copied into the request as it is posted.
    Inline(&'a [u8]),
    /// Fetched by the device later, and joined in this order.
    Gather(&'a [Span<'a>]),
}

impl<'a> Request<'a> {
    /// A SEND, which fills the peer's oldest receive.
    pub fn send(from: Payload<'a>, imm: Option<u32>) -> Self {
        Self::new(Operation::Give { from, to: None, imm })
    }

    /// An RDMA WRITE to the start of `to`. With an immediate, it consumes the peer's oldest receive.
    pub fn write(from: Payload<'a>, to: Token, imm: Option<u32>) -> Self {
        Self::new(Operation::Give { from, to: Some(to), imm })
    }

    /// An RDMA READ from the start of `from`. An iWARP NIC takes the answer as a WRITE, so there the
    /// peer needs that right to `into`.
    pub fn read(from: Token, into: Span<'a>) -> Self {
        Self::new(Operation::Fetch { atomic: None, from, into })
    }

    /// An atomic on the first word of `at`. Its earlier value goes to the 8 bytes of `into`.
    pub fn atomic(operation: Atomic, at: Token, into: Span<'a>) -> Self {
        Self::new(Operation::Fetch { atomic: Some(operation), from: at, into })
    }

    /// Saves the device a completion. The request is then reported with the next that is signalled.
    /// The one that fills the send queue is signalled regardless.
    pub fn quiet(self) -> Self {
        Self { flags: self.flags - Flags::SIGNALLED, ..self }
    }

    /// Starts it only once every earlier READ and atomic has finished. A READ cannot be fenced.
    pub fn fenced(self) -> Self {
        Self { flags: self.flags | Flags::FENCE, ..self }
    }

    fn new(operation: Operation<'a>) -> Self {
        Self { operation, flags: Flags::SIGNALLED }
    }

    pub(super) fn spans(&self) -> &[Span<'a>] {
        match &self.operation {
            Operation::Give { from: Payload::Inline(_), .. } => &[],
            Operation::Give { from: Payload::Gather(spans), .. } => spans,
            Operation::Fetch { into, .. } => slice::from_ref(into),
        }
    }
}

/// Work that has succeeded. Each `tag` is the one that its request or receive was posted with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant documents its fields")]
pub enum Completion {
    /// A request has finished, and its memory can be used again. They finish in the order posted.
    Finished { tag: u64 },
    /// A SEND of `len` bytes has filled a receive.
    Received { tag: u64, len: usize, imm: Option<u32> },
    /// A WRITE with an immediate has been placed, and has consumed a receive without touching it.
    /// tcp and shm do not know its `len`.
    Written { tag: u64, len: Option<usize>, imm: u32 },
}

/// What the device said of the failure that ended a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Failure {
    /// Why the work failed.
    pub status: Status,
    /// The tag of the request that failed, if it was one.
    pub request: Option<u64>,
    /// The tag of the receive that failed, if it was one.
    pub receive: Option<u64>,
    /// The device's own code, which only its maker can explain.
    pub vendor_syndrome: Option<u32>,
}
