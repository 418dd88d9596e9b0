//! Moving a live link to other code: firmware, a C library, or a processor on the NIC.
//!
//! The host sets a connection up, and [`Link::hand_over`](crate::Link::hand_over) turns it into a
//! [`Description`]. That travels as bytes. The other side reads it with
//! [`from_bytes`](Description::from_bytes), [translates](Description::translate) the addresses if
//! it sees memory elsewhere, and gives it to its provider's `attach`. The peer notices nothing.
//!
//! A description is integers only, without padding, and has the same layout on 32- and 64-bit
//! CPUs. Its byte order is the host's.

mod error;
mod link;
mod queues;
mod restore;

use core::{ptr, slice};

use zerocopy::FromBytes;

pub use self::error::Invalid;
use self::error::require;
pub use self::link::{LinkDescription, RegionDescription};
pub use self::queues::{Area, QueueSummary, Queues};

/// What every description starts with.
pub const MAGIC: u32 = u32::from_be_bytes(*b"immH");
/// The layout that this crate writes and reads.
pub const VERSION: u32 = 1;

/// All that it takes to carry on with a link. `Q` describes the provider's queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
#[non_exhaustive]
pub struct Description<Q> {
    /// [`MAGIC`].
    pub magic: u32,
    /// [`VERSION`]. It changes only if an older reader could not carry on.
    pub version: u32,
    /// The length in bytes. Later releases may append fields, which this one ignores.
    pub size: u32,
    /// [`Queues::PROVIDER`].
    pub provider: [u8; 4],
    /// The protocol's memory and state.
    pub link: LinkDescription,
    /// The device's queues and doorbells.
    pub queues: Q,
}

/// The fields that every version and every provider has.
#[derive(FromBytes)]
#[repr(C)]
struct Header {
    magic: u32,
    version: u32,
    size: u32,
    provider: [u8; 4],
}

impl Header {
    fn check<Q: Queues>(&self) -> Result<(), Invalid> {
        if self.magic == MAGIC.swap_bytes() {
            Err(Invalid::ByteOrder)
        } else if self.magic != MAGIC {
            Err(Invalid::Stranger)
        } else if self.version != VERSION {
            Err(Invalid::Version(self.version))
        } else if self.provider != Q::PROVIDER {
            Err(Invalid::Provider)
        } else if (self.size as usize) < size_of::<Description<Q>>() {
            Err(Invalid::Truncated)
        } else {
            Ok(())
        }
    }
}

impl<Q: Queues> Description<Q> {
    /// Joins the two parts under this release's header.
    pub const fn new(link: LinkDescription, queues: Q) -> Self {
        let size = size_of::<Self>() as u32;
        Self { magic: MAGIC, version: VERSION, size, provider: Q::PROVIDER, link, queues }
    }

    /// The form in which it travels.
    pub fn as_bytes(&self) -> &[u8] {
        const {
            let fields = size_of::<Header>() + size_of::<LinkDescription>() + size_of::<Q>();
            assert!(size_of::<Self>() == fields, "the queues' size must be a multiple of 8");
        }
        // SAFETY: each field is plain bytes, and there is no padding between or after them.
        unsafe { slice::from_raw_parts(ptr::from_ref(self).cast(), size_of::<Self>()) }
    }

    /// Copies a description out of `bytes`, which need no alignment. This checks only the header,
    /// since the addresses may still have to be translated.
    ///
    /// # Errors
    ///
    /// What is wrong with the header, or [`Invalid::Truncated`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Invalid> {
        let (header, _) = Header::read_from_prefix(bytes).map_err(|_| Invalid::Truncated)?;
        header.check::<Q>()?;
        let stated = bytes.get(..header.size as usize).ok_or(Invalid::Truncated)?;
        let (known, _) = Self::read_from_prefix(stated).map_err(|_| Invalid::Truncated)?;
        Ok(Self { size: size_of::<Self>() as u32, ..known })
    }

    /// Replaces each address that the CPU uses with `locate(area, address, bytes)`. Those that the
    /// device uses stay. If `locate` gives `None`, the description is left as it was.
    ///
    /// # Errors
    ///
    /// [`Invalid::Null`] or [`Invalid::Unreachable`], with the area.
    pub fn translate(
        &mut self,
        mut locate: impl FnMut(Area, u64, u64) -> Option<u64>,
    ) -> Result<(), Invalid> {
        let mut translated = *self;
        for area in Area::ALL {
            if let Some((start, bytes)) = translated.area(area) {
                // An offset added to null would hide it from validation.
                require(*start != 0, Invalid::Null(area))?;
                *start = locate(area, *start, bytes).ok_or(Invalid::Unreachable(area))?;
            }
        }
        *self = translated;
        Ok(())
    }

    /// Checks every field, and that they agree. It reads nothing but the description.
    ///
    /// Whatever else is untrue of a description that passes, a link that runs from it does not
    /// panic, and touches no memory outside the [areas](Area) that it names.
    ///
    /// # Errors
    ///
    /// The first field or area that is wrong.
    pub fn validate(&self) -> Result<(), Invalid> {
        let Self { magic, version, size, provider, ref link, ref queues } = *self;
        Header { magic, version, size, provider }.check::<Q>()?;
        let summary = queues.validate()?;
        link.validate(&summary.limits)?;
        require(link.queue == summary.id, Invalid::OutOfRange("queue"))?;
        let unfinished = link.send_depth - link.free_slots;
        require(summary.unfinished.contains(&unfinished), Invalid::OutOfRange("free_slots"))?;
        let fits = link.receives + link.send_depth <= summary.completions;
        require(fits, Invalid::OutOfRange("completion queue size"))?;
        self.check_disjoint()
    }

    fn check_disjoint(mut self) -> Result<(), Invalid> {
        let spans = Area::ALL.map(|area| match self.area(area) {
            Some((&mut start, bytes)) => (area, start, start.saturating_add(bytes)),
            None => (area, 0, 0),
        });
        let mut rest = spans.as_slice();
        while let [(area, start, end), later @ ..] = rest {
            if let Some((other, ..)) = later.iter().find(|(_, from, to)| from < end && start < to) {
                return Err(Invalid::Overlap(*area, *other));
            }
            rest = later;
        }
        Ok(())
    }

    fn area(&mut self, area: Area) -> Option<(&mut u64, u64)> {
        let region = match area {
            Area::Exposed => &mut self.link.exposed,
            Area::Private => &mut self.link.private,
            _ => return self.queues.area(area),
        };
        Some((&mut region.start, region.len.into()))
    }
}
