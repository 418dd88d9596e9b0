//! Memory set aside for a device.

use std::ptr::{NonNull, null_mut};

use crate::{Error, Generation, Result, os};

/// The size of a page of memory.
pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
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
    pub fn new(len: usize) -> Result<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping disturbs nothing.
        let start = unsafe { libc::mmap(null_mut(), len, protection, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(Error::last_os("map memory"));
        }
        let start = os::created("map memory", start.cast())?;
        let mapping = Self { start, len, generation: Generation::current() };
        // Copy-on-write after a fork could leave the device with the child's pages. Leaving a
        // hole instead would crash a child that still has a reference.
        // SAFETY: the range is the mapping just made.
        let code = unsafe { libc::madvise(start.as_ptr().cast(), len, libc::MADV_WIPEONFORK) };
        os::check("keep memory from forked children", code)?;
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
            let code = unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
            os::warn_if_leaked("mapping", code);
        }
    }
}
