//! The operands of a work request.

#![forbid(unsafe_code)]

use bitflags::bitflags;

/// A span of this end's registered memory, as the device addresses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Local {
    /// The first byte.
    pub addr: u64,
    /// The length in bytes.
    pub len: u32,
    /// The registration's local key.
    pub key: u32,
}

/// A place in the peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Remote {
    /// The first byte.
    pub addr: u64,
    /// The registration's remote key.
    pub key: u32,
}

impl Remote {
    /// The place `bytes` further on.
    #[inline]
    #[must_use]
    pub const fn offset(self, bytes: u64) -> Self {
        Self { addr: self.addr.wrapping_add(bytes), key: self.key }
    }
}

/// The payload of a SEND or WRITE.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Source<'a> {
    /// Bytes copied into the request as it is posted.
    Inline(&'a [u8]),
    /// Bytes that the device fetches later.
    Registered(Local),
}

/// Inline bytes that do not lie in one place: a head, a body, and zeros up to a multiple of 8.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Padded<'a> {
    /// The first bytes.
    pub head: [u8; 8],
    /// Those that follow.
    pub body: &'a [u8],
    /// The very last byte, for which the padding then makes room.
    pub trailer: Option<u8>,
}

impl Padded<'_> {
    /// How many bytes that is.
    #[inline(always)]
    pub const fn size(&self) -> usize {
        (self.head.len() + self.body.len() + self.trailer.is_some() as usize + 7) & !7
    }
}

/// One piece of a paged transfer: local registered memory, and its place in the peer's grant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
pub struct Page {
    /// The first local byte, as the device addresses it.
    pub local_addr: u64,
    /// Where in the grant it starts.
    pub offset: u64,
    /// The local registration's key.
    pub local_key: u32,
    /// The length in bytes.
    pub len: u32,
}

impl Page {
    /// Its local memory.
    #[inline(always)]
    pub const fn local(&self) -> Local {
        Local { addr: self.local_addr, len: self.len, key: self.local_key }
    }
}

/// Which way pages move.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Direction {
    /// To the peer's memory.
    Write,
    /// From the peer's memory.
    Read,
}

/// The 32 bits that travel with a WRITE or SEND: a number, big-endian on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Imm(u32);

impl Imm {
    /// The immediate that stands for `value`.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value)
    }

    /// The number.
    #[inline]
    pub const fn value(self) -> u32 {
        self.0
    }

    /// Reads the bytes of a completion.
    #[inline]
    pub const fn from_wire(bytes: [u8; 4]) -> Self {
        Self(u32::from_be_bytes(bytes))
    }

    /// The bytes for a work request.
    #[inline]
    pub const fn to_wire(self) -> [u8; 4] {
        self.0.to_be_bytes()
    }
}

/// An atomic operation on a 64-bit word of the peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Atomic {
    /// Adds to the word, wrapping.
    FetchAdd(u64),
    /// Replaces the word if it has the expected value.
    CompareSwap {
        /// The value that the word must have.
        expected: u64,
        /// Its replacement.
        new: u64,
    },
}

/// How a request is executed and reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Flags(u8);

bitflags! {
    impl Flags: u8 {
        /// Report a completion, which also finishes every earlier request.
        const SIGNALLED = 0x08;
        /// Start only once every earlier READ and atomic has finished.
        const FENCE = 0x80;
    }
}

/// What a registration lets devices do. The local device may always read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Access(u8);

bitflags! {
    impl Access: u8 {
        /// The local device may write: receives, and the results of READs and atomics.
        const LOCAL_WRITE = 1;
        /// The peer may WRITE.
        const REMOTE_WRITE = 2;
        /// The peer may READ.
        const REMOTE_READ = 4;
        /// The peer may apply atomics.
        const REMOTE_ATOMIC = 8;
    }
}
