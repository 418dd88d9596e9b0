//! Keys that software checks.

use std::ptr::NonNull;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use immring_core::provider::{Access, Remote};
use immring_iwarp::{KeySlot, KeyTable};

use crate::transport::{Domain, Keys, Usage};
use crate::{Error, ErrorKind, Result};

type Table = KeyTable<Vec<KeySlot>>;

/// A key table for any number of connections and threads. It locks no memory.
#[derive(Debug)]
pub(crate) struct SoftwareDomain(RwLock<Table>);

impl Default for SoftwareDomain {
    fn default() -> Self {
        Self(KeyTable::new(vec![KeySlot::EMPTY; 4]).into())
    }
}

impl SoftwareDomain {
    /// Holds off every revoke. Keep it while copying, and look keys up again with the next one.
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, Table> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Table> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

// SAFETY: memory is reached only through the table, under a guard that `deregister` waits for.
unsafe impl Domain for SoftwareDomain {
    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> Result<Keys> {
        // SAFETY: passed on to the caller.
        unsafe { self.register_with(memory, access, Usage::empty()) }
    }

    unsafe fn register_with(
        &self,
        memory: NonNull<[u8]>,
        access: Access,
        usage: Usage,
    ) -> Result<Keys> {
        let mut table = self.write();
        // While half of the slots are free, the next key is found at once.
        let capacity = table.capacity();
        if 2 * table.len() >= capacity {
            table.grow(vec![KeySlot::EMPTY; 2 * capacity]);
        }
        let (start, len) = (memory.as_ptr().cast::<u8>(), memory.len());
        // SAFETY: passed on to the caller.
        let registered = unsafe {
            if usage.contains(Usage::REVOCABLE) {
                table.grant(start, len, access)
            } else {
                table
                    .register(start, len, access)
                    .map(|key| Remote { addr: start.addr() as u64, key })
            }
        };
        let Remote { addr, key } =
            registered.ok_or_else(|| Error::new(ErrorKind::Device, "no key is left"))?;
        Ok(Keys { addr, local: key, remote: key })
    }

    fn deregister(&self, keys: Keys) -> Result<()> {
        self.write().revoke(keys.local);
        Ok(())
    }

    fn has_atomics(&self) -> bool {
        true
    }
}
