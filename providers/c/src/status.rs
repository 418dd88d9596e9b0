//! Error codes.

use core::ffi::{CStr, c_char, c_int};

use immring_core::Error;
use immring_core::demux::JoinError;
use immring_core::handover::Invalid;
use immring_core::provider::{self, Fault};

use crate::platform::NOT_SUPPORTED;

/// The outcome of a call. Errors are negative: from -20 they are refusals to attach, and from -40
/// the channel has ended. Later releases may add more.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub enum Status {
    /// Success.
    #[default]
    ImmringOk = 0,
    /// Not now: repeat the call later.
    ImmringAgain = 1,
    /// The peer has finished sending.
    ImmringEnd = 2,
    /// No transfer is outstanding.
    ImmringIdle = 3,
    /// A pointer is null or misaligned, or a size is impossible.
    ImmringBadArgument = -1,
    /// The channel is not attached, or has been moved.
    ImmringNotAttached = -2,
    /// The message is longer than the channel or the reservation allows.
    ImmringTooLarge = -3,
    /// A reservation is still open: commit or cancel it first.
    ImmringReserved = -4,
    /// No reservation is open.
    ImmringNotReserved = -5,
    /// This end has finished sending.
    ImmringShutdown = -6,
    /// The peer's messages have not all been received.
    ImmringUnread = -7,
    /// A struct is a later release's, and sets a member that this library lacks.
    ImmringUnknownMember = -8,
    /// The storage, the queue pair or the channel's transfers are in use already.
    ImmringInUse = -9,
    /// Transfers are not enabled on this channel.
    ImmringNoTransfers = -10,
    /// The token is malformed, or the grant or the devices do not allow the transfer.
    ImmringRefused = -11,
    /// The device may still be at work: the stop callback has not succeeded.
    ImmringNotStopped = -12,
    /// The arm callback failed.
    ImmringNotArmed = -13,
    /// The description is cut short, of the other byte order, or no description.
    ImmringNoDescription = -20,
    /// The description has a version that this library does not read.
    ImmringWrongVersion = -21,
    /// The description is for a provider that this library lacks.
    ImmringWrongProvider = -22,
    /// An address in the description is null, misaligned, out of reach or used twice.
    ImmringBadAddress = -23,
    /// A count in the description is not a power of two.
    ImmringBadCount = -24,
    /// A field of the description is out of range, or at odds with another.
    ImmringBadField = -25,
    /// The platform lacks a callback that this provider, CPU or call requires.
    ImmringMissingCallback = -26,
    /// Behind a cache, the notify mode must be imm and the memory aligned to 64 bytes.
    ImmringIncoherent = -27,
    /// The shared queue has no inbox left, or too few entries.
    ImmringQueueFull = -28,
    /// The channel reports to another completion queue.
    ImmringOtherQueue = -29,
    /// The device reported that the connection failed.
    ImmringDeviceFailed = -40,
    /// The doorbell callback failed.
    ImmringDoorbellFailed = -41,
    /// The peer broke the protocol.
    ImmringProtocolViolated = -42,
    /// The peer disconnected without closing the channel.
    ImmringDisconnected = -43,
    /// The peer's device stopped answering.
    ImmringPeerUnreachable = -44,
    /// A completion came for a queue pair that is not attached here.
    ImmringStray = -45,
    /// This end stopped the channel.
    ImmringStopped = -46,
}

const MEANINGS: &[(Status, &CStr)] = &[
    (Status::ImmringOk, c"success"),
    (Status::ImmringAgain, c"not now: repeat the call later"),
    (Status::ImmringEnd, c"the peer has finished sending"),
    (Status::ImmringBadArgument, c"a pointer is null or misaligned, or a size is impossible"),
    (Status::ImmringNotAttached, c"the channel is not attached, or has been moved"),
    (Status::ImmringTooLarge, c"the message is longer than the channel or the reservation allows"),
    (Status::ImmringReserved, c"a reservation is still open: commit or cancel it first"),
    (Status::ImmringNotReserved, c"no reservation is open"),
    (Status::ImmringShutdown, c"this end has finished sending"),
    (Status::ImmringUnread, c"the peer's messages have not all been received"),
    (
        Status::ImmringNoDescription,
        c"the description is cut short, of the other byte order, or no description",
    ),
    (Status::ImmringWrongVersion, c"the description has a version that this library does not read"),
    (Status::ImmringWrongProvider, c"the description is for a provider that this library lacks"),
    (
        Status::ImmringBadAddress,
        c"an address in the description is null, misaligned, out of reach or used twice",
    ),
    (Status::ImmringBadCount, c"a count in the description is not a power of two"),
    (
        Status::ImmringBadField,
        c"a field of the description is out of range, or at odds with another",
    ),
    (
        Status::ImmringMissingCallback,
        c"the platform lacks a callback that this provider, CPU or call requires",
    ),
    (Status::ImmringDeviceFailed, c"the device reported that the connection failed"),
    (Status::ImmringDoorbellFailed, c"the doorbell callback failed"),
    (Status::ImmringProtocolViolated, c"the peer broke the protocol"),
    (Status::ImmringDisconnected, c"the peer disconnected without closing the channel"),
    (Status::ImmringPeerUnreachable, c"the peer's device stopped answering"),
    (Status::ImmringIdle, c"no transfer is outstanding"),
    (
        Status::ImmringUnknownMember,
        c"a struct is a later release's, and sets a member that this library lacks",
    ),
    (
        Status::ImmringInUse,
        c"the storage, the queue pair or the channel's transfers are in use already",
    ),
    (Status::ImmringNoTransfers, c"transfers are not enabled on this channel"),
    (
        Status::ImmringRefused,
        c"the token is malformed, or the grant or the devices do not allow the transfer",
    ),
    (
        Status::ImmringNotStopped,
        c"the device may still be at work: the stop callback has not succeeded",
    ),
    (Status::ImmringNotArmed, c"the arm callback failed"),
    (
        Status::ImmringIncoherent,
        c"behind a cache, the notify mode must be imm and the memory aligned to 64 bytes",
    ),
    (Status::ImmringQueueFull, c"the shared queue has no inbox left, or too few entries"),
    (Status::ImmringOtherQueue, c"the channel reports to another completion queue"),
    (Status::ImmringStray, c"a completion came for a queue pair that is not attached here"),
    (Status::ImmringStopped, c"this end stopped the channel"),
];

/// Explains a status, in a static string.
#[unsafe(no_mangle)]
pub extern "C" fn immring_explain(status: c_int) -> *const c_char {
    let known = MEANINGS.iter().find(|&&(known, _)| known as c_int == status);
    known.map_or(c"unknown status", |(_, meaning)| meaning).as_ptr()
}

impl Status {
    #[inline(always)]
    pub(crate) fn of(call: impl FnOnce() -> Result<(), Self>) -> Self {
        call().err().unwrap_or(Self::ImmringOk)
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::WouldBlock => Self::ImmringAgain,
            Error::TooLarge { .. } => Self::ImmringTooLarge,
            Error::Reserved => Self::ImmringReserved,
            Error::Shutdown => Self::ImmringShutdown,
            Error::Unread => Self::ImmringUnread,
            Error::Refused(_) => Self::ImmringRefused,
            Error::Stray { .. } => Self::ImmringStray,
            Error::Stopped => Self::ImmringStopped,
            Error::Provider(Fault::Arm(NOT_SUPPORTED) | Fault::Stop(NOT_SUPPORTED)) => {
                Self::ImmringMissingCallback
            }
            Error::Provider(Fault::Arm(_)) => Self::ImmringNotArmed,
            Error::Provider(Fault::Stop(_)) => Self::ImmringNotStopped,
            Error::Provider(_) => Self::ImmringDoorbellFailed,
            Error::Protocol(_) => Self::ImmringProtocolViolated,
            Error::Disconnected => Self::ImmringDisconnected,
            Error::Device(provider::Status::RetriesExhausted) => Self::ImmringPeerUnreachable,
            _ => Self::ImmringDeviceFailed,
        }
    }
}

impl From<JoinError> for Status {
    fn from(error: JoinError) -> Self {
        match error {
            JoinError::Duplicate => Self::ImmringInUse,
            JoinError::OtherQueue => Self::ImmringOtherQueue,
            _ => Self::ImmringQueueFull,
        }
    }
}

impl From<Invalid> for Status {
    fn from(invalid: Invalid) -> Self {
        use Invalid::*;
        match invalid {
            Stranger | ByteOrder | Truncated => Self::ImmringNoDescription,
            Version(_) => Self::ImmringWrongVersion,
            Provider => Self::ImmringWrongProvider,
            Null(_) | Misaligned(_) | Unreachable(_) | Overlap(..) => Self::ImmringBadAddress,
            Incoherent => Self::ImmringIncoherent,
            NotPowerOfTwo(_) => Self::ImmringBadCount,
            _ => Self::ImmringBadField,
        }
    }
}
