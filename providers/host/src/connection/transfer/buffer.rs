//! Registered memory that only this end uses.

use std::ops::{Bound, Deref, DerefMut, Range, RangeBounds};
use std::sync::Arc;
use std::{fmt, ptr, slice};

use immring_core::provider::Access;

use super::{Refusal, SharedBuffer};
use crate::Result;
use crate::transport::{Domain, Memory, Registration, Usage};

/// Bytes that the channels of one [domain](crate::Domain) can transfer. A transfer takes the buffer by value, so nothing
/// can touch it in flight:
///
/// ```compile_fail,E0382
/// # use immring::transfer::{Token, Transfer};
/// # fn example(channel: &immring::Channel, token: Token) -> immring::Result<()> {
/// let mut buffer = channel.buffer(4096)?;
/// channel.start(Transfer::write(buffer, token), None)?;
/// buffer[0] = 1;
/// # Ok(()) }
/// ```
///
/// Nor can a slice of it outlive the start:
///
/// ```compile_fail,E0505
/// # use immring::transfer::{Token, Transfer};
/// # fn example(channel: &immring::Channel, token: Token) -> immring::Result<()> {
/// let buffer = channel.buffer(4096)?;
/// let bytes = &buffer[..];
/// channel.start(Transfer::read(token, buffer), None)?;
/// println!("{}", bytes[0]);
/// # Ok(()) }
/// ```
pub struct Buffer {
    /// `None` in the empty one that stands in when a transfer has slices instead.
    pub(super) registration: Option<Box<Registration>>,
    len: usize,
}

impl Buffer {
    pub(super) const NONE: Self = Self { registration: None, len: 0 };

    pub(super) fn new(domain: &Arc<dyn Domain>, len: usize) -> Result<Self> {
        let memory = Memory::map(len)?;
        let registration =
            Registration::new(domain, &memory, 0..memory.len, Access::LOCAL_WRITE, Usage::RELAXED)?;
        Ok(Self { registration: Some(Box::new(registration)), len })
    }

    /// Makes the bytes grantable, without copying them. From then on they are reached by copy
    /// only.
    pub fn into_shared(self) -> SharedBuffer {
        let pages = self.registration.as_ref().map(|it| (it.memory.clone(), it.domain.clone()));
        SharedBuffer { pages, len: self.len }
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        self.registration.as_ref().and_then(|it| it.memory.at(0)).unwrap_or(ptr::dangling_mut())
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the pages are initialised. They have no remote access, and are in no transfer,
        // while anyone can reach the buffer.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).finish_non_exhaustive()
    }
}

/// The part of `len` bytes that `bounds` names.
pub(super) fn resolve(
    bounds: impl RangeBounds<usize>,
    len: usize,
) -> Result<Range<usize>, Refusal> {
    let start = match bounds.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(&before) => before.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match bounds.end_bound() {
        Bound::Included(&last) => last.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(len),
    };
    match (start, end) {
        (Some(start), Some(end)) if start <= end && end <= len => Ok(start..end),
        _ => Err(Refusal::OutsideBuffer),
    }
}
