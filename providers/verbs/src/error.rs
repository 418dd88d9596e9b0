//! What can go wrong in set-up.

#![forbid(unsafe_code)]

use std::io;
use std::net::{IpAddr, SocketAddr};

use rdma_core_sys::LoadError;

use crate::{FrameError, Limit};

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
    #[non_exhaustive]
    UnknownDevice { name: String, available: Vec<String> },
    #[error("{device} allows at most {limit} {what}, but {wanted} are needed: ask for fewer")]
    #[non_exhaustive]
    DeviceLimit { device: String, what: &'static str, wanted: u64, limit: u64 },
    #[error("cannot use {device}: {reason}")]
    #[non_exhaustive]
    Unsupported { device: String, reason: String },
    #[error(
        "cannot lock {needed} more bytes for RDMA: the locked-memory limit is {limit} bytes, and \
         {pinned} are in use; raise it with `ulimit -l`, memlock in /etc/security/limits.conf or \
         systemd's LimitMEMLOCK=, or use smaller rings"
    )]
    #[non_exhaustive]
    LockedMemory { needed: u64, limit: u64, pinned: u64, source: io::Error },
    #[error("{device} cannot register a dma-buf: that takes a driver with it, and rdma-core 34")]
    #[non_exhaustive]
    NoDmaBuf { device: String },
    #[error("RDMA objects do not survive a fork: create new ones in the child")]
    Forked,
    #[error("invalid connection option: {0}")]
    InvalidOption(&'static str),
    #[error("no RDMA device serves {address}: {advice}")]
    #[non_exhaustive]
    NoDeviceForAddress { address: IpAddr, advice: String },
    #[error("cannot choose a port and GID for {address}: name one of {}", candidates.join("; "))]
    #[non_exhaustive]
    NoRoute { address: IpAddr, candidates: Vec<String> },
    #[error(
        "{device} is an iWARP device, which only rdma_cm can connect, because it makes the TCP \
         connection itself: use the cm bootstrap"
    )]
    #[non_exhaustive]
    NeedsCm { device: String },
    #[error("nobody is listening on {peer}: start the listener, with the same bootstrap")]
    #[non_exhaustive]
    NobodyListening { peer: SocketAddr },
    #[error("the listener on {peer} rejected the connection: its own log may say why")]
    #[non_exhaustive]
    Rejected { peer: SocketAddr },
    #[error("cannot reach {peer}: check the address, the route and any firewall")]
    #[non_exhaustive]
    Unreachable { peer: SocketAddr, source: io::Error },
    #[error("{peer} went away before the connection was established")]
    #[non_exhaustive]
    Abandoned { peer: SocketAddr },
    #[error("{peer} is not a compatible peer: check the address, and that both use one bootstrap")]
    #[non_exhaustive]
    Stranger { peer: SocketAddr, source: FrameError },
    #[error("cannot connect with {peer}: {reason}")]
    #[non_exhaustive]
    Incompatible { peer: SocketAddr, reason: String },
    #[error("connecting with {peer} failed with {event}: check that both use one bootstrap")]
    #[non_exhaustive]
    ConnectionManager { peer: SocketAddr, event: String, source: io::Error },
    #[error(
        "{peer} still has an old connection with this queue pair's number, as after a reboot, and \
         is ending it: try again"
    )]
    #[non_exhaustive]
    Stale { peer: SocketAddr },
    #[error(
        "{device} has failed or was removed: drop all that uses it, and start again once it is back"
    )]
    #[non_exhaustive]
    DeviceGone { device: String },
    #[error("no longer listening on {address}: {reason}")]
    #[non_exhaustive]
    NotListening { address: SocketAddr, reason: String },
    #[error("`{0}` was called out of order, or after the connection had failed")]
    OutOfOrder(&'static str),
    #[error("cannot {action}{}", limit.map(|it| format!(": {it}")).unwrap_or_default())]
    #[non_exhaustive]
    Os { action: &'static str, source: io::Error, limit: Option<Limit> },
}

impl Error {
    /// A failed system or library call. `action` completes the words "cannot ...".
    pub fn os(action: &'static str, source: io::Error) -> Self {
        Self::Os { action, limit: Limit::behind(&source), source }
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

    /// The limit of the environment that caused it, if one did.
    pub fn limit(&self) -> Option<Limit> {
        if let Self::Os { limit, .. } = self { *limit } else { None }
    }

    /// The `errno` behind this error, if there is one.
    pub fn raw_os_error(&self) -> Option<i32> {
        match self {
            Self::Os { source, .. }
            | Self::Unreachable { source, .. }
            | Self::ConnectionManager { source, .. }
            | Self::LockedMemory { source, .. } => source.raw_os_error(),
            _ => None,
        }
    }
}
