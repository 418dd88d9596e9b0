//! Registered memory that only this end uses.

use std::ops::{Bound, Deref, DerefMut, Range, RangeBounds};
use std::sync::Arc;
use std::{fmt, slice};

use immring_core::provider::Access;

use super::{Refusal, SharedBuffer};
use crate::Result;
use crate::transport::{Domain, Mapping, Registration};

/// Bytes that one channel's device can transfer. A transfer takes the buffer by value, so nothing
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
pub struct Buffer(Box<Parts>);

struct Parts {
    registration: Registration,
    pages: Pages,
}

/// Memory that belongs with one channel.
#[derive(Debug)]
pub(super) struct Pages {
    pub(super) mapping: Arc<Mapping>,
    pub(super) len: usize,
    pub(super) domain: Arc<dyn Domain>,
}

impl Pages {
    pub(super) fn new(domain: &Arc<dyn Domain>, len: usize) -> Result<Self> {
        // Neither a mapping nor a registration can be empty.
        Ok(Self { mapping: Arc::new(Mapping::new(len.max(1))?), len, domain: domain.clone() })
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.mapping.as_ptr().as_ptr()
    }
}

impl Buffer {
    pub(super) fn new(domain: &Arc<dyn Domain>, len: usize) -> Result<Self> {
        let pages = Pages::new(domain, len)?;
        let registration =
            Registration::new(domain, &pages.mapping, 0..pages.mapping.len(), Access::LOCAL_WRITE)?;
        Ok(Self(Box::new(Parts { registration, pages })))
    }

    /// Makes the bytes grantable, without copying them. From then on they are reached by copy
    /// only.
    pub fn into_shared(self) -> SharedBuffer {
        SharedBuffer(self.0.pages)
    }

    pub(super) fn domain(&self) -> &Arc<dyn Domain> {
        &self.0.pages.domain
    }

    pub(super) fn registration(&self) -> &Registration {
        &self.0.registration
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the pages are initialised, have no remote access, and are in no transfer while
        // anyone can reach the buffer.
        unsafe { slice::from_raw_parts(self.0.pages.start(), self.0.pages.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { slice::from_raw_parts_mut(self.0.pages.start(), self.0.pages.len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.0.pages.len).finish_non_exhaustive()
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
