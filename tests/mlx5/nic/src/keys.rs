//! Registered memory.

use crate::Violation;
use crate::dma::Span;
use crate::table::Table;

/// Access flags, with the values that verbs gives them.
pub mod access {
    /// The NIC may write here on behalf of a local request.
    pub const LOCAL_WRITE: u32 = 1;
    /// A peer may WRITE.
    pub const REMOTE_WRITE: u32 = 2;
    /// A peer may READ.
    pub const REMOTE_READ: u32 = 4;
    /// A peer may use atomics.
    pub const REMOTE_ATOMIC: u32 = 8;
    /// WRITEs may land in any order.
    pub const RELAXED_ORDERING: u32 = 1 << 20;
    pub(crate) const LOCAL_READ: u32 = 0;
}

/// A registration. One key serves as both lkey and rkey, as on mlx5.
#[derive(Clone, Copy, Debug)]
pub struct MemoryRegion {
    /// Where the memory is.
    pub start: *mut u8,
    /// Its length in bytes.
    pub len: usize,
    /// The address by which requests name its first byte.
    pub iova: u64,
    /// Its protection domain.
    pub pd: u32,
    /// Flags from [`access`].
    pub access: u32,
}

/// A range as a request names it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Keyed {
    pub(crate) key: u32,
    pub(crate) address: u64,
    pub(crate) len: u32,
}

impl Keyed {
    /// Decodes `mlx5_wqe_data_seg`.
    pub(crate) fn from_data_segment(segment: Span) -> Self {
        Self { len: segment.be32(0), key: segment.be32(4), address: segment.be64(8) }
    }
}

impl Table<'_, MemoryRegion> {
    pub(crate) fn translate(&self, range: Keyed, pd: u32, needs: u32) -> Result<Span, Violation> {
        let region = self.get(range.key).ok_or(Violation::UnknownKey)?;
        if region.pd != pd {
            return Err(Violation::WrongProtectionDomain);
        }
        if region.access & needs != needs {
            return Err(Violation::AccessDenied);
        }
        let offset = range.address.checked_sub(region.iova).ok_or(Violation::OutOfBounds)?;
        if offset.saturating_add(range.len.into()) > region.len as u64 {
            return Err(Violation::OutOfBounds);
        }
        // SAFETY: `Nic::register` requires the region to stay valid while it is in the table.
        let whole = unsafe { Span::new(region.start, region.len) };
        Ok(whole.part(offset as usize, range.len as usize))
    }
}
