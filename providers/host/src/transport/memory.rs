//! Registered memory.

use std::any::Any;
use std::panic::RefUnwindSafe;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, mem, ops};

use immring_core::provider::{Access, Remote};

use super::{Generation, Mapping};
use crate::Result;

/// Where keys hold: a queue pair honours those of its own domain only.
///
/// # Safety
///
/// Devices reach registered memory only as its access allows, and not at all once
/// [`deregister`](Self::deregister) has succeeded. Software that stands in for a device copies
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

    /// Ends a registration.
    ///
    /// # Errors
    ///
    /// If a device may still reach the memory, which is then leaked.
    fn deregister(&self, keys: Keys) -> Result<()>;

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

/// Part of a mapping that devices may use. It keeps the mapping alive.
#[derive(Debug)]
pub(crate) struct Registration {
    pub(crate) keys: Keys,
    domain: Arc<dyn Domain>,
    /// `None` once deregistration has been tried.
    mapping: Option<Arc<Mapping>>,
    generation: Generation,
}

impl Registration {
    /// `range` is not empty.
    pub(crate) fn new(
        domain: &Arc<dyn Domain>,
        mapping: &Arc<Mapping>,
        range: ops::Range<usize>,
        access: Access,
    ) -> Result<Self> {
        let generation = mapping.generation();
        generation.check()?;
        assert!(range.start < range.end && range.end <= mapping.len());
        // SAFETY: the range lies in the mapping, which is kept until it is deregistered.
        let keys = unsafe {
            let start = mapping.as_ptr().add(range.start);
            domain.register(NonNull::slice_from_raw_parts(start, range.len()), access)
        }?;
        Ok(Self { keys, domain: domain.clone(), mapping: Some(mapping.clone()), generation })
    }

    pub(crate) fn remote(&self) -> Remote {
        Remote { addr: self.keys.addr, key: self.keys.remote }
    }

    /// As dropping does, but says whether it worked.
    pub(crate) fn end(&mut self) -> Result<()> {
        let Some(mapping) = self.mapping.take() else { return Ok(()) };
        self.generation.check()?;
        self.domain.deregister(self.keys).inspect_err(|_| mem::forget(mapping))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        _ = self.end();
    }
}
