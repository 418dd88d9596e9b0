//! The bytes of one write: small pieces gathered in scratch space, and large ones where they are.

use core::mem::MaybeUninit;
use core::slice;

use immring_core::racy;

use crate::io::Span;

pub(crate) struct Batch<'a> {
    spans: &'a mut [MaybeUninit<Span>],
    span_count: usize,
    /// A pointer, since spans point into it too.
    gathered: *mut u8,
    gathered_len: usize,
    capacity: usize,
    /// Whether the last span is the end of what has been gathered.
    is_gathering: bool,
    len: usize,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(scratch: &'a mut [MaybeUninit<u8>]) -> Self {
        let (spans, bytes) = scratch.split_at_mut(scratch.len() / 8);
        Self {
            // SAFETY: any bytes make a `MaybeUninit`.
            spans: unsafe { spans.align_to_mut().1 },
            span_count: 0,
            gathered: bytes.as_mut_ptr().cast(),
            gathered_len: 0,
            capacity: bytes.len(),
            is_gathering: false,
            len: 0,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn spans(&self) -> &[Span] {
        // SAFETY: `refer` has written this many.
        unsafe { slice::from_raw_parts(self.spans.as_ptr().cast(), self.span_count) }
    }

    /// All that has been copied, in order.
    pub(crate) fn gathered(&self) -> &[u8] {
        // SAFETY: `gather` has written this many, in scratch space that `self` has borrowed.
        unsafe { slice::from_raw_parts(self.gathered, self.gathered_len) }
    }

    /// Copies as much as fits, and returns whether that was all.
    pub(crate) fn copy(&mut self, bytes: &[u8]) -> bool {
        // SAFETY: `gather` passes room for `len` bytes, which is at most what `bytes` has.
        self.gather(bytes.len(), |to, len| unsafe {
            to.copy_from_nonoverlapping(bytes.as_ptr(), len)
        })
    }

    /// The same, for bytes that another thread may be writing.
    ///
    /// # Safety
    ///
    /// The span can be read.
    pub(crate) unsafe fn copy_span(&mut self, span: Span) -> bool {
        // SAFETY: as in `copy`.
        self.gather(span.len, |to, len| unsafe { racy::copy(span.start, to, len) })
    }

    /// Adds a span without copying it, and returns whether there was room.
    pub(crate) fn refer(&mut self, span: Span) -> bool {
        let Some(free) = self.spans.get_mut(self.span_count) else { return false };
        free.write(span);
        self.span_count += 1;
        self.len += span.len;
        self.is_gathering = false;
        true
    }

    fn gather(&mut self, wanted: usize, fill: impl FnOnce(*mut u8, usize)) -> bool {
        let len = wanted.min(self.capacity - self.gathered_len);
        let start = self.gathered.wrapping_add(self.gathered_len);
        if len == 0 {
            return wanted == 0;
        }
        if !self.is_gathering && !self.refer(Span { start, len: 0 }) {
            return false;
        }
        let Some(last) = self.spans.get_mut(self.span_count - 1) else { return false };
        // SAFETY: `refer` has written it.
        unsafe { last.assume_init_mut() }.len += len;
        fill(start, len);
        self.gathered_len += len;
        self.len += len;
        self.is_gathering = true;
        len == wanted
    }
}
