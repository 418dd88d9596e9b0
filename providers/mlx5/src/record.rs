//! Doorbell records: the counters that the device reads from ordinary memory.

use core::ptr::NonNull;

use volatile::VolatilePtr;

/// Stores `value` in the field at `offset`, in one piece, as the device may read at any moment.
/// Returns the field, for a cache to clean.
///
/// # Safety
///
/// `record` is mapped and aligned to 4, and `offset` is that of one of its fields.
#[inline(always)]
pub(crate) unsafe fn publish<Record>(
    record: NonNull<Record>,
    offset: usize,
    value: u32,
) -> *const u8 {
    // SAFETY: the caller's promise; every field of a record is a big-endian `u32`.
    unsafe {
        let field = record.byte_add(offset).cast();
        VolatilePtr::new(field).write(value.to_be());
        field.as_ptr().cast()
    }
}
