//! Keys, and the memory that each opens.

use core::{mem, ptr};

use immring_core::provider::{Access, Local, Remote};

use crate::failure::Failure;

/// Turns keys and addresses into memory, as a NIC's translation table does.
///
/// A connection keeps no pointer from one call to the next, so a key that is gone opens nothing
/// from then on, even in the middle of a segment.
///
/// # Safety
///
/// The bytes that `locate` returns stay mapped while `self` is borrowed. They can be written if
/// the access asked for says so, and are then covered by no reference.
pub unsafe trait Memory {
    /// The first of the `len` bytes at `addr`. An empty `access` asks to read them locally.
    ///
    /// # Errors
    ///
    /// If `key` does not open all of them in that way.
    fn locate(&self, key: u32, addr: u64, len: u32, access: Access) -> Result<*mut u8, Denied>;
}

/// Why a key did not open some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Denied {
    #[error("the key is unknown or revoked")]
    Key,
    #[error("the range is outside what the key opens")]
    Bounds,
    #[error("the key lacks the right")]
    Rights,
}

/// Room for one key of a [`KeyTable`].
#[derive(Clone, Copy, Debug)]
pub struct KeySlot {
    start: *mut u8,
    len: usize,
    /// The first byte on the wire.
    addr: u64,
    /// Zero while the slot is free.
    key: u32,
    access: Access,
}

impl KeySlot {
    /// A free slot.
    pub const EMPTY: Self =
        Self { start: ptr::null_mut(), len: 0, addr: 0, key: 0, access: Access::empty() };
}

// SAFETY: a slot only holds the pointer. Whoever registered it vouches for its use.
unsafe impl Send for KeySlot {}
// SAFETY: as above.
unsafe impl Sync for KeySlot {}

/// The registrations of one protection domain, which any number of connections can share.
///
/// One key serves as both local and remote key. Keys count up from 1, so a revoked one returns when
/// 32 bits have wrapped. A [grant](Self::grant) then has another address.
#[derive(Debug)]
pub struct KeyTable<S> {
    /// A key's low bits are its index, so a look-up never searches.
    slots: S,
    len: usize,
    newest: u32,
    /// How often `newest` has wrapped.
    laps: u16,
}

/// Each lap moves the addresses of grants this far, which is more than any memory is long.
const LAP_SHIFT: u32 = 48;

impl<S: AsRef<[KeySlot]> + AsMut<[KeySlot]>> KeyTable<S> {
    /// An empty table. It uses the largest power of two of `slots`.
    pub fn new(mut slots: S) -> Self {
        slots.as_mut().fill(KeySlot::EMPTY);
        Self { slots, len: 0, newest: 0, laps: 0 }
    }

    /// How many keys it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many keys it can hold. Registering slows down as the last slots fill.
    pub fn capacity(&self) -> usize {
        usable(self.slots.as_ref().len())
    }

    /// Returns a new key for `len` bytes at `start`, or `None` if the table is full. Their address on
    /// the wire is their address for the CPU.
    ///
    /// # Safety
    ///
    /// The bytes stay mapped until the key is revoked. If `access` allows any writing, they are
    /// writable, and no reference covers those that the peer or a posted request can write.
    pub unsafe fn register(&mut self, start: *mut u8, len: usize, access: Access) -> Option<u32> {
        if self.len == self.capacity() {
            return None;
        }
        loop {
            self.laps = self.laps.saturating_add((self.newest == u32::MAX).into());
            self.newest = self.newest.checked_add(1).unwrap_or(1);
            let key = self.newest;
            let slot = self.slot_mut(key)?;
            if slot.key == 0 {
                *slot = KeySlot { start, len, addr: start.addr() as u64, key, access };
                self.len += 1;
                return Some(key);
            }
        }
    }

    /// The same for memory that a peer may still try to reach once it has been revoked: no two grants
    /// have both their key and their address in common. `None` also once 2^47 keys have been used.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    pub unsafe fn grant(&mut self, start: *mut u8, len: usize, access: Access) -> Option<Remote> {
        if self.laps >= 1 << 15 {
            return None;
        }
        // SAFETY: passed on to the caller.
        let key = unsafe { self.register(start, len, access) }?;
        let addr = start.addr() as u64 ^ u64::from(self.laps) << LAP_SHIFT;
        self.slot_mut(key)?.addr = addr;
        Some(Remote { addr, key })
    }

    /// Ends a registration for good, and returns whether there was one.
    pub fn revoke(&mut self, key: u32) -> bool {
        let Some(slot) = self.slot_mut(key).filter(|slot| slot.key == key && key != 0) else {
            return false;
        };
        *slot = KeySlot::EMPTY;
        self.len -= 1;
        true
    }

    /// Moves every key to `slots`, unless those are fewer than now. Returns whichever slots are
    /// left over.
    pub fn grow(&mut self, mut slots: S) -> S {
        if usable(slots.as_ref().len()) < self.capacity() {
            return slots;
        }
        slots.as_mut().fill(KeySlot::EMPTY);
        let old = mem::replace(&mut self.slots, slots);
        // Keys that differed in their low bits still differ in more of them.
        for held in old.as_ref().iter().filter(|slot| slot.key != 0) {
            if let Some(slot) = self.slot_mut(held.key) {
                *slot = *held;
            }
        }
        old
    }

    fn slot_mut(&mut self, key: u32) -> Option<&mut KeySlot> {
        let slots = self.slots.as_mut();
        slots.get_mut(index(key, slots.len()))
    }
}

// SAFETY: `register`'s caller vouches for the bytes, and revoking needs `&mut self`.
unsafe impl<S: AsRef<[KeySlot]>> Memory for KeyTable<S> {
    #[inline]
    fn locate(&self, key: u32, addr: u64, len: u32, access: Access) -> Result<*mut u8, Denied> {
        let slots = self.slots.as_ref();
        let slot = slots.get(index(key, slots.len())).filter(|slot| slot.key == key && key != 0);
        let slot = slot.ok_or(Denied::Key)?;
        if !slot.access.contains(access) {
            return Err(Denied::Rights);
        }
        let offset = addr.checked_sub(slot.addr).ok_or(Denied::Bounds)?;
        if offset.checked_add(len.into()).is_none_or(|end| end > slot.len as u64) {
            return Err(Denied::Bounds);
        }
        Ok(slot.start.wrapping_add(offset as usize))
    }
}

/// The largest power of two of `len` slots.
#[inline]
pub(crate) fn usable(len: usize) -> usize {
    len.checked_ilog2().map_or(0, |bits| 1 << bits.min(30))
}

/// Where a number that counts up for ever falls among `len` slots.
#[inline]
pub(crate) fn index(number: u32, len: usize) -> usize {
    number as usize & usable(len).wrapping_sub(1)
}

/// Bytes named by a key, and the right that they are wanted with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub(crate) addr: u64,
    pub(crate) len: u32,
    pub(crate) key: u32,
    pub(crate) access: Access,
}

impl Place {
    pub(crate) const NOWHERE: Self = Self { addr: 0, len: 0, key: 0, access: Access::empty() };

    pub(crate) fn local(Local { addr, len, key }: Local, access: Access) -> Self {
        Self { addr, len, key, access }
    }

    pub(crate) fn remote(Remote { addr, key }: Remote, len: u32, access: Access) -> Self {
        Self { addr, len, key, access }
    }

    /// No bytes need no key.
    pub(crate) fn locate(self, memory: &dyn Memory) -> Result<*mut u8, Failure> {
        let Self { addr, len, key, access } = self;
        if len == 0 {
            return Ok(ptr::dangling_mut());
        }
        memory.locate(key, addr, len, access).map_err(|why| Failure::denied(access, why))
    }

    /// What is left after the first `bytes`.
    pub(crate) fn skip(self, bytes: u32) -> Self {
        Self { addr: self.addr.wrapping_add(bytes.into()), len: self.len - bytes, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_wrap_past_zero_and_past_those_still_held() {
        let mut table = KeyTable::new([KeySlot::EMPTY; 4]);
        // SAFETY: no bytes are registered.
        let register = |table: &mut KeyTable<_>| unsafe {
            table.register(ptr::dangling_mut(), 0, Access::empty())
        };
        assert_eq!(register(&mut table), Some(1));
        table.newest = u32::MAX - 1;
        let keys = [(); 4].map(|()| register(&mut table));
        assert_eq!(keys, [Some(u32::MAX), Some(2), Some(4), None]);
    }

    #[test]
    fn a_stale_token_opens_no_later_grant_once_keys_have_wrapped() {
        let (mut table, mut bytes) = (KeyTable::new([KeySlot::EMPTY; 4]), [0; 8]);
        let start = bytes.as_mut_ptr();
        // SAFETY: the bytes outlive the table, and are never touched.
        let grant = |table: &mut KeyTable<_>| unsafe { table.grant(start, 8, Access::all()) };
        let mut stale = [grant(&mut table).unwrap(); 3];
        for lap in 1..stale.len() {
            assert!(table.revoke(1));
            table.newest = u32::MAX;
            stale[lap] = grant(&mut table).unwrap();
            let open = |at: Remote| table.locate(at.key, at.addr, 8, Access::REMOTE_WRITE);
            assert_eq!((stale[lap].key, open(stale[lap])), (1, Ok(start)));
            assert!(stale[..lap].iter().all(|&it| open(it) == Err(Denied::Bounds)));
        }
        table.laps = 1 << 15;
        assert_eq!(grant(&mut table), None);
    }
}
