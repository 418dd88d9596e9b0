//! A protection domain and its registrations.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use immring_core::provider::Access;
use immring_verbs::{Context, DriverKind, ProtectionDomain, Region, Usage};
use rustc_hash::FxHashMap;
use rustix::thread::{MembarrierCommand, membarrier};

use crate::transport::{Domain, Keys};
use crate::{Error, Result, lock};

#[derive(Debug)]
pub(super) struct RdmaDomain {
    /// By local key.
    regions: Mutex<FxHashMap<u32, Region>>,
    pub(super) protection: Arc<ProtectionDomain>,
}

impl RdmaDomain {
    pub(super) fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            regions: Mutex::default(),
            protection: ProtectionDomain::new(context)?,
        }))
    }

    fn keep(&self, region: Region) -> Keys {
        let remote = region.remote();
        let keys = Keys { addr: remote.addr, local: region.local_key(), remote: remote.key };
        lock(&self.regions).insert(keys.local, region);
        keys
    }
}

// SAFETY: the device enforces the access, and the kernel ends it on deregistration.
unsafe impl Domain for RdmaDomain {
    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> Result<Keys> {
        // SAFETY: passed on to the caller.
        Ok(self.keep(unsafe { Region::register_raw(&self.protection, memory, access) }?))
    }

    unsafe fn register_with(
        &self,
        memory: NonNull<[u8]>,
        access: Access,
        usage: Usage,
    ) -> Result<Keys> {
        // SAFETY: passed on to the caller.
        Ok(self.keep(unsafe { Region::register_with(&self.protection, memory, access, usage) }?))
    }

    fn register_dma_buf(
        &self,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<Keys> {
        Ok(self.keep(Region::register_dma_buf(&self.protection, fd, offset, len, access)?))
    }

    fn deregister(&self, keys: Keys) -> Result<()> {
        let region = lock(&self.regions).remove(&keys.local);
        Ok(region.map_or(Ok(()), Region::deregister)?)
    }

    /// siw checks the key for each piece that TCP hands it, but finishes the piece that it is
    /// copying. It cannot be preempted meanwhile, so the kernel's grace period outlasts that.
    fn settle(&self) -> Result<()> {
        if self.protection.context().device().kind != DriverKind::Siw {
            return Ok(());
        }
        membarrier(MembarrierCommand::Global)
            .map_err(|errno| Error::os("wait for siw's last copy", errno))
    }

    fn has_atomics(&self) -> bool {
        self.protection.context().device().limits.atomics
    }
}
