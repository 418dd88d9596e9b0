//! Bulk transfers: a READ, WRITE or atomic on memory that the peer has granted, with an
//! ordinary message behind it.
//!
//! [`Link::with_transfers`](crate::Link::with_transfers) enables them.

mod job;
mod queue;
mod token;
mod window;

pub(crate) use self::job::{Job, Stage};
pub(crate) use self::queue::Outcome;
pub use self::queue::Transfers;
pub use self::token::Token;
pub(crate) use self::window::Window;
use crate::provider::{Access, Atomic, Remote};
pub use crate::provider::{Direction, Page};

/// What a transfer does to the peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Operation {
    /// Copies local bytes to it.
    Write,
    /// Copies it to local bytes.
    Read,
    /// Changes one word, and copies its earlier value to 8 local bytes.
    Atomic(Atomic),
}

impl Operation {
    /// The right that the grant must give.
    #[inline(always)]
    fn needs(self) -> Access {
        match self {
            Self::Write => Access::REMOTE_WRITE,
            Self::Read => Access::REMOTE_READ,
            Self::Atomic(_) => Access::REMOTE_ATOMIC,
        }
    }
}

/// One operation between local registered memory and a range of a grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Transfer {
    /// What to do.
    pub operation: Operation,
    /// The first local byte, as the device addresses it.
    pub local_addr: u64,
    /// The local registration's key.
    pub local_key: u32,
    /// How many bytes. For an atomic, 8.
    pub len: u64,
    /// The peer's grant.
    pub token: Token,
    /// Where in the grant the range starts.
    pub offset: u64,
}

impl Transfer {
    /// The start of the peer's range, if the grant allows this transfer.
    #[inline(always)]
    pub(crate) fn locate(&self) -> Result<Remote, Refusal> {
        let needed = self.operation.needs();
        let remote = self.token.locate(self.offset, self.len, needed)?;
        let is_word = || self.len == 8 && (remote.addr | self.local_addr).is_multiple_of(8);
        if matches!(self.operation, Operation::Atomic(_)) && !is_word() {
            return Err(Refusal::Misaligned);
        }
        Ok(remote)
    }
}

/// Why a transfer was not started. Nothing was sent, and the channel goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Refusal {
    #[error("the range lies outside the grant")]
    OutsideGrant,
    #[error("the range lies outside the buffer")]
    OutsideBuffer,
    #[error("the grant does not allow this direction")]
    NotGranted,
    #[error("the buffer belongs to another channel")]
    ForeignBuffer,
    #[error("an atomic needs an 8-byte word at a multiple of 8")]
    Misaligned,
    #[error(
        "one of the two devices has no atomic operations (iWARP devices such as siw have none)"
    )]
    NoAtomics,
    #[error("the bytes are not a token")]
    MalformedToken,
    #[error("the lists of local pages and of remote offsets differ in length")]
    UnequalLists,
    #[error("two pages of a READ overlap in local memory")]
    OverlappingDestinations,
    #[error("the region is registered in another domain")]
    ForeignRegion,
    #[error("the memory is read-only")]
    ReadOnly,
    #[error("this device cannot register a dma-buf")]
    NoDmaBuf,
    #[error(
        "an iWARP NIC needs a READ's destination registered once more, and that failed: raise `ulimit -l`, or have fewer READs or scattered pages in flight"
    )]
    UnregisteredDestination,
}

/// Whether a link can carry transfers: [`Transfers`], or `()` for a link that leaves their code
/// and state out.
pub trait Bulk: sealed::Sealed {}

impl Bulk for () {}
impl Bulk for Transfers {}

mod sealed {
    use super::Transfers;

    pub trait Sealed {
        fn transfers(&mut self) -> Option<&mut Transfers>;
    }

    impl Sealed for () {
        #[inline(always)]
        fn transfers(&mut self) -> Option<&mut Transfers> {
            None
        }
    }

    impl Sealed for Transfers {
        #[inline(always)]
        fn transfers(&mut self) -> Option<&mut Transfers> {
            Some(self)
        }
    }
}
