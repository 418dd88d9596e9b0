//! Memory set aside for a device.

use std::ptr::{NonNull, null_mut};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

use crate::{Generation, Result, os};

/// A transparent huge page, where ordinary ones have 4 KiB.
const HUGE_PAGE: usize = 2 << 20;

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
    /// Maps `len` bytes, which must not be zero. From 2 MiB it asks for huge pages, of which a NIC
    /// has fewer to translate, and takes a whole number of them.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if the kernel refuses.
    pub fn new(len: usize) -> Result<Self> {
        let extent = extent(len);
        let start = if len < HUGE_PAGE { map(extent) } else { map_huge(extent) }?;
        let mapping = Self { start, len, generation: Generation::current() };
        // Copy-on-write after a fork could leave the device with the child's pages. Leaving a
        // hole instead would crash a child that still has a reference.
        // SAFETY: the range is the mapping just made.
        unsafe { madvise(start.as_ptr().cast(), extent, Advice::LinuxWipeOnFork) }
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
            unsafe { os::unmap("mapping", self.start.as_ptr().cast(), extent(self.len)) };
        }
    }
}

/// A registration has one page size throughout, so a tail of small pages would undo the large ones.
fn extent(len: usize) -> usize {
    len.checked_next_multiple_of(HUGE_PAGE).filter(|_| len >= HUGE_PAGE).unwrap_or(len)
}

fn map(len: usize) -> Result<NonNull<u8>> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new anonymous mapping disturbs nothing.
    let start = unsafe { mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE) };
    os::created("map memory", start.map_err(os::failed("map memory"))?.cast())
}

/// Maps one huge page too many, and keeps the `len` bytes that start on a boundary.
fn map_huge(len: usize) -> Result<NonNull<u8>> {
    let first = map(len.saturating_add(HUGE_PAGE))?;
    let before = first.addr().get().wrapping_neg() % HUGE_PAGE;
    // SAFETY: each range is part of the mapping just made.
    unsafe {
        let start = first.add(before);
        if before > 0 {
            os::unmap("mapping", first.as_ptr().cast(), before);
        }
        os::unmap("mapping", start.add(len).as_ptr().cast(), HUGE_PAGE - before);
        // A kernel without huge pages refuses, and small ones work too.
        _ = madvise(start.as_ptr().cast(), len, Advice::LinuxHugepage);
        Ok(start)
    }
}
