//! Keeping a link's memory in step with the device, behind a [`Cache`]. Without one, none of this
//! leaves any code.
//!
//! Only [`Mode::Imm`] can work. The others store to the incoming ring, in lines that the device may
//! be writing too.

use super::engine::Endpoint;
use crate::error::Violation;
use crate::provider::{Cache, Local};
use crate::terms::Mode;
use crate::wire::{RECEIVE_BYTES, control};

impl Endpoint {
    /// A span of the private region, for the device to read.
    #[inline(always)]
    pub(super) fn registered(&self, offset: u32, len: u32, cache: Option<&dyn Cache>) -> Local {
        if let Some(cache) = cache {
            // SAFETY: the span lies in the link's memory.
            unsafe { cache.clean(self.areas.mirror(offset), len as usize) };
        }
        self.areas.local(offset, len)
    }

    /// Precedes a look at the oldest receive buffer.
    #[inline(always)]
    pub(super) fn refresh_received(&self, cache: Option<&dyn Cache>) {
        if let Some(cache) = cache {
            let buffer = self.areas.mirror(self.areas.receive_offset(self.state.next_receive));
            // SAFETY: the buffer has its lines to itself, and only the device writes it.
            unsafe { cache.invalidate(buffer, RECEIVE_BYTES as usize) };
        }
    }

    /// Refreshes a SEND of `len` bytes, and refuses records in it, which would go to the ring.
    #[inline(always)]
    pub(super) fn admit_send(&self, len: u32, cache: Option<&dyn Cache>) -> Result<(), Violation> {
        self.refresh_received(cache);
        // SAFETY: the receive has just completed.
        if cache.is_some() && !control::parse(unsafe { self.received(len) })?.records.is_empty() {
            return Err(Violation::WrongMode);
        }
        Ok(())
    }

    /// Follows an announcement, before which `known` bytes had arrived.
    #[inline(always)]
    pub(super) fn refresh_arrivals(&self, known: u32, cache: Option<&dyn Cache>) {
        let Some(cache) = cache else { return };
        let (inbox, ring_size) = (&self.state.inbox, self.terms.ring_size);
        let start = (inbox.next + known) & (ring_size - 1);
        let end = start + inbox.arrived.saturating_sub(known);
        // Bytes past the ring's end lie in the overhang up to the end of a record, and then at its
        // start. Only the headers could tell which, so both places are taken.
        let overhang_end = ring_size + Mode::Imm.record_size(self.terms.max_message);
        // SAFETY: both spans lie in the ring or its overhang, which only the device writes.
        unsafe {
            cache.invalidate(self.areas.ring(start), (end.min(overhang_end) - start) as usize);
            if end > ring_size {
                cache.invalidate(self.areas.ring(0), (end - ring_size) as usize);
            }
        }
    }
}
