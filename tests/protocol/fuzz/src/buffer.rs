//! Memory for queues that no device owns.

use std::alloc::{Layout, alloc_zeroed, dealloc};

use arbitrary::{Result, Unstructured};

/// An allocation of exactly its size, so that AddressSanitizer sees any access beyond it.
pub(crate) struct Buffer {
    pub(crate) start: *mut u8,
    layout: Layout,
}

impl Buffer {
    pub(crate) fn new(len: usize) -> Self {
        Self::aligned(len, 64)
    }

    pub(crate) fn aligned(len: usize, align: usize) -> Self {
        let layout = Layout::from_size_align(len.max(1), align).unwrap();
        // SAFETY: the size is not zero.
        let start = unsafe { alloc_zeroed(layout) };
        assert!(!start.is_null());
        Self { start, layout }
    }

    pub(crate) fn filled(self, from: usize, input: &mut Unstructured<'_>) -> Result<Self> {
        // SAFETY: the whole allocation, which is initialised and not yet shared.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.start, self.layout.size()) };
        input.fill_buffer(&mut bytes[from..])?;
        Ok(self)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is the allocation of `new`.
        unsafe { dealloc(self.start, self.layout) };
    }
}
