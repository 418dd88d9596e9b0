//! How a call ends: its status, and the thread's last error.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};

use immring::ErrorKind;

use self::Status::*;
use crate::arguments::c_string;

/// The outcome of a call. Errors are negative, and later releases may add more.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Success.
    ImmringHostOk = 0,
    /// The call would have had to wait, and has done nothing unless it says so.
    ImmringHostAgain = 1,
    /// The peer has finished sending, or no transfer is outstanding.
    ImmringHostEnd = 2,

    /// A pointer is null, or a flag, operation or length is impossible.
    ImmringHostBadArgument = -1,
    /// A struct's `size` is not one that this library knows.
    ImmringHostBadSize = -2,
    /// The message is longer than the channel or the reservation allows.
    ImmringHostTooLarge = -3,
    /// A reservation is still open: commit or cancel it first.
    ImmringHostReserved = -4,
    /// No reservation is open.
    ImmringHostNotReserved = -5,
    /// This end has finished sending.
    ImmringHostShutdown = -6,
    /// The peer's messages have not all been received.
    ImmringHostUnread = -7,
    /// The message held leaves the peer no room for the next: release it before waiting.
    ImmringHostPinned = -8,
    /// A grant or a transfer still uses the region.
    ImmringHostBusy = -9,
    /// A registration, grant or transfer was refused before anything was done.
    ImmringHostRefused = -10,
    /// The call's timeout, or the connect timeout, has passed. An open channel goes on.
    ImmringHostTimedOut = -11,
    /// The object belongs to the parent of this forked process, and can only be freed.
    ImmringHostForked = -12,

    /// A setting or the address is impossible.
    ImmringHostInvalidConfig = -20,
    /// libibverbs or librdmacm is not installed.
    ImmringHostMissingLibrary = -21,
    /// There is no such device, or none that serves the address.
    ImmringHostNoDevice = -22,
    /// The device or the notify mode cannot do what was asked.
    ImmringHostUnsupported = -23,
    /// The locked-memory limit is too low.
    ImmringHostLockedMemory = -24,
    /// Nobody is listening, or the listener refused.
    ImmringHostConnectionRefused = -25,
    /// The peer's host cannot be reached.
    ImmringHostUnreachable = -26,
    /// The peer does not speak immring.
    ImmringHostStranger = -27,
    /// The two ends have no wire version in common.
    ImmringHostNoCommonVersion = -28,
    /// The two ends' settings do not fit together.
    ImmringHostMismatch = -29,
    /// The listener has stopped for good, as when its device is removed.
    ImmringHostNotListening = -30,

    /// The peer went away without closing the channel.
    ImmringHostDisconnected = -40,
    /// The peer's device stopped answering: its host has crashed, or the link is cut.
    ImmringHostPeerTimeout = -41,
    /// The peer broke the protocol.
    ImmringHostProtocolViolated = -42,
    /// A device refused a key or a range, such as that of a revoked grant.
    ImmringHostAccessDenied = -43,
    /// This end has aborted the channel.
    ImmringHostAborted = -44,
    /// The device reported some other failure.
    ImmringHostDeviceFailed = -45,

    /// A system call failed.
    ImmringHostSystemCallFailed = -60,
    /// The error has no status of its own: see its text.
    ImmringHostOther = -61,
    /// This library has a bug. A channel on which that happens can only be freed.
    ImmringHostBug = -62,
}

/// The result of a call's body. An error has been [recorded](Status::because) already.
pub(crate) type Done<T = ()> = Result<T, Status>;

#[derive(Default)]
struct LastError {
    text: CString,
    is_fatal: bool,
}

thread_local! {
    static LAST_ERROR: RefCell<LastError> = RefCell::default();
}

/// What failed in this thread's last error, why, and what to do about it. The text is never null,
/// and lasts until the thread's next error. Its wording may change.
#[unsafe(no_mangle)]
pub extern "C" fn immring_host_error_text() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().text.as_ptr()).unwrap_or(c"".as_ptr())
}

/// Whether this thread's last error has ended its channel, or the attempt to make one. Messages that
/// were delivered before can still be received. After any other error the channel goes on.
#[unsafe(no_mangle)]
pub extern "C" fn immring_host_error_is_fatal() -> bool {
    LAST_ERROR.try_with(|last| last.borrow().is_fatal).unwrap_or(true)
}

impl Status {
    /// Runs the body of a call. No panic gets past this.
    #[inline(always)]
    pub(crate) fn of(body: impl FnOnce() -> Done) -> Self {
        match panic::catch_unwind(AssertUnwindSafe(body)) {
            Ok(done) => done.err().unwrap_or(ImmringHostOk),
            Err(panic) => {
                let formatted = panic.downcast_ref().map(String::as_str);
                let reason = formatted.or(panic.downcast_ref().copied()).unwrap_or("a panic");
                ImmringHostBug.record(&format_args!("immring has a bug: {reason}"), true)
            }
        }
    }

    /// Makes this the thread's last error, which has done no harm.
    pub(crate) fn because(self, reason: impl Display) -> Self {
        self.record(&reason, false)
    }

    #[cold]
    pub(crate) fn record(self, reason: &dyn Display, is_fatal: bool) -> Self {
        // A thread that is exiting may have no room for it any more.
        _ = LAST_ERROR
            .try_with(|last| last.replace(LastError { text: c_string(reason), is_fatal }));
        self
    }
}

impl From<immring::Error> for Status {
    fn from(error: immring::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::WouldBlock => return ImmringHostAgain,
            ErrorKind::TimedOut => ImmringHostTimedOut,
            ErrorKind::InvalidConfig => ImmringHostInvalidConfig,
            ErrorKind::MissingLibrary => ImmringHostMissingLibrary,
            ErrorKind::NoDevice => ImmringHostNoDevice,
            ErrorKind::Unsupported => ImmringHostUnsupported,
            ErrorKind::LockedMemory => ImmringHostLockedMemory,
            ErrorKind::ConnectionRefused => ImmringHostConnectionRefused,
            ErrorKind::Unreachable => ImmringHostUnreachable,
            ErrorKind::Stranger => ImmringHostStranger,
            ErrorKind::NoCommonVersion => ImmringHostNoCommonVersion,
            ErrorKind::Mismatch => ImmringHostMismatch,
            ErrorKind::NotListening => ImmringHostNotListening,
            ErrorKind::TooLarge => ImmringHostTooLarge,
            ErrorKind::Reserved => ImmringHostReserved,
            ErrorKind::Shutdown => ImmringHostShutdown,
            ErrorKind::Unread => ImmringHostUnread,
            ErrorKind::Pinned => ImmringHostPinned,
            ErrorKind::Refused => ImmringHostRefused,
            ErrorKind::Disconnected => ImmringHostDisconnected,
            ErrorKind::PeerTimeout => ImmringHostPeerTimeout,
            ErrorKind::Protocol => ImmringHostProtocolViolated,
            ErrorKind::Access => ImmringHostAccessDenied,
            ErrorKind::Aborted => ImmringHostAborted,
            ErrorKind::Device => ImmringHostDeviceFailed,
            ErrorKind::Forked => ImmringHostForked,
            ErrorKind::Os => ImmringHostSystemCallFailed,
            _ => ImmringHostOther,
        };
        status.record(&error, error.is_fatal())
    }
}
