//! The keys of one end.

use std::collections::HashMap;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use immring::Result;
use immring::transport::{Domain, Keys};
use immring_core::provider::Access;

#[derive(Debug, Default)]
pub(crate) struct KeyTable(Mutex<Registrations>);

#[derive(Debug, Default)]
pub(crate) struct Registrations(HashMap<u32, (Range<u64>, Access)>);

impl KeyTable {
    /// Whoever copies holds this meanwhile, which makes a revoke final.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Registrations> {
        self.0.lock().unwrap()
    }
}

impl Registrations {
    /// Checks a span as a NIC would. An empty one needs no key.
    pub(crate) fn locate(&self, key: u32, addr: u64, len: u32, wanted: Access) -> Option<*mut u8> {
        let allowed = self.0.get(&key).is_some_and(|(range, access)| {
            access.contains(wanted) && range.contains(&addr) && u64::from(len) <= range.end - addr
        });
        (allowed || len == 0).then_some(ptr::with_exposed_provenance_mut(addr as usize))
    }
}

// SAFETY: every copy is checked by `locate`, and made under the lock.
unsafe impl Domain for KeyTable {
    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> Result<Keys> {
        // A revoked key must not come back.
        static NEXT_KEY: AtomicU32 = AtomicU32::new(1);
        let (addr, key) =
            (memory.as_ptr().expose_provenance() as u64, NEXT_KEY.fetch_add(1, Relaxed));
        self.lock().0.insert(key, (addr..addr + memory.len() as u64, access));
        Ok(Keys { addr, local: key, remote: key })
    }

    fn deregister(&self, keys: Keys) -> Result<()> {
        self.lock().0.remove(&keys.local);
        Ok(())
    }

    fn has_atomics(&self) -> bool {
        false
    }
}
