//! The C calling conventions, as results.

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;

use crate::{Error, Result};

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

/// Reports a failure that a destructor cannot return.
pub(crate) fn warn_if_leaked(object: &'static str, code: c_int) {
    if let Err(error) = status(code) {
        tracing::warn!(%error, "cannot destroy a {object}, so it is leaked");
    }
}

pub(crate) fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    // SAFETY: the descriptor is open, and these commands touch no memory.
    let code = unsafe {
        let flags = libc::fcntl(fd.as_raw_fd(), libc::F_GETFL);
        libc::fcntl(fd.as_raw_fd(), libc::F_SETFL, flags | libc::O_NONBLOCK)
    };
    check("make a descriptor non-blocking", code)
}

/// Reads one event record from a non-blocking descriptor, if one is waiting.
pub(crate) fn read_record<const N: usize>(fd: BorrowedFd<'_>) -> io::Result<Option<[u8; N]>> {
    let mut record = [0; N];
    // SAFETY: the buffer has room for `N` bytes.
    let read = unsafe { libc::read(fd.as_raw_fd(), record.as_mut_ptr().cast(), N) };
    match usize::try_from(read).map_err(|_| io::Error::last_os_error()) {
        Ok(read) if read == N => Ok(Some(record)),
        Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(error),
    }
}

/// # Safety
///
/// `text` points to a C string.
pub(crate) unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
