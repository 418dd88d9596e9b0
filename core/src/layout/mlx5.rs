//! Queue entries of mlx5. Every field is big-endian.
//!
//! A send entry (WQE) is a run of 16-byte segments, padded to whole 64-byte blocks. It starts
//! with a [`Control`] segment. A receive entry is one [`Data`] segment.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The unit in which [`Control::segments`] counts.
pub const SEGMENT_BYTES: usize = 16;
/// The unit in which the send ring and its counter count (a WQEBB).
pub const BLOCK_BYTES: usize = 64;
/// The most that the six bits of [`Control::segments`] can say.
pub const MAX_SEGMENTS: usize = 63;
/// The most [`Data`] segments that the driver grants a request.
pub const MAX_GATHER: u32 = 30;
/// Where in a failure's [`Cqe`] the vendor's syndrome is: the byte before [`CqeTail::syndrome`].
pub const VENDOR_SYNDROME_OFFSET: usize = 54;
/// Set in the length word that precedes inline payload.
pub const INLINE: u32 = 1 << 31;
/// Where the arming register lies in a doorbell page (UAR).
pub const ARM_REGISTER_OFFSET: usize = 0x20;

/// Values of [`Control::opcode`].
#[allow(missing_docs, reason = "the names are those of the operations")]
pub mod opcode {
    pub const WRITE: u8 = 0x08;
    pub const WRITE_WITH_IMM: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_WITH_IMM: u8 = 0x0b;
    pub const READ: u8 = 0x10;
    pub const COMPARE_SWAP: u8 = 0x11;
    pub const FETCH_ADD: u8 = 0x12;
}

/// Bits of [`Control::flags`].
pub mod flag {
    /// Write a completion.
    pub const SIGNALLED: u8 = 0x08;
    /// Wait for earlier READs and atomics.
    pub const FENCE: u8 = 0x80;
}

/// Values of the top four bits of [`CqeTail::kind_and_owner`].
pub mod kind {
    /// A request finished.
    pub const FINISHED: u8 = 0;
    /// A WRITE with an immediate arrived.
    pub const WRITE_WITH_IMM: u8 = 1;
    /// A SEND arrived.
    pub const SEND: u8 = 2;
    /// A SEND with an immediate arrived.
    pub const SEND_WITH_IMM: u8 = 3;
    /// A SEND that invalidates a key arrived.
    pub const SEND_WITH_INVALIDATE: u8 = 4;
    /// A request failed.
    pub const REQUEST_FAILED: u8 = 13;
    /// A receive failed.
    pub const RECEIVE_FAILED: u8 = 14;
    /// The device has never written this entry.
    pub const UNWRITTEN: u8 = 15;
}

/// Values of [`CqeTail::syndrome`].
#[allow(missing_docs, reason = "the names are those of `Status`")]
pub mod syndrome {
    pub const LOCAL_LENGTH: u8 = 0x01;
    pub const LOCAL_OPERATION: u8 = 0x02;
    pub const LOCAL_PROTECTION: u8 = 0x04;
    pub const FLUSHED: u8 = 0x05;
    pub const BIND: u8 = 0x06;
    pub const BAD_RESPONSE: u8 = 0x10;
    pub const LOCAL_ACCESS: u8 = 0x11;
    pub const REMOTE_INVALID_REQUEST: u8 = 0x12;
    pub const REMOTE_ACCESS: u8 = 0x13;
    pub const REMOTE_OPERATION: u8 = 0x14;
    pub const RETRIES_EXHAUSTED: u8 = 0x15;
    pub const RECEIVER_NOT_READY: u8 = 0x16;
    pub const REMOTE_ABORTED: u8 = 0x22;
}

/// The segment that starts every send entry. Its first eight bytes are also the doorbell.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Control {
    /// The 16-bit counter of the entry's first block, shifted left by 8, and its [`opcode`].
    pub opcode: U32,
    /// The queue pair's number, shifted left by 8, and the entry's length in segments (`ds`).
    pub segments: U32,
    /// Zero.
    pub reserved: [u8; 3],
    /// See [`flag`].
    pub flags: u8,
    /// The immediate, or zero.
    pub imm: U32,
}
assert_layout!(Control, 16, opcode @ 0, segments @ 4, flags @ 11, imm @ 12);

/// The peer's memory in a WRITE, READ or atomic.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RemoteAddress {
    /// The first byte.
    pub addr: U64,
    /// The remote key.
    pub key: U32,
    /// Zero.
    pub reserved: U32,
}
assert_layout!(RemoteAddress, 16, addr @ 0, key @ 8);

/// The operands of an atomic.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Operands {
    /// The replacement, or the addend.
    pub swap_or_add: U64,
    /// The expected value. Fetch-and-add ignores it.
    pub compare: U64,
}
assert_layout!(Operands, 16, swap_or_add @ 0, compare @ 8);

/// A span of local registered memory.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Data {
    /// The length in bytes. An empty span gets no segment at all.
    pub len: U32,
    /// The local key.
    pub key: U32,
    /// The first byte.
    pub addr: U64,
}
assert_layout!(Data, 16, len @ 0, key @ 4, addr @ 8);

/// A completion. In a ring of 128-byte entries, it is the second half of each.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Cqe {
    /// Scattered payload and fields of other transports.
    pub unused: [u8; 36],
    /// The immediate that arrived.
    pub imm: U32,
    /// A field of other transports.
    pub reserved: U32,
    /// The bytes that arrived.
    pub len: U32,
    /// What every kind of completion has.
    pub tail: CqeTail,
}
assert_layout!(Cqe, 64, imm @ 36, len @ 44, tail @ 48);

/// The last 16 bytes of a [`Cqe`].
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct CqeTail {
    /// A timestamp, or the vendor's details of a failure.
    pub unused: [u8; 7],
    /// Why the work failed: see [`syndrome`].
    pub syndrome: u8,
    /// The request's opcode in the top byte, and the queue pair's number.
    pub queue: U32,
    /// The counter of the request's first block, or of the receive.
    pub counter: U16,
    /// Unused.
    pub signature: u8,
    /// From the top: four bits of [`kind`], two of format, solicited, and the owner bit. The
    /// format is zero unless payload was scattered into the entry or entries were compressed.
    pub kind_and_owner: u8,
}
assert_layout!(CqeTail, 16, syndrome @ 7, queue @ 8, counter @ 12, kind_and_owner @ 15);

/// A queue pair's doorbell record, in ordinary memory.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct QueuePairRecord {
    /// Receives posted, modulo 2^16.
    pub recv: U32,
    /// Send blocks posted, modulo 2^16.
    pub send: U32,
}
assert_layout!(QueuePairRecord, 8, recv @ 0, send @ 4);

/// A completion queue's doorbell record, in ordinary memory.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct CompletionRecord {
    /// Completions taken, modulo 2^24.
    pub consumed: U32,
    /// A copy of the last [`Arm::request`].
    pub arm: U32,
}
assert_layout!(CompletionRecord, 8, consumed @ 0, arm @ 4);

/// The doorbell that asks for a completion event.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Arm {
    /// Events received modulo 4, shifted left by 28, and completions taken modulo 2^24.
    pub request: U32,
    /// The completion queue's number.
    pub queue: U32,
}
assert_layout!(Arm, 8, request @ 0, queue @ 4);
