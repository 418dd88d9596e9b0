//! One end's segment and ring, in a file that has no name and cannot change its size.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use immring_core::Region;
use immring_shm::{Layout, Segment};
use rustix::fs::{self, MemfdFlags, SealFlags};

use super::inherited::Pages;
use crate::{Error, Result};

/// Enough for the two ends' copies to overlap. Only transfers touch it.
const LANE_BYTES: u32 = 256 << 10;
/// The software domain never issues it.
pub(super) const LINK_KEY: u32 = 0;
/// No registration lies there, and no token that was left blank names it.
const RING_ADDRESS: u64 = 1 << 63;

/// What follows from an end's parameters.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) layout: Layout,
    pub(super) ring_bytes: u32,
}

impl Shape {
    pub(super) fn new(receives: u32, ring_bytes: u32) -> Option<Self> {
        let layout = Layout::new(receives, LANE_BYTES).ok()?;
        // More than the largest ring takes, with its overhang and markers.
        (ring_bytes < 1 << 31).then_some(Self { layout, ring_bytes })
    }

    fn bytes(self) -> usize {
        self.layout.bytes() + self.ring_bytes as usize
    }

    /// Whether a peer's file has this shape for good. A touch beyond its end would raise SIGBUS,
    /// and so might one in a file of huge pages.
    pub(super) fn is_kept_by(self, file: BorrowedFd<'_>) -> bool {
        // Only a memfd has seals, so the other calls reach no file system that could block.
        fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
            && fs::fstatfs(file).is_ok_and(|it| it.f_type as u32 == libc::TMPFS_MAGIC as u32)
            && fs::fstat(file).is_ok_and(|it| it.st_size as u64 == self.bytes() as u64)
    }
}

#[derive(Debug)]
pub(super) struct SharedMapping {
    pages: Pages,
    pub(super) shape: Shape,
}

impl SharedMapping {
    /// Zeroed memory, and the file to pass to the peer.
    pub(super) fn create(shape: Shape) -> Result<(Self, OwnedFd)> {
        let create = || {
            let file =
                fs::memfd_create("immring", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&file, shape.bytes() as u64)?;
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            Ok((Self { pages: Pages::map(file.as_fd(), shape.bytes())?, shape }, file))
        };
        create().map_err(|errno: rustix::io::Errno| Error::os("create shared memory", errno))
    }

    /// The shape [is kept by](Shape::is_kept_by) the file.
    pub(super) fn open(file: BorrowedFd<'_>, shape: Shape) -> Result<Self> {
        let pages = Pages::map(file, shape.bytes());
        Ok(Self { pages: pages.map_err(|errno| Error::os("map the peer's memory", errno))?, shape })
    }

    /// # Safety
    ///
    /// The mapping outlives the segment's use.
    pub(super) unsafe fn segment(&self) -> Segment {
        // SAFETY: it starts a page and is long enough, and the caller vouches for the rest.
        unsafe { Segment::new(self.pages.start, self.shape.layout) }
    }

    pub(super) fn ring(&self) -> Region {
        // SAFETY: the ring follows the segment.
        let start = unsafe { self.pages.start.add(self.shape.layout.bytes()) };
        Region { start, len: self.shape.ring_bytes as usize, addr: RING_ADDRESS, key: LINK_KEY }
    }
}
