//! Room for one outgoing message.

use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;
use core::{fmt, slice};

use super::engine::Endpoint;
use super::fast::Path;
use super::send::write_header;
use crate::flow::Phase;

/// Reserved room for one message, to be filled in place. Dropping it sends nothing.
///
/// It starts out holding zeros, or bytes of this channel's earlier slots.
#[must_use = "a slot sends nothing unless it is committed"]
pub struct Slot<'a> {
    end: NonNull<Endpoint>,
    payload: *mut u8,
    len: u32,
    path: Path,
    link: PhantomData<&'a mut [u8]>,
}

impl Slot<'_> {
    /// # Safety
    ///
    /// `end` outlives the slot and is otherwise borrowed only within the link's calls. A record
    /// of `len` has room at its tail, and no other slot is open. `path` has found that room.
    #[inline(always)]
    pub(super) unsafe fn open(mut end: NonNull<Endpoint>, len: u32, path: Path) -> Self {
        // SAFETY: passed on to the caller.
        let endpoint = unsafe { end.as_mut() };
        endpoint.state.phase.insert(Phase::RESERVED);
        let mut slot = Self { payload: endpoint.payload(), end, len, path, link: PhantomData };
        slot.set_len(len);
        slot
    }

    /// `len` is no more than was reserved.
    #[inline(always)]
    fn set_len(&mut self, len: u32) {
        self.len = len;
        // SAFETY: the slot's record is at the tail, and has room.
        unsafe { write_header(self.payload, len) };
    }

    /// Shortens the message to `len` bytes. Does nothing if it is no longer than that.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.set_len(len.min(self.len as usize) as u32);
    }

    /// Queues the message. The next flush sends all queued messages as one.
    #[inline(always)]
    pub fn commit(mut self) {
        // SAFETY: the room was reserved, the tail has not moved since, and this ends the slot.
        unsafe { self.end.as_mut().commit(self.len, self.path) };
    }
}

impl Drop for Slot<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the link is alive, and none of its calls is running on this thread.
        unsafe { self.end.as_mut() }.state.phase.remove(Phase::RESERVED);
    }
}

impl Deref for Slot<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the mirror is initialised and has no remote access, and this span is the slot's.
        unsafe { slice::from_raw_parts(self.payload, self.len as usize) }
    }
}

impl DerefMut for Slot<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { slice::from_raw_parts_mut(self.payload, self.len as usize) }
    }
}

impl fmt::Debug for Slot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").field("len", &self.len).finish_non_exhaustive()
    }
}
