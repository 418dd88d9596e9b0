//! How a transfer ends. Either way, the buffer comes back.

#![forbid(unsafe_code)]

use super::{Buffer, Transfer};
use crate::{Error, Result};

/// Tells a channel's transfers apart. Later ones compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TransferId(pub(super) u64);

/// A transfer whose buffer the device may be using.
#[derive(Debug)]
pub(crate) struct InFlight {
    pub(super) id: TransferId,
    pub(super) transfer: Transfer,
}

impl InFlight {
    pub(super) fn finish(self, result: Result<()>) -> Finished {
        let previous = self.transfer.previous().filter(|_| result.is_ok());
        Finished { id: self.id, buffer: self.transfer.buffer, result, previous }
    }
}

/// A transfer that has succeeded or failed.
#[derive(Debug)]
#[non_exhaustive]
#[must_use = "the transfer may have failed"]
pub struct Finished {
    /// What [`Channel::start`](crate::Channel::start) returned for it.
    pub id: TransferId,
    /// Its buffer. After a failed READ, part of it may have been overwritten.
    pub buffer: Buffer,
    /// Whether the peer's device carried it out.
    pub result: Result<()>,
    /// For an atomic that succeeded, the value that the word had before.
    pub previous: Option<u64>,
}

impl Finished {
    /// The buffer, if the transfer succeeded.
    ///
    /// # Errors
    ///
    /// Its [`result`](Self::result).
    pub fn into_result(self) -> Result<Buffer> {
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
    /// The transfer, to be started again or to give its buffer back.
    pub transfer: Transfer,
}

impl From<Rejected> for Error {
    fn from(rejected: Rejected) -> Self {
        rejected.error
    }
}
