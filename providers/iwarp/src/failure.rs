//! How a connection ends, and what a Terminate says about it.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "each message documents its variant")]

use core::fmt;

use immring_core::provider::{Access, Status};

use crate::keys::Denied;

/// Why a connection has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Failure {
    #[error("the peer closed the connection")]
    Closed,
    #[error(transparent)]
    Opening(#[from] Mismatch),
    #[error("the peer broke iWARP's rules: {0}")]
    Breach(#[from] Breach),
    #[error("the peer ended the connection with {0}")]
    Terminated(Terminate),
    #[error("a request or receive names memory that it cannot use: {0}")]
    Local(Denied),
    #[error("a READ or an atomic was posted, and the peer takes none")]
    NoReads,
}

/// Why the MPA request and reply did not open a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Mismatch {
    #[error("the peer does not speak iWARP: its first bytes are not MPA")]
    Stranger,
    #[error("the peer's MPA private data has an impossible length")]
    PrivateData,
    #[error("the peer speaks MPA revision {0}, and this end 1 and 2")]
    Revision(u8),
    #[error("the peer wants MPA markers, which this end does not send")]
    Markers,
    #[error("CRCs were asked for, and this end has no buffer to check them in")]
    Crc,
    #[error("the peer wants more READs in flight than it was offered")]
    ReadDepth,
    #[error("the peer rejected the connection")]
    Rejected,
}

/// The rule that a peer broke. Each is answered with a Terminate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Breach {
    #[error("a frame has a wrong CRC")]
    Crc,
    #[error("a frame is too short or too long for its kind")]
    FrameLength,
    #[error("a segment has an unknown DDP version")]
    DdpVersion { tagged: bool },
    #[error("a message has an unknown RDMAP version")]
    RdmapVersion,
    #[error("a message has an unknown or misplaced opcode")]
    Opcode,
    #[error("a message names the wrong queue")]
    Queue,
    #[error("a message number is out of sequence")]
    MessageNumber,
    #[error("a segment has the wrong offset in its message")]
    Offset,
    #[error("it sent a message that no receive was posted for")]
    NoReceive,
    #[error("a message is longer than its receive")]
    TooLong,
    #[error("a WRITE was refused: {0}")]
    Write(Denied),
    #[error("a READ or an atomic was refused: {0}")]
    Read(Denied),
    #[error("an atomic is not aligned to 8 bytes")]
    Misaligned,
    #[error("it has too many READs and atomics in flight")]
    TooManyReads,
    #[error("a response does not match the oldest request")]
    Response,
}

/// The reason in a Terminate message, as RFC 5040 numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Terminate {
    /// 0 for RDMAP, 1 for DDP, 2 for MPA.
    pub layer: u8,
    /// The type of error, within the layer.
    pub kind: u8,
    /// The error, within the type.
    pub code: u8,
}

const LOCAL: (u8, u8) = (0, 0);
const PROTECTION: (u8, u8) = (0, 1);
const OPERATION: (u8, u8) = (0, 2);
const TAGGED: (u8, u8) = (1, 1);
const UNTAGGED: (u8, u8) = (1, 2);
const MPA: (u8, u8) = (2, 0);

impl Failure {
    /// What a completion says of it.
    pub fn status(self) -> Status {
        match self {
            Self::Closed => Status::Flushed,
            Self::Breach(Breach::Write(_) | Breach::Read(_)) => Status::LocalAccess,
            Self::Breach(Breach::TooLong) => Status::LocalLength,
            Self::Opening(_) | Self::Breach(_) => Status::BadResponse,
            Self::Terminated(terminate) => terminate.status(),
            Self::Local(_) => Status::LocalProtection,
            Self::NoReads => Status::LocalOperation,
        }
    }

    /// Blames whichever end wanted this access.
    pub(crate) fn denied(access: Access, why: Denied) -> Self {
        match access {
            Access::REMOTE_WRITE => Breach::Write(why).into(),
            Access::REMOTE_READ | Access::REMOTE_ATOMIC => Breach::Read(why).into(),
            _ => Self::Local(why),
        }
    }

    /// What the peer is to be told.
    pub(crate) fn terminate(self) -> Option<Terminate> {
        let ((layer, kind), code) = match self {
            Self::Opening(Mismatch::ReadDepth) => (MPA, 6),
            Self::Closed | Self::Opening(_) | Self::Terminated(_) => return None,
            Self::Local(_) | Self::NoReads => (LOCAL, 0),
            Self::Breach(breach) => match breach {
                Breach::Crc => (MPA, 2),
                Breach::Write(Denied::Key) => (TAGGED, 0),
                Breach::Write(Denied::Bounds) => (TAGGED, 1),
                Breach::DdpVersion { tagged: true } => (TAGGED, 4),
                Breach::Queue => (UNTAGGED, 1),
                Breach::NoReceive | Breach::TooManyReads => (UNTAGGED, 2),
                Breach::MessageNumber => (UNTAGGED, 3),
                Breach::Offset => (UNTAGGED, 4),
                Breach::TooLong => (UNTAGGED, 5),
                Breach::DdpVersion { tagged: false } => (UNTAGGED, 6),
                Breach::Read(Denied::Key) => (PROTECTION, 0),
                Breach::Read(Denied::Bounds) => (PROTECTION, 1),
                Breach::Read(Denied::Rights) | Breach::Write(Denied::Rights) => (PROTECTION, 2),
                Breach::RdmapVersion => (OPERATION, 5),
                Breach::Opcode => (OPERATION, 6),
                Breach::FrameLength | Breach::Misaligned | Breach::Response => (OPERATION, 7),
            },
        };
        Some(Terminate { layer, kind, code })
    }
}

impl Terminate {
    fn status(self) -> Status {
        match ((self.layer, self.kind), self.code) {
            (PROTECTION, _) | (TAGGED, 0..=3) => Status::RemoteAccess,
            (UNTAGGED, 2) => Status::ReceiverNotReady,
            (OPERATION | TAGGED | UNTAGGED, _) => Status::RemoteInvalidRequest,
            _ => Status::RemoteAborted,
        }
    }
}

impl fmt::Display for Terminate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { layer, kind, code } = self;
        write!(f, "a Terminate (layer {layer}, type {kind}, code {code}): {}", self.status())
    }
}
