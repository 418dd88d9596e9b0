//! Registrations, and the checks that every access passes.

use core::ptr::NonNull;

use immring_core::provider::{Access, Local, Remote};

use crate::{Error, Side, Violation};

const SLOTS: usize = 64;

// A key is a constant, these two bits and a slot, so that no mix-up of keys goes unnoticed.
const REMOTE_BIT: u32 = 1 << 7;
const SIDE_SHIFT: u32 = 6;
const KEY_BASE: u32 = 0x100;

/// Registered memory, as the device addresses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Region {
    /// The first byte.
    pub addr: u64,
    /// The key for this side's requests and receives.
    pub local_key: u32,
    /// The key for the peer's requests.
    pub remote_key: u32,
}

impl Region {
    /// `len` bytes from `offset`, for this side's use.
    pub const fn local(&self, offset: u64, len: u32) -> Local {
        Local { addr: self.addr.wrapping_add(offset), len, key: self.local_key }
    }

    /// The place at `offset`, for the peer's use.
    pub const fn remote(&self, offset: u64) -> Remote {
        Remote { addr: self.addr.wrapping_add(offset), key: self.remote_key }
    }
}

#[derive(Clone, Copy, Debug)]
struct Registration {
    start: *mut u8,
    len: usize,
    addr: u64,
    local_key: u32,
    access: Access,
}

/// Keys that are kept outside a fabric, so that many can share them. See
/// [`Fabric::with_keys`](crate::Fabric::with_keys).
///
/// # Safety
///
/// What `locate` returns stays valid for that access while `self` is borrowed.
pub unsafe trait Keys {
    /// The first byte of `span`, if its key opens all of it. An empty `access` is a local read.
    fn locate(&self, span: Local, access: Access) -> Option<*mut u8>;
}

/// The registrations of one side.
#[derive(Debug)]
pub(crate) struct Memory {
    slots: [Option<Registration>; SLOTS],
    /// In place of the slots, for as long as [`Fabric::with_keys`](crate::Fabric::with_keys) runs.
    pub(crate) lent: Option<NonNull<dyn Keys>>,
}

impl Memory {
    pub(crate) const fn new() -> Self {
        Self { slots: [None; SLOTS], lent: None }
    }

    pub(crate) fn register(
        &mut self,
        side: Side,
        start: *mut u8,
        len: usize,
        access: Access,
        addr: u64,
    ) -> Result<Region, Error> {
        let written = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        if written && !access.contains(Access::LOCAL_WRITE) {
            return Err(Error::Access);
        }
        let slot = self.slots.iter().position(Option::is_none).ok_or(Error::Registrations)?;
        let local_key = KEY_BASE | (side as u32) << SIDE_SHIFT | slot as u32;
        self.slots[slot] = Some(Registration { start, len, addr, local_key, access });
        Ok(Region { addr, local_key, remote_key: local_key | REMOTE_BIT })
    }

    pub(crate) fn deregister(&mut self, local_key: u32) -> bool {
        self.slots[local_key as usize % SLOTS].take_if(|it| it.local_key == local_key).is_some()
    }

    pub(crate) fn local(&self, span: Local, needs: Access) -> Result<*mut u8, Violation> {
        use Violation::{LocalBounds, LocalKey, LocalRights};
        self.resolve(span, needs, [LocalKey, LocalRights, LocalBounds])
    }

    pub(crate) fn remote(&self, at: Remote, len: u32, needs: Access) -> Result<*mut u8, Violation> {
        use Violation::{RemoteBounds, RemoteKey, RemoteRights};
        let span = Local {
            addr: at.addr,
            len,
            key: if self.lent.is_some() { at.key } else { at.key ^ REMOTE_BIT },
        };
        self.resolve(span, needs, [RemoteKey, RemoteRights, RemoteBounds])
    }

    fn resolve(
        &self,
        span: Local,
        needs: Access,
        [bad_key, bad_rights, bad_bounds]: [Violation; 3],
    ) -> Result<*mut u8, Violation> {
        // Devices do not look at the key of an empty span.
        if span.len == 0 {
            return Ok(NonNull::dangling().as_ptr());
        }
        if let Some(keys) = self.lent {
            // SAFETY: they are taken back before their borrow ends.
            return unsafe { keys.as_ref() }.locate(span, needs).ok_or(bad_key);
        }
        let found = self.slots[span.key as usize % SLOTS].filter(|it| it.local_key == span.key);
        let registration = found.ok_or(bad_key)?;
        if !registration.access.contains(needs) {
            return Err(bad_rights);
        }
        let offset = span.addr.checked_sub(registration.addr).ok_or(bad_bounds)?;
        match offset.checked_add(span.len.into()) {
            Some(end) if end <= registration.len as u64 => {
                Ok(registration.start.wrapping_add(offset as usize))
            }
            _ => Err(bad_bounds),
        }
    }
}
