//! Access to a ring that is shared with the kernel.

use core::marker::PhantomData;
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32};

use immring_core::layout::siw::{CqControl, Cqe, RecvWqe, SendWqe};

use crate::Ring;

/// A ring of `Entry` that is known to be mapped. Positions are free-running counters.
///
/// The kernel runs on this machine's CPUs, so the language's atomics order its accesses too.
#[derive(Debug)]
pub(crate) struct LiveRing<Entry>(Ring, PhantomData<Entry>);

// SAFETY: a mapping belongs to the process, and this is its only user there.
unsafe impl<Entry> Send for LiveRing<Entry> {}

impl<Entry> LiveRing<Entry> {
    /// # Safety
    ///
    /// `ring` has been checked, and stays mapped for this value alone.
    pub(crate) unsafe fn new(ring: Ring) -> Self {
        Self(ring, PhantomData)
    }

    #[inline]
    pub(crate) fn description(&self) -> Ring {
        self.0
    }

    #[inline]
    pub(crate) fn slot(&self, position: u32) -> *mut Entry {
        let index = position & self.0.slots.wrapping_sub(1);
        // SAFETY: a masked index names an entry of the mapping.
        unsafe { self.0.entries.cast::<Entry>().add(index as usize) }
    }
}

impl LiveRing<SendWqe> {
    #[inline]
    pub(crate) fn flags(&self, position: u32) -> &AtomicU16 {
        // SAFETY: an aligned field of the mapping, which the kernel also loads and stores whole.
        unsafe { AtomicU16::from_ptr((&raw mut (*self.slot(position)).flags).cast()) }
    }
}

impl LiveRing<RecvWqe> {
    #[inline]
    pub(crate) fn flags(&self, position: u32) -> &AtomicU16 {
        // SAFETY: an aligned field of the mapping, which the kernel also loads and stores whole.
        unsafe { AtomicU16::from_ptr((&raw mut (*self.slot(position)).flags).cast()) }
    }
}

impl LiveRing<Cqe> {
    #[inline]
    pub(crate) fn flags(&self, position: u32) -> &AtomicU8 {
        // SAFETY: a byte of the mapping.
        unsafe { AtomicU8::from_ptr(&raw mut (*self.slot(position)).flags) }
    }

    #[inline]
    pub(crate) fn notify(&self) -> &AtomicU32 {
        // SAFETY: the mapping of a completion ring ends with this aligned word, which the kernel
        // also loads and stores whole.
        unsafe {
            let control = self.slot(0).add(self.0.slots as usize).cast::<CqControl>();
            AtomicU32::from_ptr((&raw mut (*control).notify).cast())
        }
    }
}
