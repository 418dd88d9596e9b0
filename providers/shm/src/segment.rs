//! The shared memory through which one end receives.
//!
//! ```text
//! control | a notice for each receive | a buffer for each receive | request lane | answer lane
//! ```

use core::ptr::NonNull;
use core::sync::atomic::AtomicU32;

use crate::doorbell::Flag;
use crate::lane::{Cursors, Lane};

/// The longest SEND that has a buffer: as long as any that a link posts.
pub(crate) const SHORT_SEND: u32 = 256;

/// Keeps words that different ends write apart. CPUs fetch cache lines in pairs.
#[repr(C, align(128))]
pub(crate) struct Line<T>(pub(crate) T);

/// Words that seldom change, so that either end can look at them for each message.
#[repr(C)]
pub(crate) struct Signs {
    /// Raised while the owner's port is armed.
    pub(crate) port: Flag,
    /// Raised while the owner's engine wants to be told of work.
    pub(crate) engine: Flag,
    /// Zero while the connection lasts. Then either end says here why it has ended.
    pub(crate) ending: AtomicU32,
    /// No receive that the owner has waiting is shorter.
    pub(crate) shortest_receive: AtomicU32,
}

#[repr(C)]
struct Control {
    signs: Line<Signs>,
    receives_posted: Line<AtomicU32>,
    requests: Cursors,
    answers: Cursors,
}

/// What the peer has done with one receive.
#[repr(C, align(16))]
pub(crate) struct Notice {
    /// The receive's number and the notice's kind, stored last.
    pub(crate) tag: AtomicU32,
    /// The immediate, or the SEND's length.
    pub(crate) value: AtomicU32,
    /// With [`Notice::BEHIND`], the position that the request lane must reach first.
    pub(crate) behind: AtomicU32,
    /// The low half of the address of an immediate's WRITE. It is only a hint for a prefetch.
    pub(crate) place: AtomicU32,
}

impl Notice {
    pub(crate) const IMMEDIATE: u32 = 1;
    /// A SEND whose bytes are in the receive's buffer.
    pub(crate) const SHORT_SEND: u32 = 2;
    /// A SEND whose bytes come through the request lane.
    pub(crate) const LONG_SEND: u32 = 3;
    /// Added to a kind while earlier WRITEs are in the request lane.
    pub(crate) const BEHIND: u32 = 4;
    /// The bits of a tag that are not the receive's number.
    pub(crate) const KIND: u32 = 7;

    #[inline(always)]
    pub(crate) const fn tag(receive: u32, kind: u32) -> u32 {
        (receive << Self::KIND.count_ones()) | kind
    }
}

/// The sizes of a segment. The two ends of a connection may choose different ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Layout {
    receives: u32,
    lane_bytes: u32,
}

/// Why sizes were refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum BadLayout {
    #[error("a segment has at most 32,768 receives")]
    Receives,
    #[error("a lane's size is a power of two from 512 bytes to 16 MiB")]
    LaneBytes,
    #[error("a port needs storage for each receive of its segment")]
    Storage,
}

impl Layout {
    /// Eight receives and the shortest lanes, in less than 4 KiB.
    pub const SMALLEST: Self = Self { receives: 8, lane_bytes: 512 };

    /// A segment for at least `receives` receives. Each of its two lanes holds `lane_bytes` on
    /// their way to memory outside the window.
    ///
    /// # Errors
    ///
    /// If either size is beyond its limits, which the error states.
    pub const fn new(receives: u32, lane_bytes: u32) -> Result<Self, BadLayout> {
        let least = Self::SMALLEST;
        if receives > 32_768 {
            return Err(BadLayout::Receives);
        }
        if !lane_bytes.is_power_of_two() || lane_bytes < least.lane_bytes || lane_bytes > 16 << 20 {
            return Err(BadLayout::LaneBytes);
        }
        let receives = if receives < least.receives { least.receives } else { receives };
        Ok(Self { receives: receives.next_power_of_two(), lane_bytes })
    }

    /// How many receives may be posted at once.
    pub const fn receives(self) -> usize {
        self.receives as usize
    }

    /// The size of the segment.
    pub const fn bytes(self) -> usize {
        self.lanes_offset() + 2 * self.lane_bytes as usize
    }

    const fn buffers_offset(self) -> usize {
        size_of::<Control>() + self.receives() * size_of::<Notice>()
    }

    const fn lanes_offset(self) -> usize {
        self.buffers_offset() + self.receives() * SHORT_SEND as usize
    }
}

/// One end's shared memory, as this processor addresses it.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: the memory is only ever accessed atomically, from whichever thread.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// The memory at `start`. It is to be zeroed before either end first uses it, and serves one
    /// connection. Both ends must have the same byte order, and coherent caches.
    ///
    /// # Safety
    ///
    /// `start` is a multiple of 128, and leads to [`Layout::bytes`] of initialised memory that no
    /// reference covers. That stays mapped for as long as a port or an engine has the segment.
    pub const unsafe fn new(start: NonNull<u8>, layout: Layout) -> Self {
        Self { start, layout }
    }

    #[inline(always)]
    pub(crate) fn receives(&self) -> u32 {
        self.layout.receives
    }

    /// Where the receive with this number has its notice, buffer and storage.
    #[inline(always)]
    pub(crate) fn slot(&self, receive: u32) -> usize {
        (receive & (self.layout.receives - 1)) as usize
    }

    #[inline(always)]
    fn control(&self) -> &Control {
        // SAFETY: it starts the segment, is aligned, and has only atomic fields.
        unsafe { self.start.cast().as_ref() }
    }

    #[inline(always)]
    pub(crate) fn signs(&self) -> &Signs {
        &self.control().signs.0
    }

    /// How many receives the owner has ever posted.
    #[inline(always)]
    pub(crate) fn receives_posted(&self) -> &AtomicU32 {
        &self.control().receives_posted.0
    }

    #[inline(always)]
    pub(crate) fn notice(&self, receive: u32) -> &Notice {
        // SAFETY: the slot is within the array, which is aligned and has only atomic fields.
        unsafe { self.start.add(size_of::<Control>()).cast().add(self.slot(receive)).as_ref() }
    }

    /// A receive's [`SHORT_SEND`] bytes.
    #[inline(always)]
    pub(crate) fn buffer(&self, receive: u32) -> *mut u8 {
        let offset = self.layout.buffers_offset() + self.slot(receive) * SHORT_SEND as usize;
        self.start.as_ptr().wrapping_add(offset)
    }

    /// Whether the request lane seems to hold something. The peer can make this wrong.
    #[inline(always)]
    pub(crate) fn has_requests(&self) -> bool {
        self.control().requests.differ()
    }

    /// The peer's requests for the owner's memory.
    pub(crate) fn requests(&self) -> Lane {
        self.lane(&self.control().requests, 0)
    }

    /// The answers to the owner's READs and atomics. Having a lane of their own, they never wait
    /// behind a request, so two ends that read from each other cannot deadlock.
    pub(crate) fn answers(&self) -> Lane {
        self.lane(&self.control().answers, 1)
    }

    fn lane(&self, cursors: &Cursors, nth: usize) -> Lane {
        let size = self.layout.lane_bytes;
        let offset = self.layout.lanes_offset() + nth * size as usize;
        // SAFETY: both lie within the segment, and a layout's lane size is a fit one.
        unsafe { Lane::new(cursors.into(), self.start.add(offset), size) }
    }
}
