//! Checking what C passes.

use core::ffi::c_void;
use core::ptr::NonNull;
use core::slice;

use crate::status::Status;

/// No release's struct will be longer. A size beyond it was never set.
const LONGEST_STRUCT: usize = 4096;

pub(crate) fn pointer<T>(pointer: *const T) -> Result<NonNull<T>, Status> {
    NonNull::new(pointer.cast_mut()).filter(|it| it.is_aligned()).ok_or(Status::ImmringBadArgument)
}

/// An array of `count` elements, which may be null if there are none.
pub(crate) fn array<T>(start: *const T, count: usize) -> Result<NonNull<[T]>, Status> {
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(Status::ImmringBadArgument);
    }
    let start = if count == 0 { NonNull::dangling() } else { pointer(start)? };
    Ok(NonNull::slice_from_raw_parts(start, count))
}

/// # Safety
///
/// `data` is null, or has `len` bytes that stay unchanged for `'a`.
pub(crate) unsafe fn bytes<'a>(data: *const c_void, len: usize) -> Result<&'a [u8], Status> {
    // SAFETY: the caller's promise.
    Ok(unsafe { array(data.cast(), len)?.as_ref() })
}

/// # Safety
///
/// `place` is null, or writable and otherwise unused for `'a`.
pub(crate) unsafe fn output<'a, T: Default>(place: *mut T) -> Result<&'a mut T, Status> {
    let mut place = pointer(place)?;
    // SAFETY: the caller's promise. C need not have initialised it, so that comes first.
    unsafe {
        place.write(T::default());
        Ok(place.as_mut())
    }
}

/// Checks a struct that starts with its size, and had `oldest` bytes when it was first released.
/// A later release's members must be unset, since ignoring a cache's hook would corrupt data.
///
/// # Safety
///
/// `value` is null, or as long as it says.
pub(crate) unsafe fn sized<T>(value: *const T, oldest: usize) -> Result<NonNull<T>, Status> {
    let value = pointer(value)?;
    // SAFETY: the caller's promise.
    let size = unsafe { value.cast::<usize>().read() };
    if !(oldest..=LONGEST_STRUCT).contains(&size) || !size.is_multiple_of(align_of::<T>()) {
        return Err(Status::ImmringBadArgument);
    }
    let start = value.as_ptr().wrapping_add(1).cast::<u8>();
    // SAFETY: as above.
    let unknown = unsafe { slice::from_raw_parts(start, size.saturating_sub(size_of::<T>())) };
    if unknown.iter().all(|&byte| byte == 0) {
        Ok(value)
    } else {
        Err(Status::ImmringUnknownMember)
    }
}

/// A value in the caller's storage `S`. It starts with its own address, which zeroed or moved
/// storage does not have.
#[repr(C)]
pub(crate) struct Housed<T> {
    home: *const (),
    value: T,
}

impl<T> Housed<T> {
    /// # Safety
    ///
    /// `home` is writable, and nothing refers to it.
    pub(crate) unsafe fn put<S>(home: NonNull<S>, value: T) -> NonNull<T> {
        const { assert!(size_of::<Self>() <= size_of::<S>() && align_of::<Self>() <= align_of::<S>()) };
        let housed = home.cast::<Self>().as_ptr();
        // SAFETY: the caller's promise, and it fits.
        unsafe {
            housed.write(Self { home: housed.cast(), value });
            NonNull::new_unchecked(&raw mut (*housed).value)
        }
    }

    /// # Safety
    ///
    /// `home` is null, or initialised storage that only ever houses a `T`.
    pub(crate) unsafe fn get<S>(home: *mut S) -> Result<NonNull<T>, Status> {
        let housed = pointer(home)?.cast::<Self>().as_ptr();
        // SAFETY: only `put` stores that address there, and it stores the rest as well.
        unsafe {
            if (*housed).home != housed.cast() {
                return Err(Status::ImmringNotAttached);
            }
            Ok(NonNull::new_unchecked(&raw mut (*housed).value))
        }
    }
}

/// Storage that houses nothing.
///
/// # Safety
///
/// `home` is null, or initialised storage.
pub(crate) unsafe fn vacant<S>(home: *mut S) -> Result<NonNull<S>, Status> {
    let storage = pointer(home)?;
    // SAFETY: the caller's promise.
    if unsafe { Housed::<()>::get(home) }.is_ok() { Err(Status::ImmringInUse) } else { Ok(storage) }
}

/// # Safety
///
/// `home` is writable storage, whose value is not used again.
pub(crate) unsafe fn vacate<S>(home: *mut S) {
    // SAFETY: the caller's promise.
    unsafe { home.cast::<*const ()>().write(core::ptr::null()) };
}
