//! Memory set aside for a device.

use std::ptr::{NonNull, null_mut};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

use crate::{Generation, Result, os};

/// The size of a page of memory.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// Zeroed pages that share nothing with the heap, and in which a forked child finds only zeros.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    generation: Generation,
}

// SAFETY: a mapping gives out only raw pointers, and any thread may unmap it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

#[allow(clippy::len_without_is_empty, reason = "a mapping is never empty")]
impl Mapping {
    /// Maps `len` bytes, which must not be zero.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if the kernel refuses.
    pub fn new(len: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new anonymous mapping disturbs nothing.
        let start = unsafe { mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE) }
            .map_err(os::failed("map memory"))?;
        let start = os::created("map memory", start.cast())?;
        let mapping = Self { start, len, generation: Generation::current() };
        // Copy-on-write after a fork could leave the device with the child's pages. Leaving a
        // hole instead would crash a child that still has a reference.
        // SAFETY: the range is the mapping just made.
        unsafe { madvise(start.as_ptr().cast(), len, Advice::LinuxWipeOnFork) }
            .map_err(os::failed("keep memory from forked children"))?;
        Ok(mapping)
    }

    /// The first byte, which starts a page.
    #[inline]
    pub fn as_ptr(&self) -> NonNull<u8> {
        self.start
    }

    /// The length that was asked for.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The process whose device may use the memory.
    #[inline]
    pub fn generation(&self) -> Generation {
        self.generation
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // With RDMAV_FORK_SAFE, a child has holes here, which something else may have filled.
        if self.generation.is_current() {
            // SAFETY: the mapping is ours, and every registration of it has ended.
            unsafe { os::unmap("mapping", self.start.as_ptr().cast(), self.len) };
        }
    }
}
