//! Why a description is refused.

#![forbid(unsafe_code)]

use super::{Area, VERSION};

/// Why a description was refused. Nothing that it names has been touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Invalid {
    #[error("these bytes are not a hand-over description")]
    Stranger,
    #[error("the description was written by a CPU of the other byte order")]
    ByteOrder,
    #[error("the description has version {0}, and this end reads version {VERSION}")]
    Version(u32),
    #[error("the description is of another provider's queues")]
    Provider,
    #[error("the description is cut short")]
    Truncated,
    #[error("the address of {0} is null")]
    Null(Area),
    #[error("the address of {0} is misaligned")]
    Misaligned(Area),
    #[error("this CPU cannot reach {0}: check the address translation")]
    Unreachable(Area),
    #[error("{0} overlaps {1}")]
    Overlap(Area, Area),
    #[error("the description's {0} is not a power of two")]
    NotPowerOfTwo(&'static str),
    #[error("the description's {0} is out of range, or at odds with another field")]
    OutOfRange(&'static str),
    #[error(
        "behind a cache that the device does not see, the notify mode must be imm and the memory aligned to 64 bytes"
    )]
    Incoherent,
}

pub(super) fn require(holds: bool, otherwise: Invalid) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(otherwise) }
}
