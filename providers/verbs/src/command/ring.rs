//! A driver's ring, mapped into this process.

use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use super::failed;
use crate::{Context, Error, Generation, Result, os};

/// Pages shared with a driver, which a forked child does not inherit. They stay valid after their
/// queue has been destroyed.
#[derive(Debug)]
pub struct MappedRing {
    start: *mut libc::c_void,
    len: usize,
    generation: Generation,
}

// SAFETY: a ring gives out only raw pointers, and any thread may unmap it.
unsafe impl Send for MappedRing {}
// SAFETY: as above.
unsafe impl Sync for MappedRing {}

impl MappedRing {
    /// Maps the `len` bytes that a driver's response placed at `offset`.
    pub fn new(context: &Context, offset: u64, len: usize) -> Result<Self> {
        const ACTION: &str = "map a queue's ring";
        let generation = context.generation();
        generation.check()?;
        let offset = offset.try_into().map_err(|_| libc::EOVERFLOW).map_err(failed(ACTION))?;
        let (fd, access) = (context.command_fd().as_raw_fd(), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: a new mapping disturbs nothing.
        let start = unsafe { libc::mmap(null_mut(), len, access, libc::MAP_SHARED, fd, offset) };
        if start == libc::MAP_FAILED {
            return Err(Error::last_os(ACTION));
        }
        let ring = Self { start, len, generation };
        // A child that posted or polled would corrupt its parent's queue.
        // SAFETY: the range is the mapping just made.
        let code = unsafe { libc::madvise(start, len, libc::MADV_DONTFORK) };
        os::check("keep a ring from forked children", code)?;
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
            os::warn_if_leaked("ring", unsafe { libc::munmap(self.start, self.len) });
        }
    }
}
