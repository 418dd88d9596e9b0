//! Which of this end's memory a request may touch.

use immring_core::Region;
use immring_core::provider::{Access, Local, Status};
use immring_core::racy;

/// The registrations of a protection domain, which any number of connections may share.
///
/// A key is looked up again for each piece that is copied. So once an implementation refuses a
/// key, and its calls under way have returned, that memory is never touched again.
///
/// # Safety
///
/// The pointer that [`access`](Self::access) lends is valid for the span's length until the
/// closure returns: for reads, and for writes too if the rights include any. No reference covers
/// memory that may be written, and no registration overlaps a [`Segment`](crate::Segment) or the
/// peer's window.
pub unsafe trait Keys {
    /// Calls `touch` with the first byte of `span`, if its key covers all of it and has `rights`.
    /// Reading by this end needs no rights. Calls are never nested.
    fn access<R>(&self, span: Local, rights: Access, touch: impl FnOnce(*mut u8) -> R)
    -> Option<R>;
}

/// Memory with one key for both ends. A slice of them is a fixed table of [`Keys`].
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Registration {
    region: Region,
    rights: Access,
}

// SAFETY: the memory is only ever accessed atomically, from whichever thread.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Registration {
    /// Opens `region` to requests that need no more than `rights`.
    ///
    /// # Safety
    ///
    /// For as long as a port or an engine uses it, the region is as [`Keys`] requires.
    pub const unsafe fn new(region: Region, rights: Access) -> Self {
        Self { region, rights }
    }

    /// The first byte of `span`, if this registration covers all of it and has `rights`.
    #[inline(always)]
    pub fn locate(&self, span: Local, rights: Access) -> Option<*mut u8> {
        let Region { start, len, addr, key } = self.region;
        let offset = span.addr.wrapping_sub(addr);
        let after = (len as u64).checked_sub(offset)?;
        (span.key == key && u64::from(span.len) <= after && self.rights.contains(rights))
            .then(|| start.as_ptr().wrapping_add(offset as usize))
    }
}

// SAFETY: `locate` keeps to a region, for which `Registration::new` was promised all the rest.
unsafe impl Keys for &[Registration] {
    #[inline]
    fn access<R>(
        &self,
        span: Local,
        rights: Access,
        touch: impl FnOnce(*mut u8) -> R,
    ) -> Option<R> {
        self.iter().find_map(|registration| registration.locate(span, rights)).map(touch)
    }
}

/// Copies the first `len` bytes of `span` to `to`. All of the span is checked, so that a request
/// is refused before its first piece has moved. An empty one needs no key.
///
/// # Safety
///
/// `len` is at most the span's length, and `to` is that many bytes of shared memory.
#[inline(always)]
pub(crate) unsafe fn fetch(
    keys: &impl Keys,
    (span, rights): (Local, Access),
    to: *mut u8,
    len: u32,
) -> Result<(), Status> {
    // SAFETY: `Keys` vouches for the source, and the caller for the rest.
    let copy = |from: *mut u8| unsafe { racy::copy(from, to, len as usize) };
    if span.len == 0 { Ok(()) } else { keys.access(span, rights, copy).ok_or(refusal(rights)) }
}

/// The reverse of [`fetch`].
///
/// # Safety
///
/// As for [`fetch`], and `rights` has a right to write.
#[inline(always)]
pub(crate) unsafe fn place(
    keys: &impl Keys,
    from: *const u8,
    (span, rights): (Local, Access),
    len: u32,
) -> Result<(), Status> {
    // SAFETY: `Keys` vouches for the destination, and the caller for the rest.
    let copy = |to| unsafe { racy::copy(from, to, len as usize) };
    if span.len == 0 { Ok(()) } else { keys.access(span, rights, copy).ok_or(refusal(rights)) }
}

/// The rights that were asked for tell whose mistake it was.
#[inline(always)]
fn refusal(rights: Access) -> Status {
    if Access::LOCAL_WRITE.contains(rights) { Status::LocalProtection } else { Status::LocalAccess }
}

/// What is left of `span` after `len` bytes, which it has.
pub(crate) fn skip(span: Local, len: u32) -> Local {
    Local { addr: span.addr.wrapping_add(len.into()), len: span.len - len, key: span.key }
}
