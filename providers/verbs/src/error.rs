//! What can go wrong in set-up.

#![forbid(unsafe_code)]

use std::io;

use rdma_core_sys::LoadError;

/// The result of a set-up call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a device, an object or a connection could not be set up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error(transparent)]
    Library(#[from] LoadError),
    #[error(
        "this machine has no RDMA device: load the NIC's driver and install ibverbs-providers, or \
         add a software device with `rdma link add rxe0 type rxe netdev INTERFACE`"
    )]
    NoDevice,
    #[error("there is no RDMA device named {name}: choose among {}", available.join(", "))]
    UnknownDevice { name: String, available: Vec<String> },
    #[error("{device} allows at most {limit} {what}, but {wanted} are needed: ask for fewer")]
    DeviceLimit { device: String, what: &'static str, wanted: u64, limit: u64 },
    #[error("cannot use {device}: {reason}")]
    Unsupported { device: String, reason: String },
    #[error(
        "cannot lock {needed} more bytes for RDMA: the locked-memory limit is {limit} bytes, and \
         {pinned} are in use; raise it with `ulimit -l`, memlock in /etc/security/limits.conf or \
         systemd's LimitMEMLOCK=, or use smaller rings"
    )]
    LockedMemory { needed: u64, limit: u64, pinned: u64, source: io::Error },
    #[error("RDMA objects do not survive a fork: create new ones in the child")]
    Forked,
    #[error("cannot {action}")]
    Os { action: &'static str, source: io::Error },
}

impl Error {
    /// A failed system or library call. `action` completes the words "cannot ...".
    pub fn os(action: &'static str, source: io::Error) -> Self {
        Self::Os { action, source }
    }

    /// The same, with the cause taken from `errno`.
    pub fn last_os(action: &'static str) -> Self {
        Self::os(action, io::Error::last_os_error())
    }

    /// The same for a call that pins about `needed` bytes, which blames the locked-memory limit
    /// if that explains the failure.
    pub fn pinning(action: &'static str, needed: usize, source: io::Error) -> Self {
        crate::region::explain_pinning(action, needed, source)
    }

    /// The `errno` behind this error, if there is one.
    pub fn raw_os_error(&self) -> Option<i32> {
        match self {
            Self::Os { source, .. } | Self::LockedMemory { source, .. } => source.raw_os_error(),
            _ => None,
        }
    }
}
