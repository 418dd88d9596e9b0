//! One incoming message, still in the ring.

use core::marker::PhantomData;
use core::ptr::NonNull;
use core::{fmt, slice};

use super::engine::Endpoint;
use super::receive::Record;
use crate::racy;

/// A received message. Dropping it gives its room back to the sender.
///
/// Several may be held and dropped in any order, but the ring is reused only up to the oldest.
///
/// The bytes lie where the peer can write, so there is no safe slice of them. A peer that
/// rewrites a message while it is being copied causes wrong bytes, and nothing worse.
pub struct Message<'a> {
    end: NonNull<Endpoint>,
    record: Record,
    link: PhantomData<&'a ()>,
}

impl Message<'_> {
    /// # Safety
    ///
    /// `end` has just handed `record` out, outlives the message, and is otherwise borrowed only
    /// within the link's calls.
    #[inline(always)]
    pub(super) unsafe fn new(end: NonNull<Endpoint>, record: Record) -> Self {
        Self { end, record, link: PhantomData }
    }

    /// The length in bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.record.len
    }

    /// Whether the message has no bytes. It is a message all the same, and not an end.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.record.len == 0
    }

    /// Copies the bytes from `offset` on, as many as `out` takes, and returns how many.
    #[inline(always)]
    pub fn copy_to(&self, offset: usize, out: &mut [u8]) -> usize {
        let available = self.len().saturating_sub(offset);
        let from = self.record.payload.wrapping_add(offset.min(self.len()));
        // Where `out` has a constant length, the first branch compiles to plain moves.
        if out.len() <= available {
            // SAFETY: the span lies within the record, and `out` cannot be in the ring.
            unsafe { racy::copy_out(from, out.as_mut_ptr(), out.len()) };
            out.len()
        } else {
            // SAFETY: as above.
            unsafe { racy::copy_out(from, out.as_mut_ptr(), available) };
            available
        }
    }

    /// The first byte, for a system call or foreign code that copies the message.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.record.payload
    }

    /// The bytes, without a copy.
    ///
    /// # Safety
    ///
    /// The peer obeys the protocol, and so does not write to a message that is held.
    #[inline]
    pub unsafe fn as_bytes(&self) -> &[u8] {
        // SAFETY: the record lies within the ring; the caller vouches that it stays unchanged.
        unsafe { slice::from_raw_parts(self.record.payload, self.len()) }
    }
}

impl Drop for Message<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the link is alive and none of its calls is running, and this ends the message.
        unsafe { self.end.as_mut().release(self.record) };
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message").field("len", &self.record.len).finish_non_exhaustive()
    }
}
