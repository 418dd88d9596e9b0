//! One error type for the whole crate.

#![forbid(unsafe_code)]

use std::borrow::Cow;
use std::sync::Arc;
use std::{fmt, io, iter};

use immring_core::provider::{Fault, Status};
use immring_core::transfer::Refusal;
use immring_core::{Error as LinkError, SetupError};
use immring_verbs::Error as VerbsError;
use rustix::io::Errno;

use crate::Limit;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

type Cause = dyn std::error::Error + Send + Sync;

/// What failed, why, and what to do about it.
///
/// Match on [`kind`](Self::kind). The message is complete by itself, and its wording may change.
/// It includes the cause, which is therefore no `source`: see [`get_ref`](Self::get_ref).
pub struct Error {
    kind: ErrorKind,
    /// `None` for [`ErrorKind::WouldBlock`], which must not allocate.
    detail: Option<Box<Detail>>,
}

#[derive(Clone)]
struct Detail {
    action: Option<Cow<'static, str>>,
    cause: Arc<Cause>,
    vendor_syndrome: Option<u32>,
    fatal: bool,
    /// What explains a bare `errno`.
    limit: Option<Limit>,
}

/// The cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A call that does not block would have had to.
    WouldBlock,
    /// A call's own timeout, or the connect timeout, has passed. An open channel goes on.
    TimedOut,
    /// The configuration or the address is impossible.
    InvalidConfig,
    /// libibverbs or librdmacm is not installed.
    MissingLibrary,
    /// There is no such device, or none that serves the address.
    NoDevice,
    /// The device or the notify mode cannot do what was asked.
    Unsupported,
    /// The locked-memory limit is too low.
    LockedMemory,
    /// Nobody is listening, or the listener refused.
    ConnectionRefused,
    /// The peer's host cannot be reached.
    Unreachable,
    /// The peer does not speak immring.
    Stranger,
    /// The two ends have no wire version in common.
    NoCommonVersion,
    /// The two ends' configurations do not fit together.
    Mismatch,
    /// The message is longer than [`Channel::max_message`](crate::Channel::max_message).
    TooLarge,
    /// A slot is still open.
    Reserved,
    /// This end has finished sending.
    Shutdown,
    /// The channel cannot close cleanly, because messages are unread or still held.
    Unread,
    /// The messages held fill the ring, so waiting for another might never end.
    Pinned,
    /// A transfer was refused before anything was sent.
    Refused,
    /// The peer went away without closing the channel.
    Disconnected,
    /// The peer's device stopped answering: its host has crashed, or the link is cut.
    PeerTimeout,
    /// The peer broke the protocol.
    Protocol,
    /// A device refused a key or a range, such as that of a revoked grant.
    Access,
    /// This end gave the channel up: it aborted, or dropped a sender that had not shut down.
    Aborted,
    /// The device has gone, or reported some other failure.
    Device,
    /// The object belongs to the parent of this forked process.
    Forked,
    /// A system call failed. [`Error::limit`] says whether a limit of the environment is to blame.
    Os,
    /// The transfer was cancelled before it began. The channel goes on.
    Cancelled,
    /// A listener has stopped for good, as when its device is removed. Bind a new one.
    NotListening,
}

impl Error {
    pub(crate) const WOULD_BLOCK: Self = Self { kind: ErrorKind::WouldBlock, detail: None };

    /// An error of a transport's own. The message should name the cause, and any remedy.
    pub fn new(kind: ErrorKind, cause: impl Into<Box<Cause>>) -> Self {
        let cause: Box<Cause> = cause.into();
        let limit = cause.downcast_ref().filter(|_| kind == ErrorKind::Os).and_then(Limit::behind);
        let detail = Detail {
            action: None,
            cause: cause.into(),
            vendor_syndrome: None,
            fatal: false,
            limit,
        };
        Self { kind, detail: Some(Box::new(detail)) }
    }

    /// A failed system call. `action` follows "cannot".
    pub fn os(action: &'static str, cause: impl Into<io::Error>) -> Self {
        Self::new(ErrorKind::Os, cause.into()).during(action)
    }

    #[cold]
    pub(crate) fn forked() -> Self {
        Self::new(ErrorKind::Forked, VerbsError::Forked).fatal()
    }

    /// Says what was being done, unless that is known already. `action` follows "cannot".
    pub(crate) fn during(mut self, action: impl Into<Cow<'static, str>>) -> Self {
        if let Some(detail) = &mut self.detail {
            detail.action.get_or_insert(action.into());
        }
        self
    }

    pub(crate) fn fatal(mut self) -> Self {
        self.detail.iter_mut().for_each(|detail| detail.fatal = true);
        self
    }

    /// Adds the code that a NIC's maker will ask for.
    pub(crate) fn with_vendor_syndrome(mut self, syndrome: Option<u32>) -> Self {
        self.detail.iter_mut().for_each(|detail| detail.vendor_syndrome = syndrome);
        self
    }

    pub(crate) fn is_address_in_use(&self) -> bool {
        let mut causes =
            iter::successors(self.get_ref().map(|it| it as &dyn std::error::Error), |it| {
                it.source()
            });
        causes.any(|it| it.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::AddrInUse))
    }

    pub(crate) fn is_stale(&self) -> bool {
        matches!(self.get_ref().and_then(|it| it.downcast_ref()), Some(VerbsError::Stale { .. }))
    }

    pub(crate) fn duplicate(&self) -> Self {
        Self { kind: self.kind, detail: self.detail.clone() }
    }

    /// Makes [`ErrorKind::WouldBlock`] an absent value.
    pub(crate) fn unless_would_block<T>(self) -> Result<Option<T>> {
        if self.would_block() { Ok(None) } else { Err(self) }
    }

    /// Whether the channel, or the attempt to make one, is over. Messages that were delivered
    /// before can still be received. After any other error the channel goes on.
    pub fn is_fatal(&self) -> bool {
        self.detail.as_ref().is_some_and(|detail| detail.fatal)
    }

    /// The cause as its own type, to be downcast: an [`immring_core::Error`] or an [`io::Error`],
    /// for instance.
    pub fn get_ref(&self) -> Option<&Cause> {
        self.detail.as_ref().map(|detail| &*detail.cause)
    }

    /// The limit of the environment that caused it, if one did. The locked-memory limit has
    /// [a kind](ErrorKind::LockedMemory) instead.
    pub fn limit(&self) -> Option<Limit> {
        let Detail { cause, limit, .. } = self.detail.as_deref()?;
        limit
            .or_else(|| cause.downcast_ref::<VerbsError>()?.limit())
            .or_else(|| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref().copied())
    }

    /// The cause, for a program to act on.
    #[inline]
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether this is [`ErrorKind::WouldBlock`].
    #[inline]
    pub fn would_block(&self) -> bool {
        self.kind == ErrorKind::WouldBlock
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(detail) = &self.detail else { return LinkError::WouldBlock.fmt(f) };
        if let Some(action) = &detail.action {
            write!(f, "cannot {action}: ")?;
        }
        write!(f, "{}", detail.cause)?;
        for deeper in iter::successors(detail.cause.source(), |cause| cause.source()) {
            write!(f, " ({deeper})")?;
        }
        if let Some(syndrome) = detail.vendor_syndrome {
            write!(f, " (vendor syndrome {syndrome:#x})")?;
        }
        if let Some(limit) = detail.limit {
            write!(f, "; {limit}")?;
        }
        self.kind.advice().map_or(Ok(()), |advice| write!(f, "; {advice}"))
    }
}

/// Shows the message, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {}

impl ErrorKind {
    /// For the kinds whose causes do not bring their own.
    fn advice(self) -> Option<&'static str> {
        Some(match self {
            Self::NoDevice | Self::MissingLibrary => {
                "or do without RDMA, by setting IMMRING_TRANSPORT to tcp, shm or auto"
            }
            Self::TooLarge => "split it, or raise the largest message at both ends",
            Self::Unread => "receive until the end of the peer's messages before closing",
            Self::Disconnected => "the peer's own error may say why",
            Self::PeerTimeout => "check the peer's host and the link, or raise the peer timeout",
            Self::Access => "check that the grant was made on this channel and is not revoked",
            _ => return None,
        })
    }

    fn of_link(error: LinkError) -> Self {
        const NOT_CONNECTED: i32 = Errno::NOTCONN.raw_os_error();
        match error {
            LinkError::WouldBlock => Self::WouldBlock,
            LinkError::TooLarge { .. } => Self::TooLarge,
            LinkError::Reserved => Self::Reserved,
            LinkError::Shutdown => Self::Shutdown,
            LinkError::Unread => Self::Unread,
            LinkError::Refused(_) => Self::Refused,
            LinkError::Disconnected
            | LinkError::Device(Status::Flushed)
            | LinkError::Provider(Fault::Doorbell(NOT_CONNECTED) | Fault::Post(NOT_CONNECTED)) => {
                Self::Disconnected
            }
            LinkError::PeerTimeout | LinkError::Device(Status::RetriesExhausted) => {
                Self::PeerTimeout
            }
            LinkError::Protocol(_) | LinkError::Device(Status::ReceiverNotReady) => Self::Protocol,
            LinkError::Device(Status::RemoteAccess | Status::LocalAccess) => Self::Access,
            LinkError::Stopped => Self::Aborted,
            LinkError::Cancelled => Self::Cancelled,
            _ => Self::Device,
        }
    }
}

impl From<LinkError> for Error {
    fn from(error: LinkError) -> Self {
        let converted = match ErrorKind::of_link(error) {
            ErrorKind::WouldBlock => Self::WOULD_BLOCK,
            // A flush or a dead doorbell is only how a disconnection first shows.
            ErrorKind::Disconnected => Self::new(ErrorKind::Disconnected, LinkError::Disconnected),
            kind => Self::new(kind, error),
        };
        if error.is_fatal() { converted.fatal() } else { converted }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        LinkError::Refused(refusal).into()
    }
}

impl From<SetupError> for Error {
    fn from(error: SetupError) -> Self {
        let kind = match error {
            SetupError::Link(error) => return error.into(),
            SetupError::NoImmediates | SetupError::UnorderedWrites => ErrorKind::Unsupported,
            SetupError::Stranger | SetupError::MalformedHello => ErrorKind::Stranger,
            SetupError::NoCommonVersion { .. } => ErrorKind::NoCommonVersion,
            SetupError::NoCommonMode { .. }
            | SetupError::WrongService { .. }
            | SetupError::ValueSize { .. } => ErrorKind::Mismatch,
            _ => ErrorKind::InvalidConfig,
        };
        Self::new(kind, error)
    }
}

impl From<VerbsError> for Error {
    fn from(error: VerbsError) -> Self {
        let kind = match error {
            VerbsError::Library(_) => ErrorKind::MissingLibrary,
            VerbsError::NoDevice
            | VerbsError::UnknownDevice { .. }
            | VerbsError::NoDeviceForAddress { .. }
            | VerbsError::NoRoute { .. } => ErrorKind::NoDevice,
            VerbsError::DeviceLimit { .. }
            | VerbsError::Unsupported { .. }
            | VerbsError::NeedsCm { .. } => ErrorKind::Unsupported,
            VerbsError::NoDmaBuf { .. } => return Refusal::NoDmaBuf.into(),
            VerbsError::LockedMemory { .. } => ErrorKind::LockedMemory,
            VerbsError::Forked => return Self::forked(),
            VerbsError::InvalidOption(_) => ErrorKind::InvalidConfig,
            VerbsError::NobodyListening { .. }
            | VerbsError::Rejected { .. }
            | VerbsError::Stale { .. } => ErrorKind::ConnectionRefused,
            VerbsError::Unreachable { .. } => ErrorKind::Unreachable,
            VerbsError::Abandoned { .. } | VerbsError::ConnectionManager { .. } => {
                ErrorKind::Disconnected
            }
            VerbsError::DeviceGone { .. } => ErrorKind::Device,
            VerbsError::NotListening { .. } => {
                return Self::new(ErrorKind::NotListening, error).fatal();
            }
            VerbsError::Stranger { .. } => ErrorKind::Stranger,
            VerbsError::Incompatible { .. } => ErrorKind::Mismatch,
            _ => ErrorKind::Os,
        };
        Self::new(kind, error)
    }
}

impl From<immring_sim::Error> for Error {
    fn from(error: immring_sim::Error) -> Self {
        Self::new(ErrorKind::Unsupported, error)
    }
}

/// The original stays inside, for [`io::Error::downcast`].
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind {
            ErrorKind::WouldBlock => return Io::WouldBlock.into(),
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::InvalidConfig | ErrorKind::TooLarge | ErrorKind::Refused => Io::InvalidInput,
            ErrorKind::MissingLibrary | ErrorKind::NoDevice => Io::NotFound,
            ErrorKind::Unsupported | ErrorKind::Forked => Io::Unsupported,
            ErrorKind::LockedMemory => Io::OutOfMemory,
            ErrorKind::ConnectionRefused => Io::ConnectionRefused,
            ErrorKind::Unreachable => Io::HostUnreachable,
            ErrorKind::Stranger
            | ErrorKind::NoCommonVersion
            | ErrorKind::Mismatch
            | ErrorKind::Protocol => Io::InvalidData,
            ErrorKind::Reserved | ErrorKind::Unread => Io::ResourceBusy,
            ErrorKind::NotListening => Io::AddrNotAvailable,
            ErrorKind::Shutdown => Io::BrokenPipe,
            ErrorKind::Pinned => Io::Deadlock,
            ErrorKind::Disconnected => Io::ConnectionReset,
            // Not `TimedOut`, which callers take as a reason to try again.
            ErrorKind::PeerTimeout | ErrorKind::Aborted => Io::ConnectionAborted,
            ErrorKind::Access => Io::PermissionDenied,
            ErrorKind::Device | ErrorKind::Os | ErrorKind::Cancelled => Io::Other,
        };
        Self::new(kind, error)
    }
}
