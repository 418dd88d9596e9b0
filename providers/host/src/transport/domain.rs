//! Where keys hold.

use std::any::Any;
use std::fmt;
use std::os::fd::BorrowedFd;
use std::panic::RefUnwindSafe;
use std::ptr::NonNull;

use immring_core::provider::Access;
use immring_core::transfer::Refusal;

use super::Usage;
use crate::Result;

/// Where keys hold: a queue pair honours those of its own domain only.
///
/// # Safety
///
/// Devices reach registered memory only as its access allows, and not at all once
/// [`deregister`](Self::deregister) and then [`settle`](Self::settle) have succeeded. Software that stands in for a device copies
/// with [`immring_core::racy`], since the application may be copying too.
pub unsafe trait Domain: Any + fmt::Debug + Send + Sync + RefUnwindSafe {
    /// Lets devices use `memory`, which is not empty.
    ///
    /// # Safety
    ///
    /// It stays mapped until it has been deregistered, and is writable if `access` allows writes.
    ///
    /// # Errors
    ///
    /// If it cannot be locked, or the device has no key left.
    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> Result<Keys>;

    /// The same, for memory that is used in a particular way. The default suits a domain that never
    /// hands a key out twice.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    ///
    /// # Errors
    ///
    /// As there.
    unsafe fn register_with(
        &self,
        memory: NonNull<[u8]>,
        access: Access,
        usage: Usage,
    ) -> Result<Keys> {
        let _ = usage;
        // SAFETY: passed on to the caller.
        unsafe { self.register(memory, access) }
    }

    /// Registers `len` bytes from `offset` of a dma-buf.
    ///
    /// # Errors
    ///
    /// By default, [`Refusal::NoDmaBuf`].
    fn register_dma_buf(
        &self,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<Keys> {
        let _ = (fd, offset, len, access);
        Err(Refusal::NoDmaBuf.into())
    }

    /// Ends a registration.
    ///
    /// # Errors
    ///
    /// If a device may still reach the memory, which is then leaked.
    fn deregister(&self, keys: Keys) -> Result<()>;

    /// Waits for writes that began before a deregistration, on a device where that does not.
    ///
    /// # Errors
    ///
    /// If it cannot tell. The memory is then never lent again.
    fn settle(&self) -> Result<()> {
        Ok(())
    }

    /// Whether memory can be registered for atomics.
    fn has_atomics(&self) -> bool;
}

/// How devices address a registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Keys {
    /// The first byte, for both ends.
    pub addr: u64,
    /// The key for this end's requests.
    pub local: u32,
    /// The key for the peer's.
    pub remote: u32,
}
