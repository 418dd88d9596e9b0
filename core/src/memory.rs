//! The caller's memory, and the areas that a link divides it into.

use core::ptr::NonNull;

use crate::error::SetupError;
use crate::params::{Notify, Offsets, Params};
use crate::provider::{CACHE_LINE, Cache, Local, Remote};
use crate::racy;
use crate::wire::{RECEIVE_BYTES, record};

/// Registered memory, as the CPU and the device each address it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Region {
    /// The first byte for this CPU: a multiple of 8.
    pub start: NonNull<u8>,
    /// The length in bytes.
    pub len: usize,
    /// The first byte for the device.
    pub addr: u64,
    /// The registration's key.
    pub key: u32,
}

/// All that a link needs beyond its fixed state. The two regions do not overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Memory {
    /// The ring that the peer writes: [`Params::exposed_bytes`] long, registered for local and
    /// remote writes, with its **remote** key.
    pub exposed: Region,
    /// The mirror of the peer's ring, and the control buffers: [`Params::private_bytes`] long,
    /// registered for local writes only, with its **local** key.
    pub private: Region,
}

impl Memory {
    /// What `params` come to behind a [`Cache`].
    pub(crate) fn behind_cache(&self, params: &Params) -> Result<Params, SetupError> {
        if matches!(params.notify, Notify::Auto | Notify::Imm) && self.starts_on_lines() {
            Ok(Params { notify: Notify::Imm, ..*params })
        } else {
            Err(SetupError::Incoherent)
        }
    }

    fn starts_on_lines(&self) -> bool {
        (self.exposed.start.addr() | self.private.start.addr()).get().is_multiple_of(CACHE_LINE)
    }
}

/// Pointers and device addresses within a [`Memory`] that was checked against its [`Params`].
///
/// Making a pointer is safe; whoever uses it shows that the offset lies within the area.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Areas {
    memory: Memory,
    offsets: Offsets,
    /// The payload of a record at the start of the ring. Kept, to save each message an addition.
    first_payload: *const u8,
}

impl Areas {
    pub(crate) fn new(memory: Memory, params: &Params) -> Result<Self, SetupError> {
        let fits =
            |region: Region, len| region.len >= len && region.start.addr().get().is_multiple_of(8);
        if fits(memory.exposed, params.exposed_bytes())
            && fits(memory.private, params.private_bytes())
        {
            Ok(Self::from_parts(memory, params.offsets()))
        } else {
            Err(SetupError::Memory)
        }
    }

    /// The caller has checked that the memory holds every area.
    pub(crate) fn from_parts(memory: Memory, offsets: Offsets) -> Self {
        let first_payload = memory.exposed.start.as_ptr().wrapping_add(record::HEADER as usize);
        Self { memory, offsets, first_payload }
    }

    pub(crate) fn parts(&self) -> (Memory, Offsets) {
        (self.memory, self.offsets)
    }

    /// Clears every area, so that no old content can be mistaken for a marker or be read as a
    /// message that the peer announced without writing.
    ///
    /// # Safety
    ///
    /// The memory is valid, and nothing else is using it.
    pub(crate) unsafe fn clear(&self) {
        // SAFETY: `new` checked both lengths; the caller vouches for the rest.
        unsafe {
            racy::fill(self.ring(0), 0, self.offsets.release_marks as usize);
            self.mirror(0).write_bytes(0, self.offsets.end as usize);
        }
    }

    /// Whether what the device writes shares no cache line with what the CPU does.
    pub(crate) fn suit_a_cache(&self) -> bool {
        let Offsets { release_marks, receives, controls, end, .. } = self.offsets;
        let edges = release_marks | receives | controls | end;
        self.memory.starts_on_lines() && (edges as usize).is_multiple_of(CACHE_LINE)
    }

    /// Puts all that this CPU has stored in memory, for the device or for another CPU.
    #[inline(always)]
    pub(crate) fn clean(&self, cache: Option<&dyn Cache>) {
        let Some(cache) = cache else { return };
        for (start, len) in self.spans() {
            // SAFETY: the span is the link's memory.
            unsafe { cache.clean(start, len) };
        }
    }

    /// Forgets what this CPU may have seen here before another gave the link up.
    ///
    /// # Safety
    ///
    /// The areas [suit a cache](Self::suit_a_cache), and this CPU has stored nothing in them.
    #[inline(always)]
    pub(crate) unsafe fn invalidate(&self, cache: &dyn Cache) {
        for (start, len) in self.spans() {
            // SAFETY: passed on to the caller.
            unsafe { cache.invalidate(start, len) };
        }
    }

    fn spans(&self) -> [(*mut u8, usize); 2] {
        let exposed = self.memory.exposed.len.min(self.offsets.release_marks as usize);
        [(self.ring(0), exposed), (self.mirror(0), self.offsets.end as usize)]
    }

    #[inline(always)]
    pub(crate) fn ring(&self, offset: u32) -> *mut u8 {
        self.memory.exposed.start.as_ptr().wrapping_add(offset as usize)
    }

    /// The payload of the record at `offset` in the ring.
    #[inline(always)]
    pub(crate) fn payload(&self, offset: u32) -> *const u8 {
        self.first_payload.wrapping_add(offset as usize)
    }

    pub(crate) fn marker(&self, index: u32) -> *mut u8 {
        self.ring(self.offsets.markers + index)
    }

    /// The ring, as the peer names it.
    pub(crate) fn remote_ring(&self) -> Remote {
        Remote { addr: self.memory.exposed.addr, key: self.memory.exposed.key }
    }

    /// The mirror starts the private region, so this also reaches the offsets below.
    #[inline(always)]
    pub(crate) fn mirror(&self, offset: u32) -> *mut u8 {
        self.memory.private.start.as_ptr().wrapping_add(offset as usize)
    }

    /// A span of the private region, for the device.
    #[inline(always)]
    pub(crate) fn local(&self, offset: u32, len: u32) -> Local {
        let private = &self.memory.private;
        Local { addr: private.addr.wrapping_add(offset.into()), len, key: private.key }
    }

    /// The last byte of the ring's overhang, which no record reaches. iWARP delivers a READ's
    /// answer as a remote write, so it has to land in the exposed region.
    pub(crate) fn spare_byte(&self) -> Local {
        let Remote { addr, key } = self.remote_ring().offset(u64::from(self.offsets.markers) - 1);
        Local { addr, len: 1, key }
    }

    /// Where the markers start, in either region.
    pub(crate) fn markers_offset(&self) -> u32 {
        self.offsets.markers
    }

    pub(crate) fn release_marks(&self) -> *mut u8 {
        self.mirror(self.offsets.release_marks)
    }

    #[inline(always)]
    pub(crate) fn receive_offset(&self, index: u32) -> u32 {
        self.offsets.receives + index * RECEIVE_BYTES
    }

    pub(crate) fn control_offset(&self, index: u32) -> u32 {
        self.offsets.controls + index * RECEIVE_BYTES
    }
}
