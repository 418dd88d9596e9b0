//! A data cache that the device does not snoop.

/// The longest line that a [`Cache`] may have. Behind one, memory is aligned to this.
pub const CACHE_LINE: usize = 64;

/// Moves bytes between memory and a data cache that the device does not see.
///
/// A queue pair that [has one](super::QueuePair::cache) cleans what it and its link have written
/// before the device may read it, and invalidates what the device has written before reading it.
/// They never invalidate a line that they have dirtied, nor dirty one that the device writes.
///
/// Both methods round their range out to whole lines. It may be empty. They know their
/// [caller](core::panic::Location::caller), so that a port can be traced.
///
/// # Safety
///
/// A line has 32 or [`CACHE_LINE`] bytes. Each method has finished its work when it returns,
/// and stops the compiler from moving memory accesses across it. Neither calls back into the link.
pub unsafe trait Cache {
    /// Writes the range's dirty lines to memory.
    ///
    /// # Safety
    ///
    /// The range is mapped.
    #[track_caller]
    unsafe fn clean(&self, start: *const u8, len: usize);

    /// Forgets the range's lines, so that the next load comes from memory.
    ///
    /// # Safety
    ///
    /// The range is mapped, and none of its lines is dirty.
    #[track_caller]
    unsafe fn invalidate(&self, start: *const u8, len: usize);
}
