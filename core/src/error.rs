//! What can go wrong on a link, and while setting one up.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "each message documents its variant")]

use crate::params::{Notify, Service};
use crate::provider::{Fault, Status};
use crate::transfer::Refusal;

/// Why an operation on a link did not happen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Error {
    #[error("the operation has to wait for the peer or the device")]
    WouldBlock,
    #[error("the message is longer than the {max} bytes that this channel carries")]
    TooLarge { max: u32 },
    #[error("a reservation is still open: commit or drop it first")]
    Reserved,
    #[error("this end has finished sending")]
    Shutdown,
    #[error("the peer's messages have not all been read and dropped")]
    Unread,
    #[error("the transfer was refused: {0}")]
    Refused(Refusal),
    #[error("the connection failed: {0}")]
    Device(Status),
    #[error("the device could not be reached: {0}")]
    Provider(Fault),
    #[error("the peer broke the protocol: {0}")]
    Protocol(Violation),
    #[error("the peer disconnected without closing the channel")]
    Disconnected,
    #[error("the peer's device did not answer within the peer timeout")]
    PeerTimeout,
    #[error("this end stopped the channel")]
    Stopped,
    #[error("the transfer was cancelled before it began")]
    Cancelled,
    #[error(
        "a completion of queue pair {queue:#x} came to another's link, and is lost: share a completion queue through a demultiplexer"
    )]
    Stray { queue: u32 },
}

impl Error {
    /// An ended link that reported `WouldBlock` or `Unread` would be retried for ever.
    pub(crate) const fn made_fatal(self) -> Self {
        if self.is_fatal() { self } else { Self::Stopped }
    }

    /// Whether the link has ended. What was delivered before can still be read.
    pub const fn is_fatal(self) -> bool {
        !matches!(
            self,
            Self::WouldBlock
                | Self::TooLarge { .. }
                | Self::Reserved
                | Self::Shutdown
                | Self::Unread
                | Self::Refused(_)
                | Self::Cancelled
        )
    }
}

/// The rule that a peer broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Violation {
    #[error("it returned credits that it was never given")]
    CreditsReturned,
    #[error("it sent without a credit")]
    CreditsExceeded,
    #[error("it returned ring space that was never used")]
    BytesReturned,
    #[error("it announced more than the ring has room for, or part of a record")]
    BytesWritten,
    #[error("a record has an impossible length")]
    RecordLength,
    #[error("a control message is malformed")]
    Control,
    #[error("it announced data in a way that was not agreed")]
    WrongMode,
    #[error("it sent data or a second FIN after its FIN")]
    AfterFin,
    #[error("it acknowledged a FIN that was not outstanding")]
    StrayFinAck,
}

/// Why a link could not be set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum SetupError {
    #[error("the ring size must be a power of two from 256 bytes to 1 GiB")]
    RingSize,
    #[error("with this ring size, the largest message can be at most {max} bytes")]
    MaxMessage { max: u32 },
    #[error("the number of receives must be from 3 to {max}")]
    Receives { max: u32 },
    #[error("the send queue depth must be from {min} to {max}")]
    SendDepth { min: u32, max: u32 },
    #[error("the signalling interval must be from 1 to {max}, half the send queue depth")]
    SignalInterval { max: u32 },
    #[error("the memory is too short, or not aligned to 8 bytes")]
    Memory,
    #[error(
        "notify mode imm needs immediates, which this device lacks (iWARP has none): use auto or send"
    )]
    NoImmediates,
    #[error(
        "this device may place a marker ahead of its data, so polling is unsafe: use another notify mode"
    )]
    UnorderedWrites,
    #[error("the peer is not immring: its first message is not a HELLO")]
    Stranger,
    #[error("the peer's HELLO is cut short or has impossible sizes")]
    MalformedHello,
    #[error("no common wire version: the peer speaks {lowest} to {highest}, this end speaks 1")]
    NoCommonVersion { lowest: u8, highest: u8 },
    #[error(
        "no common notify mode: this end has {ours}, which the peer does not offer; set both ends alike"
    )]
    NoCommonMode { ours: Notify },
    #[error("this end is {ours}, and the peer is not its counterpart")]
    WrongService { ours: Service },
    #[error("values are {ours} bytes long at this end, but {theirs} at the peer")]
    ValueSize { ours: u32, theirs: u32 },
    #[error(transparent)]
    Link(#[from] Error),
    #[error(
        "behind a cache that the device does not see, the notify mode must be imm and the memory aligned to 64 bytes"
    )]
    Incoherent,
}
