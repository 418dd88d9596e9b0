//! Plain descriptions of live queues, and their validation.

#![forbid(unsafe_code)]

use core::ptr::{self, NonNull};

use immring_core::layout::mlx5::{BLOCK_BYTES, MAX_SEGMENTS, SEGMENT_BYTES};
use immring_core::provider::Capabilities;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::platform::Platform;
use crate::send_ring::{blocks, inline_segments};

/// Queue numbers, and the count of completions taken, have 24 bits.
pub(crate) const MASK_24: u32 = 0xff_ffff;
/// With more entries, a 16-bit counter could not tell a full ring from an empty one.
const MAX_WORK_ENTRIES: u32 = 1 << 15;
/// Likewise for a 24-bit counter.
const MAX_COMPLETIONS: u32 = 1 << 23;
/// Two buffers of this size fill the BlueFlame half of a doorbell page.
const MAX_BLUEFLAME_BYTES: u32 = 1024;
/// What the longest WRITE holds, after two segments and a length word.
pub(crate) const MAX_INLINE: u32 = ((MAX_SEGMENTS - 2) * SEGMENT_BYTES - 4) as u32;

/// Where a reliable-connection queue pair lives, and how far it has got.
///
/// Addresses are those of the CPU that will attach. The counters of a fresh queue pair are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
pub struct QueuePairDescription {
    /// The send ring, aligned to 64.
    pub send_ring: u64,
    /// The receive ring, aligned to 16.
    pub recv_ring: u64,
    /// The doorbell record, aligned to 4.
    pub record: u64,
    /// The doorbell register, aligned to 8 and to twice `blueflame_bytes`.
    pub register: u64,
    /// The queue pair's number.
    pub number: u32,
    /// The send ring's size in 64-byte blocks: a power of two, at most 2^15.
    pub send_blocks: u32,
    /// How many requests may be unfinished. That many of the largest shape must fit the ring.
    pub send_depth: u32,
    /// The longest inline payload, at most 972.
    pub max_inline: u32,
    /// The receive ring's size in entries: a power of two, at most 2^15.
    pub recv_entries: u32,
    /// The size of a receive entry. It must be 16: one scatter entry, and no signature.
    pub recv_entry_bytes: u32,
    /// The size of each of the register's two BlueFlame buffers: a power of two from 64 to
    /// 1024, or zero for plain doorbells only.
    pub blueflame_bytes: u32,
    /// Which buffer is written next: zero or `blueflame_bytes`.
    pub blueflame_offset: u32,
    /// The bits of [`Capabilities`].
    pub capabilities: u32,
    /// Send blocks posted and rung, modulo 2^16.
    pub send_posted: u32,
    /// Send blocks retired, modulo 2^16.
    pub send_retired: u32,
    /// Receives posted, modulo 2^16.
    pub recv_posted: u32,
}

/// Where a completion queue lives, and how far it has got.
///
/// Addresses are those of the CPU that will attach. The counters of a fresh queue are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
pub struct CompletionQueueDescription {
    /// The ring, aligned to 64.
    pub ring: u64,
    /// The doorbell record, aligned to 4.
    pub record: u64,
    /// The arming register, aligned to 8. It lies 0x20 bytes into the queue's doorbell page.
    pub register: u64,
    /// The completion queue's number.
    pub number: u32,
    /// The ring's size in entries: a power of two, at most 2^23.
    pub entries: u32,
    /// The size of an entry: 64 or 128.
    pub entry_bytes: u32,
    /// Completions taken, modulo 2^32.
    pub consumed: u32,
    /// Completion events received, modulo 4.
    pub events: u32,
    /// Zero.
    pub reserved: u32,
}

/// Why a description was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum DescriptionError {
    #[error("the mlx5 queue's {0:?} address is null")]
    Null(Field),
    #[error("the mlx5 queue's {0:?} address is misaligned")]
    Misaligned(Field),
    #[error("the mlx5 queue's {0:?} is not a power of two")]
    NotPowerOfTwo(Field),
    #[error("the mlx5 queue's {0:?} is out of range")]
    OutOfRange(Field),
}

/// A field of [`QueuePairDescription`] or [`CompletionQueueDescription`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named after its field")]
pub enum Field {
    SendRing,
    RecvRing,
    Ring,
    Record,
    Register,
    Number,
    SendBlocks,
    SendDepth,
    MaxInline,
    RecvEntries,
    RecvEntryBytes,
    BlueflameBytes,
    BlueflameOffset,
    Capabilities,
    SendPosted,
    SendRetired,
    RecvPosted,
    Entries,
    EntryBytes,
    Events,
    Reserved,
}

/// The checked addresses of a queue pair.
pub(crate) struct QueuePairAddresses {
    pub(crate) send_ring: NonNull<u8>,
    pub(crate) recv_ring: NonNull<u8>,
    pub(crate) record: NonNull<u8>,
    pub(crate) register: NonNull<u8>,
}

/// The checked addresses of a completion queue.
pub(crate) struct CompletionQueueAddresses {
    pub(crate) ring: NonNull<u8>,
    pub(crate) record: NonNull<u8>,
    pub(crate) register: NonNull<u8>,
}

/// What stands for each register on a platform that has none: aligned, and in no other area.
const NO_DOORBELL: u64 = 8;
const NO_ARM_REGISTER: u64 = 16;

impl QueuePairDescription {
    /// What a queue pair goes by instead, if `platform` has no registers.
    #[inline(always)]
    pub(crate) fn without_register(&self, platform: &impl Platform) -> Option<Self> {
        let register = platform.index_doorbell().map(|_| NO_DOORBELL)?;
        Some(Self { register, blueflame_bytes: 0, blueflame_offset: 0, ..*self })
    }

    pub(crate) fn validate(&self) -> Result<QueuePairAddresses, DescriptionError> {
        within(self.number <= MASK_24, Field::Number)?;
        count(self.send_blocks, MAX_WORK_ENTRIES, Field::SendBlocks)?;
        count(self.recv_entries, MAX_WORK_ENTRIES, Field::RecvEntries)?;
        within(self.recv_entry_bytes == SEGMENT_BYTES as u32, Field::RecvEntryBytes)?;
        within(self.max_inline <= MAX_INLINE, Field::MaxInline)?;
        let largest = blocks(2 + inline_segments(self.max_inline as usize));
        let needed = self.send_depth.saturating_mul(largest.into());
        within(needed != 0 && needed <= self.send_blocks, Field::SendDepth)?;
        within(Capabilities::from_bits(self.capabilities).is_some(), Field::Capabilities)?;

        let buffer = self.blueflame_bytes;
        if buffer != 0 {
            count(buffer, MAX_BLUEFLAME_BYTES, Field::BlueflameBytes)?;
            within(buffer >= BLOCK_BYTES as u32, Field::BlueflameBytes)?;
        }
        let offset = self.blueflame_offset;
        within(offset == 0 || offset == buffer, Field::BlueflameOffset)?;

        within(self.send_posted <= 0xffff, Field::SendPosted)?;
        within(self.recv_posted <= 0xffff, Field::RecvPosted)?;
        let unfinished = self.send_posted.wrapping_sub(self.send_retired) & 0xffff;
        within(self.send_retired <= 0xffff && unfinished <= self.send_blocks, Field::SendRetired)?;

        let register_bytes = (2 * buffer).max(8);
        Ok(QueuePairAddresses {
            send_ring: span(self.send_ring, self.send_blocks * 64, 64, Field::SendRing)?,
            recv_ring: span(self.recv_ring, self.recv_entries * 16, 16, Field::RecvRing)?,
            record: span(self.record, 8, 4, Field::Record)?,
            register: span(self.register, register_bytes, register_bytes, Field::Register)?,
        })
    }
}

impl CompletionQueueDescription {
    /// What a completion queue goes by instead, if `platform` has no registers.
    #[inline(always)]
    pub(crate) fn without_register(&self, platform: &impl Platform) -> Option<Self> {
        platform.index_doorbell().map(|_| Self { register: NO_ARM_REGISTER, ..*self })
    }

    pub(crate) fn validate(&self) -> Result<CompletionQueueAddresses, DescriptionError> {
        within(self.number <= MASK_24, Field::Number)?;
        count(self.entries, MAX_COMPLETIONS, Field::Entries)?;
        within(matches!(self.entry_bytes, 64 | 128), Field::EntryBytes)?;
        within(self.events < 4, Field::Events)?;
        within(self.reserved == 0, Field::Reserved)?;
        Ok(CompletionQueueAddresses {
            ring: span(self.ring, self.entries * self.entry_bytes, 64, Field::Ring)?,
            record: span(self.record, 8, 4, Field::Record)?,
            register: span(self.register, 8, 8, Field::Register)?,
        })
    }
}

/// A register as a description holds it. Without one that is null, which other platforms refuse.
pub(crate) fn register_address(register: u64, platform: &impl Platform) -> u64 {
    if platform.index_doorbell().is_some() { 0 } else { register }
}

/// A pointer as a description holds it.
pub(crate) fn address<T>(pointer: NonNull<T>) -> u64 {
    pointer.as_ptr().expose_provenance() as u64
}

fn within(holds: bool, field: Field) -> Result<(), DescriptionError> {
    if holds { Ok(()) } else { Err(DescriptionError::OutOfRange(field)) }
}

fn count(value: u32, most: u32, field: Field) -> Result<(), DescriptionError> {
    if !value.is_power_of_two() {
        return Err(DescriptionError::NotPowerOfTwo(field));
    }
    within(value <= most, field)
}

/// Checks that this CPU can address `bytes` at `start`. `align` is a power of two.
fn span(start: u64, bytes: u32, align: u32, field: Field) -> Result<NonNull<u8>, DescriptionError> {
    let end = start.checked_add(bytes.into());
    within(end.is_some_and(|end| usize::try_from(end).is_ok()), field)?;
    if start & u64::from(align - 1) != 0 {
        return Err(DescriptionError::Misaligned(field));
    }
    NonNull::new(ptr::with_exposed_provenance_mut(start as usize))
        .ok_or(DescriptionError::Null(field))
}
