//! Access to a ring that is shared with the kernel.

use core::mem::offset_of;
use core::sync::atomic::{AtomicU32, Ordering};

use immring_core::layout::rxe::RingHeader;

use crate::Ring;

/// A ring that is known to be mapped. Positions are free-running counters.
///
/// The kernel runs on this machine's CPUs, so the language's atomics order its accesses too.
#[derive(Debug)]
pub(crate) struct LiveRing(Ring);

// SAFETY: a mapping belongs to the process, and this is its only user there.
unsafe impl Send for LiveRing {}

impl LiveRing {
    /// # Safety
    ///
    /// `ring` has been checked, and stays mapped for this value alone.
    pub(crate) unsafe fn new(ring: Ring) -> Self {
        Self(ring)
    }

    pub(crate) fn description(&self) -> Ring {
        self.0
    }

    #[inline]
    pub(crate) fn slot<T>(&self, position: u32) -> *mut T {
        let offset = self.index(position) as usize * self.0.slot_size as usize;
        // SAFETY: a masked index names a slot of the mapping.
        unsafe { self.0.header.add(size_of::<RingHeader>() + offset).cast() }
    }

    /// Gives the kernel every entry before `position`.
    #[inline]
    pub(crate) fn produce_until(&self, position: u32) {
        self.word(offset_of!(RingHeader, producer)).store(self.index(position), Ordering::Release);
    }

    /// Whether the kernel has filled the slot at `position`, the oldest one not consumed.
    #[inline]
    pub(crate) fn is_filled(&self, position: u32) -> bool {
        self.word(offset_of!(RingHeader, producer)).load(Ordering::Acquire) != self.index(position)
    }

    /// Returns every slot before `position` to the kernel.
    #[inline]
    pub(crate) fn consume_until(&self, position: u32) {
        self.word(offset_of!(RingHeader, consumer)).store(self.index(position), Ordering::Release);
    }

    #[inline]
    fn index(&self, position: u32) -> u32 {
        position & self.0.slots.wrapping_sub(1)
    }

    #[inline]
    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: both callers' offsets are aligned words of the header, which the kernel also
        // loads and stores whole.
        unsafe { AtomicU32::from_ptr(self.0.header.add(offset).cast()) }
    }
}
