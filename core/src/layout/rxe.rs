//! Queue entries of rxe, as `rdma_user_rxe.h` declares them.
//!
//! The kernel is the device, so numbers are in the CPU's byte order. Only the immediate is kept
//! as it travels. Opcodes, flags and statuses have the values of libibverbs.

use zerocopy::native_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The version of the driver's interface that these layouts describe.
pub const ABI_VERSION: u32 = 2;

/// The longest inline payload that the driver grants.
pub const MAX_INLINE: u32 = 512;

/// The most segments that the driver grants a request. They take the place of inline payload.
pub const MAX_GATHER: u32 = 32;

/// Where to map a ring from. Creating a completion queue returns one; creating a queue pair
/// returns two, the receive queue's first.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RingLocation {
    /// The offset in the command descriptor, which can be mapped once.
    pub offset: U64,
    /// The length in bytes.
    pub len: U32,
    /// Padding.
    pub reserved: U32,
}
assert_layout!(RingLocation, 16, offset @ 0, len @ 8);

/// The start of every ring. The slots follow it.
///
/// Both indices are stored masked and are equal when the ring is empty, so one slot stays unused.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub struct RingHeader {
    /// The base-2 logarithm of the distance between slots.
    pub log2_slot_size: U32,
    /// The number of slots, less one.
    pub index_mask: U32,
    /// Padding.
    pub before_producer: [u8; 120],
    /// The next slot to be filled.
    pub producer: U32,
    /// Padding.
    pub before_consumer: [u8; 124],
    /// The oldest slot in use.
    pub consumer: U32,
    /// Padding.
    pub before_slots: [u8; 124],
}
assert_layout!(RingHeader, 384, log2_slot_size @ 0, index_mask @ 4, producer @ 128, consumer @ 256);

/// A request. Its [`Segment`]s or inline bytes follow it.
///
/// The kernel keeps its working state here, so every field is written for every request.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub struct SendWqe {
    /// Comes back in the completion.
    pub id: U64,
    /// Zero.
    pub reserved: U32,
    /// One of [`opcode`].
    pub opcode: U32,
    /// Any of [`flag`].
    pub flags: U32,
    /// The immediate, as it travels.
    pub immediate: [u8; 4],
    /// The peer's address, from which a retry restores `iova`.
    pub remote_addr: U64,
    /// The bytes of [`RdmaOperands`] or [`AtomicOperands`].
    pub operands: [u8; 24],
    /// Zero: room for a datagram's address, then the kernel's status and state.
    pub before_iova: [u8; 96],
    /// The peer's address, as it goes on the wire.
    pub iova: U64,
    /// Zero: the kernel's packet numbers.
    pub after_iova: [u8; 24],
    /// The extent of the payload.
    pub transfer: Transfer,
}
assert_layout!(
    SendWqe, 208,
    id @ 0, opcode @ 12, flags @ 16, immediate @ 20, remote_addr @ 24, operands @ 32, iova @ 152,
    transfer @ 184,
);

/// The operands of a WRITE or READ.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RdmaOperands {
    /// The peer's key.
    pub remote_key: U32,
    /// Zero.
    pub reserved: [u8; 20],
}
assert_layout!(RdmaOperands, 24, remote_key @ 0);

/// The operands of an atomic operation.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AtomicOperands {
    /// The expected value, or the addend.
    pub compare_or_add: U64,
    /// The replacement.
    pub swap: U64,
    /// The peer's key.
    pub remote_key: U32,
    /// Zero.
    pub reserved: U32,
}
assert_layout!(AtomicOperands, 24, compare_or_add @ 0, swap @ 8, remote_key @ 16);

/// The extent of a payload, and the kernel's progress through it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Transfer {
    /// The total in bytes.
    pub len: U32,
    /// Starts as the total.
    pub remaining: U32,
    /// Starts as zero.
    pub current_segment: U32,
    /// How many segments follow.
    pub segments: U32,
    /// Starts as zero.
    pub segment_offset: U32,
    /// Zero.
    pub reserved: U32,
}
assert_layout!(
    Transfer, 24,
    len @ 0, remaining @ 4, current_segment @ 8, segments @ 12, segment_offset @ 16,
);

impl Transfer {
    /// A transfer that has not started.
    #[inline]
    pub const fn new(len: u32, segments: u32) -> Self {
        Self {
            len: U32::new(len),
            remaining: U32::new(len),
            current_segment: U32::ZERO,
            segments: U32::new(segments),
            segment_offset: U32::ZERO,
            reserved: U32::ZERO,
        }
    }
}

/// A span of registered memory.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub struct Segment {
    /// The first byte.
    pub addr: U64,
    /// The length in bytes.
    pub len: U32,
    /// The local key.
    pub key: U32,
}
assert_layout!(Segment, 16, addr @ 0, len @ 8, key @ 12);

/// A receive with one segment.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub struct RecvWqe {
    /// Comes back in the completion.
    pub id: U64,
    /// Zero.
    pub reserved: U64,
    /// The extent of the buffer.
    pub transfer: Transfer,
    /// The buffer.
    pub segment: Segment,
}
assert_layout!(RecvWqe, 56, id @ 0, transfer @ 16, segment @ 40);

/// A completion. After a failure only `id`, `status` and `queue` have a meaning.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub struct Cqe {
    /// The `id` of the request or receive.
    pub id: U64,
    /// One of [`status`].
    pub status: U32,
    /// One of [`completed`].
    pub opcode: U32,
    /// Unused by rxe.
    pub vendor_error: U32,
    /// How many bytes arrived.
    pub len: U32,
    /// The immediate, as it travelled.
    pub immediate: [u8; 4],
    /// The queue pair's number.
    pub queue: U32,
    /// The peer's number, flags and a datagram's origin.
    pub origin: [u8; 16],
}
assert_layout!(Cqe, 48, id @ 0, status @ 8, opcode @ 12, len @ 20, immediate @ 24, queue @ 28);

impl Cqe {
    /// Whether an immediate arrived, by the flags that follow the peer's number.
    #[inline]
    pub const fn has_immediate(&self) -> bool {
        const WITH_IMMEDIATE: u32 = 2;
        let [_, _, _, _, a, b, c, d, ..] = self.origin;
        u32::from_ne_bytes([a, b, c, d]) & WITH_IMMEDIATE != 0
    }
}

/// Values of [`SendWqe::opcode`].
#[allow(missing_docs, reason = "named after the operations")]
pub mod opcode {
    pub const WRITE: u32 = 0;
    pub const WRITE_WITH_IMMEDIATE: u32 = 1;
    pub const SEND: u32 = 2;
    pub const SEND_WITH_IMMEDIATE: u32 = 3;
    pub const READ: u32 = 4;
    pub const COMPARE_SWAP: u32 = 5;
    pub const FETCH_ADD: u32 = 6;
}

/// Bits of [`SendWqe::flags`].
pub mod flag {
    /// Wait for earlier READs and atomics.
    pub const FENCE: u32 = 1;
    /// Report success too.
    pub const SIGNALLED: u32 = 2;
    /// The payload follows in place of segments.
    pub const INLINE: u32 = 8;
}

/// Values of [`Cqe::opcode`].
#[allow(missing_docs, reason = "named after the operations")]
pub mod completed {
    pub const SEND: u32 = 0;
    pub const WRITE: u32 = 1;
    pub const READ: u32 = 2;
    pub const COMPARE_SWAP: u32 = 3;
    pub const FETCH_ADD: u32 = 4;
    pub const RECEIVE: u32 = 128;
    pub const RECEIVE_IMMEDIATE: u32 = 129;
}

/// Values of [`Cqe::status`].
#[allow(missing_docs, reason = "named after the variants of `Status`")]
pub mod status {
    pub const SUCCESS: u32 = 0;
    pub const LOCAL_LENGTH: u32 = 1;
    pub const LOCAL_OPERATION: u32 = 2;
    pub const LOCAL_PROTECTION: u32 = 4;
    pub const FLUSHED: u32 = 5;
    pub const BIND: u32 = 6;
    pub const BAD_RESPONSE: u32 = 7;
    pub const LOCAL_ACCESS: u32 = 8;
    pub const REMOTE_INVALID_REQUEST: u32 = 9;
    pub const REMOTE_ACCESS: u32 = 10;
    pub const REMOTE_OPERATION: u32 = 11;
    pub const RETRIES_EXHAUSTED: u32 = 12;
    pub const RECEIVER_NOT_READY: u32 = 13;
    pub const REMOTE_ABORTED: u32 = 16;
}
