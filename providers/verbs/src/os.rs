//! The C calling conventions, as results.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use rustix::io::Errno;

use crate::{Error, Limit, Result};

/// Checks a call that returns zero, an `errno`, or a negative number with `errno` set. Providers
/// differ in which of the last two they use.
pub(crate) fn status(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(code)),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_neg())),
    }
}

pub(crate) fn check(action: &'static str, code: c_int) -> Result<()> {
    status(code).map_err(|source| Error::os(action, source))
}

pub(crate) fn created<T>(action: &'static str, object: *mut T) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| Error::last_os(action))
}

/// For a command that is written to a descriptor, which the kernel refuses for only one reason.
pub(crate) fn command_failed(action: &'static str, source: io::Error) -> Error {
    match Errno::from_io_error(&source) {
        Some(Errno::ACCESS) => Error::Os { action, source, limit: Some(Limit::Credentials) },
        _ => Error::os(action, source),
    }
}

/// Reports a failure that a destructor cannot return.
pub(crate) fn warn_if_leaked(object: &'static str, code: c_int) {
    if let Err(error) = status(code) {
        tracing::warn!(%error, "cannot destroy a {object}, so it is leaked");
    }
}

/// For `map_err`, on a call that rustix makes.
pub(crate) fn failed(action: &'static str) -> impl FnOnce(Errno) -> Error {
    move |errno| Error::os(action, errno.into())
}

/// # Safety
///
/// The span is a mapping that nothing uses any more.
pub(crate) unsafe fn unmap(object: &'static str, start: *mut c_void, len: usize) {
    // SAFETY: the caller's promise.
    if let Err(errno) = unsafe { rustix::mm::munmap(start, len) } {
        warn_if_leaked(object, errno.raw_os_error());
    }
}

pub(crate) fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    rustix::io::ioctl_fionbio(fd, true).map_err(failed("make a descriptor non-blocking"))
}

/// Reads one event record from a non-blocking descriptor, if one is waiting.
pub(crate) fn read_record<const N: usize>(fd: BorrowedFd<'_>) -> io::Result<Option<[u8; N]>> {
    let mut record = [0; N];
    match rustix::io::read(fd, &mut record) {
        Ok(read) if read == N => Ok(Some(record)),
        Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(Errno::AGAIN) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// # Safety
///
/// `text` points to a C string.
pub(crate) unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
