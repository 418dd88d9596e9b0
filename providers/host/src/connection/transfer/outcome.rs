//! How a transfer ends. Either way, the memory comes back.

#![forbid(unsafe_code)]

use super::request::Lent;
use super::{Buffer, Slice, Transfer};
use crate::{Error, Result};

/// Tells a channel's transfers apart. Later ones compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TransferId(pub(super) u64);

/// A transfer that has succeeded or failed.
#[derive(Debug)]
#[non_exhaustive]
#[must_use = "the transfer may have failed"]
pub struct Finished {
    /// What [`Channel::start`](crate::Channel::start) returned for it.
    pub id: TransferId,
    /// Its buffer, or an empty one if it had slices. After a failed READ, part of the memory may
    /// have been overwritten.
    pub buffer: Buffer,
    /// Its slices, in their order.
    pub slices: Vec<Slice>,
    /// Whether the peer's device carried it out.
    pub result: Result<()>,
    /// For an atomic that succeeded, the value that the word had before.
    pub previous: Option<u64>,
}

impl Finished {
    #[inline(always)]
    pub(super) fn new(id: TransferId, lent: Lent, result: Result<()>) -> Self {
        let previous = lent.previous().filter(|_| result.is_ok());
        let (buffer, slices) = lent.into_memory();
        Self { id, buffer, slices, result, previous }
    }

    /// For a transfer whose end cannot be awaited. Its memory stays with the channel.
    #[cfg(feature = "tokio")]
    pub(crate) fn without_memory(id: TransferId, error: Error) -> Self {
        Self { id, buffer: Buffer::NONE, slices: Vec::new(), result: Err(error), previous: None }
    }

    /// The slices, if the transfer succeeded. Otherwise they go back to their region.
    ///
    /// # Errors
    ///
    /// Its [`result`](Self::result).
    #[inline]
    pub fn into_slices(self) -> Result<Vec<Slice>> {
        self.result.map(|()| self.slices)
    }

    /// The buffer, if the transfer succeeded.
    ///
    /// # Errors
    ///
    /// Its [`result`](Self::result).
    #[inline]
    pub fn into_result(self) -> Result<Buffer> {
        // Dropping even an empty list is a call.
        if self.slices.capacity() == 0 {
            std::mem::forget(self.slices);
        }
        self.result.map(|()| self.buffer)
    }
}

/// A transfer that was not started.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Rejected {
    /// Why not.
    pub error: Error,
    /// The transfer, to be started again or to give its memory back.
    pub transfer: Transfer,
}

impl From<Rejected> for Error {
    fn from(rejected: Rejected) -> Self {
        rejected.error
    }
}
