//! Memory, and the registrations that keep it alive.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, mem};

use immring_core::provider::{Access, Remote};
use immring_core::racy;

use super::{Domain, Generation, Keys, Mapping, Usage};
use crate::Result;

/// Bytes that stay in place for as long as this is kept.
pub(crate) struct Memory {
    pub(crate) place: Place,
    pub(crate) len: usize,
    pub(crate) generation: Generation,
    /// Whether it is a [`Mapping`].
    is_mapping: bool,
    /// It is only ever dropped.
    _owner: AssertUnwindSafe<Box<dyn Send>>,
}

#[derive(Debug)]
pub(crate) enum Place {
    Writable(NonNull<u8>),
    ReadOnly(NonNull<u8>),
    /// From this offset of a descriptor. The CPU never touches it.
    DmaBuf(OwnedFd, u64),
}

// SAFETY: it gives out only raw pointers, and no reference to the owner.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// # Safety
    ///
    /// `len` bytes at `place` are valid, and used through this value alone, until `owner` is dropped.
    pub(crate) unsafe fn new(place: Place, len: usize, owner: impl Send + 'static) -> Arc<Self> {
        Arc::new(Self::owned_by(Box::new(owner), place, len))
    }

    fn owned_by(owner: Box<dyn Send>, place: Place, len: usize) -> Self {
        let generation = Generation::current();
        Self { place, len, generation, is_mapping: false, _owner: AssertUnwindSafe(owner) }
    }

    /// Zeroed pages that share nothing with the heap.
    pub(crate) fn map(len: usize) -> Result<Arc<Self>> {
        // A mapping cannot be empty.
        let mapping = Mapping::new(len.max(1))?;
        let (place, len) = (Place::Writable(mapping.as_ptr()), mapping.len());
        Ok(Arc::new(Self { is_mapping: true, ..Self::owned_by(Box::new(mapping), place, len) }))
    }

    /// The byte at `offset`, unless it is not for the CPU.
    #[inline]
    pub(crate) fn at(&self, offset: usize) -> Option<*mut u8> {
        match self.place {
            Place::Writable(start) | Place::ReadOnly(start) => {
                Some(start.as_ptr().wrapping_add(offset))
            }
            Place::DmaBuf(..) => None,
        }
    }

    #[inline]
    pub(crate) fn is_read_only(&self) -> bool {
        matches!(self.place, Place::ReadOnly(_))
    }

    /// Copies from `offset` within `range` on, as much as `out` takes, and returns how much.
    ///
    /// # Safety
    ///
    /// `range` lies in the memory, and no `&mut` covers any of it.
    pub(crate) unsafe fn copy_to(
        &self,
        range: Range<usize>,
        offset: usize,
        out: &mut [u8],
    ) -> usize {
        let Some((start, count)) = self.span(range, offset, out.len()) else { return 0 };
        // SAFETY: passed on to the caller.
        unsafe { racy::copy(start, out.as_mut_ptr(), count) };
        count
    }

    /// Copies as much of `bytes` as fits to `offset` within `range` on, and returns how much.
    ///
    /// # Safety
    ///
    /// `range` lies in the memory, and unless that is read-only, no reference covers any of it.
    pub(crate) unsafe fn copy_from(
        &self,
        range: Range<usize>,
        offset: usize,
        bytes: &[u8],
    ) -> usize {
        let span = self.span(range, offset, bytes.len()).filter(|_| !self.is_read_only());
        let Some((start, count)) = span else { return 0 };
        // SAFETY: passed on to the caller.
        unsafe { racy::copy(bytes.as_ptr(), start, count) };
        count
    }

    fn span(&self, range: Range<usize>, offset: usize, wanted: usize) -> Option<(*mut u8, usize)> {
        let left = range.len().checked_sub(offset)?;
        Some((self.at(range.start + offset)?, wanted.min(left)))
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes, {:?}", self.len, self.place)
    }
}

/// A range that devices may use. It keeps the memory alive.
#[derive(Debug)]
pub(crate) struct Registration {
    pub(crate) keys: Keys,
    pub(crate) domain: Arc<dyn Domain>,
    pub(crate) memory: Arc<Memory>,
    ended: bool,
}

impl Registration {
    /// `range` is not empty, and lies in `memory`. That is writable if `access` allows writes.
    pub(crate) fn new(
        domain: &Arc<dyn Domain>,
        memory: &Arc<Memory>,
        range: Range<usize>,
        access: Access,
        mut usage: Usage,
    ) -> Result<Self> {
        usage.set(Usage::MAPPING, memory.is_mapping);
        memory.generation.check()?;
        assert!(range.start < range.end && range.end <= memory.len);
        assert!(!(memory.is_read_only() && access.contains(Access::LOCAL_WRITE)));
        let keys = match &memory.place {
            // SAFETY: the range lies in memory that is kept until it is deregistered.
            Place::Writable(start) | Place::ReadOnly(start) => unsafe {
                let bytes = NonNull::slice_from_raw_parts(start.add(range.start), range.len());
                domain.register_with(bytes, access, usage)
            },
            Place::DmaBuf(fd, offset) => {
                let offset = offset.saturating_add(range.start as u64);
                domain.register_dma_buf(fd.as_fd(), offset, range.len(), access)
            }
        }?;
        Ok(Self { keys, domain: domain.clone(), memory: memory.clone(), ended: false })
    }

    #[inline]
    pub(crate) fn remote(&self) -> Remote {
        Remote { addr: self.keys.addr, key: self.keys.remote }
    }

    /// As dropping does, but says whether it worked.
    pub(crate) fn end(&mut self) -> Result<()> {
        if mem::replace(&mut self.ended, true) {
            return Ok(());
        }
        self.memory.generation.check()?;
        self.domain.deregister(self.keys).inspect_err(|_| mem::forget(self.memory.clone()))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        _ = self.end();
    }
}
