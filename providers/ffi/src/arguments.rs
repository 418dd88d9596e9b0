//! Checking what C passes, before anything is done with it.

use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::ptr::NonNull;
use std::time::Duration;
use std::{ptr, slice};

use crate::status::Done;
use crate::status::Status::{self, ImmringHostBadArgument, ImmringHostBadSize};

#[inline]
pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Done<T> {
    argument.ok_or_else(|| ImmringHostBadArgument.because(format_args!("`{name}` is null")))
}

/// Stores a new object, or null if it cannot be made.
pub(crate) fn create<T>(
    place: Option<&mut MaybeUninit<*mut T>>,
    name: &str,
    make: impl FnOnce() -> Done<T>,
) -> Status {
    Status::of(|| {
        let place = required(place, name)?.write(ptr::null_mut());
        *place = Box::into_raw(Box::new(make()?));
        Ok(())
    })
}

pub(crate) fn free<T>(object: Option<Box<T>>, name: &str) -> Status {
    Status::of(|| required(object, name).map(drop))
}

/// # Safety
///
/// `start` is null, or a C string that outlasts the result.
pub(crate) unsafe fn text<'a>(start: *const c_char, name: &str) -> Done<&'a str> {
    let start = required(NonNull::new(start.cast_mut()), name)?;
    // SAFETY: passed on to the caller.
    let text = unsafe { CStr::from_ptr(start.as_ptr()) }.to_str();
    text.map_err(|_| ImmringHostBadArgument.because(format_args!("`{name}` is not UTF-8")))
}

pub(crate) fn first_address(text: &str, default_port: Option<u16>) -> Done<SocketAddr> {
    Ok(immring::resolve(text, default_port)?[0])
}

pub(crate) fn c_string(text: impl Display) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).unwrap_or_default()
}

/// No bytes need no address.
#[inline]
pub(crate) fn span<T>(start: *const T, len: usize, name: &str) -> Done<NonNull<[u8]>> {
    let start = NonNull::new(start.cast::<u8>().cast_mut());
    let start = required(start.or((len == 0).then(NonNull::dangling)), name)?;
    if isize::try_from(len).is_err() || start.addr().checked_add(len).is_none() {
        return Err(
            ImmringHostBadArgument.because(format_args!("`{name}` cannot have {len} bytes"))
        );
    }
    Ok(NonNull::slice_from_raw_parts(start, len))
}

/// # Safety
///
/// `start` is null, or has `len` bytes that outlast the result.
#[inline]
pub(crate) unsafe fn bytes<'a, T>(start: *const T, len: usize, name: &str) -> Done<&'a [u8]> {
    // SAFETY: passed on to the caller.
    span(start, len, name).map(|it| unsafe { slice::from_raw_parts(it.cast().as_ptr(), len) })
}

/// Checks the size that a struct states in its first member. A release that lengthens `T` has to
/// accept its earlier sizes here.
///
/// # Safety
///
/// `start` is null, or has as many bytes as it states.
pub(crate) unsafe fn sized<T>(start: *const T, name: &str) -> Done<NonNull<T>> {
    let start = required(NonNull::new(start.cast_mut()), name)?;
    // SAFETY: passed on to the caller.
    let (stated, known) = (unsafe { start.cast::<usize>().read() }, size_of::<T>());
    if stated != known {
        return Err(ImmringHostBadSize.because(format_args!(
            "`{name}->size` is {stated}, and this library knows {known}: set it with sizeof, and \
             use a library as new as the header"
        )));
    }
    Ok(start)
}

/// Refuses flags that a later release might give a meaning.
pub(crate) fn flags(flags: u32, known: u32, name: &str) -> Done<u32> {
    match flags & !known {
        0 => Ok(flags),
        unknown => Err(ImmringHostBadArgument
            .because(format_args!("`{name}` has the unknown flags {unknown:#x}"))),
    }
}

/// `None` is for ever.
#[inline]
pub(crate) fn timeout(timeout_ms: c_int) -> Option<Duration> {
    timeout_ms.try_into().ok().map(Duration::from_millis)
}
