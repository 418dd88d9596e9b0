//! Queue entries of siw, as `siw-abi.h` declares them.
//!
//! The kernel is the device, so numbers are in the CPU's byte order. The rings share no indices:
//! an entry belongs to its consumer while it has [`flag::VALID`].

use zerocopy::native_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The version of the driver's interface that these layouts describe.
pub const ABI_VERSION: u32 = 1;

/// The longest inline payload.
pub const MAX_INLINE: u32 = 80;

/// The segments that a request has room for.
pub const MAX_GATHER: u32 = 6;

/// The driver's response to creating a completion queue.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CreatedCq {
    /// A name for the kernel's log.
    pub id: U32,
    /// The number of entries.
    pub slots: U32,
    /// The ring's offset in the command descriptor.
    pub offset: U64,
}
assert_layout!(CreatedCq, 16, slots @ 4, offset @ 8);

/// The driver's response to creating a queue pair.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CreatedQp {
    /// The queue pair's number.
    pub id: U32,
    /// The number of entries in the send queue.
    pub send_slots: U32,
    /// The number of entries in the receive queue.
    pub recv_slots: U32,
    /// Padding.
    pub reserved: U32,
    /// The send ring's offset in the command descriptor.
    pub send_offset: U64,
    /// The receive ring's offset.
    pub recv_offset: U64,
}
assert_layout!(CreatedQp, 32, send_slots @ 4, recv_slots @ 8, send_offset @ 16, recv_offset @ 24);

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

/// A request. The kernel clears `flags` when it fetches the entry, long before it completes.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub struct SendWqe {
    /// Comes back in the completion.
    pub id: U64,
    /// Any of [`flag`]. Stored last.
    pub flags: U16,
    /// How many segments are in use.
    pub segments: u8,
    /// One of [`opcode`].
    pub opcode: u8,
    /// The peer's key.
    pub remote_key: U32,
    /// The peer's address.
    pub remote_addr: U64,
    /// The first segment. An inline request uses only its length.
    pub segment: Segment,
    /// Inline bytes, or five more segments.
    pub inline: [u8; MAX_INLINE as usize],
}
assert_layout!(
    SendWqe, 120,
    id @ 0, flags @ 8, segments @ 10, opcode @ 11, remote_key @ 12, remote_addr @ 16, segment @ 24,
    inline @ 40,
);

/// A receive.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub struct RecvWqe {
    /// Comes back in the completion.
    pub id: U64,
    /// Exactly [`flag::VALID`]. Stored last.
    pub flags: U16,
    /// How many segments are in use.
    pub segments: u8,
    /// Ignored.
    pub reserved: [u8; 5],
    /// The first segment.
    pub segment: Segment,
    /// The other five.
    pub more: [Segment; 5],
}
assert_layout!(RecvWqe, 112, id @ 0, flags @ 8, segments @ 10, segment @ 16);

/// A completion.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub struct Cqe {
    /// The `id` of the request or receive.
    pub id: U64,
    /// Has [`flag::VALID`] until the reader zeroes it.
    pub flags: u8,
    /// One of [`opcode`].
    pub opcode: u8,
    /// One of [`status`].
    pub status: U16,
    /// How many bytes arrived.
    pub len: U32,
    /// Zero.
    pub reserved: U64,
    /// The queue pair's number.
    pub queue: U64,
}
assert_layout!(Cqe, 32, id @ 0, flags @ 8, opcode @ 9, status @ 10, len @ 12, queue @ 24);

/// Follows the last [`Cqe`] of a ring.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub struct CqControl {
    /// [`CqControl::ARMED`], until the kernel sends a wake-up and zeroes it.
    pub notify: U32,
    /// Padding.
    pub reserved: U32,
}
assert_layout!(CqControl, 8, notify @ 0);

impl CqControl {
    /// Asks for a wake-up at the next completion of any kind.
    pub const ARMED: u32 = 3;
}

/// Values of [`SendWqe::opcode`] and [`Cqe::opcode`].
#[allow(missing_docs, reason = "named after the operations")]
pub mod opcode {
    pub const WRITE: u8 = 0;
    pub const READ: u8 = 1;
    pub const SEND: u8 = 3;
    pub const RECEIVE: u8 = 8;
}

/// Bits of every entry's `flags`.
pub mod flag {
    /// The entry is filled and awaits its consumer.
    pub const VALID: u16 = 1;
    /// The payload is in the entry.
    pub const INLINE: u16 = 2;
    /// Report success too.
    pub const SIGNALLED: u16 = 4;
    /// Wait for earlier READs. A READ cannot have it.
    pub const FENCE: u16 = 16;
}

/// Values of [`Cqe::status`], which are not those of libibverbs.
#[allow(missing_docs, reason = "named after the variants of `Status`")]
pub mod status {
    pub const SUCCESS: u16 = 0;
    pub const LOCAL_LENGTH: u16 = 1;
    pub const LOCAL_PROTECTION: u16 = 2;
    pub const LOCAL_OPERATION: u16 = 3;
    pub const FLUSHED: u16 = 4;
    pub const BAD_RESPONSE: u16 = 5;
    pub const LOCAL_ACCESS: u16 = 6;
    pub const REMOTE_ACCESS: u16 = 7;
    pub const REMOTE_INVALID_REQUEST: u16 = 8;
}
