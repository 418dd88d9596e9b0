//! A driver's ring, mapped into this process.

use std::ffi::c_void;
use std::ptr::null_mut;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};

use crate::{Context, Generation, Result, os};

/// Pages shared with a driver, which a forked child does not inherit. They stay valid after their
/// queue has been destroyed.
#[derive(Debug)]
pub struct MappedRing {
    start: *mut c_void,
    len: usize,
    generation: Generation,
}

// SAFETY: a ring gives out only raw pointers, and any thread may unmap it.
unsafe impl Send for MappedRing {}
// SAFETY: as above.
unsafe impl Sync for MappedRing {}

impl MappedRing {
    /// Maps the `len` bytes that a driver's response placed at `offset`.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if the kernel refuses, or
    /// [`Error::Forked`](crate::Error::Forked) in a forked child.
    pub fn new(context: &Context, offset: u64, len: usize) -> Result<Self> {
        let generation = context.generation();
        generation.check()?;
        let (fd, access) = (context.command_fd(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping disturbs nothing.
        let start = unsafe { mmap(null_mut(), len, access, MapFlags::SHARED, fd, offset) }
            .map_err(os::failed("map a queue's ring"))?;
        let ring = Self { start, len, generation };
        // A child that posted or polled would corrupt its parent's queue.
        // SAFETY: the range is the mapping just made.
        unsafe { madvise(start, len, Advice::LinuxDontFork) }
            .map_err(os::failed("keep a ring from forked children"))?;
        Ok(ring)
    }

    /// The first byte, which starts a page.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.cast()
    }
}

impl Drop for MappedRing {
    fn drop(&mut self) {
        // In a child, something else may have taken these addresses.
        if self.generation.is_current() {
            // SAFETY: the mapping is ours, and is unmapped once.
            unsafe { os::unmap("ring", self.start, self.len) };
        }
    }
}
