//! Protection domains.

use std::ptr::NonNull;
use std::sync::Arc;

use rdma_core_sys::ibv_pd;

use crate::{Context, Result, os};

/// The scope of memory keys: a queue pair honours only those of its own domain.
#[derive(Debug)]
pub struct ProtectionDomain {
    pd: NonNull<ibv_pd>,
    context: Arc<Context>,
}

// SAFETY: libibverbs lets any threads use a domain at once.
unsafe impl Send for ProtectionDomain {}
// SAFETY: as above.
unsafe impl Sync for ProtectionDomain {}

impl ProtectionDomain {
    /// Allocates a domain.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if the kernel refuses, or
    /// [`Error::Forked`](crate::Error::Forked) in a forked child.
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        context.generation().check()?;
        // SAFETY: the context is open.
        let pd = unsafe { (context.verbs().ibv_alloc_pd)(context.as_ptr()) };
        let pd = os::created("allocate a protection domain", pd)?;
        Ok(Arc::new(Self { pd, context: context.clone() }))
    }

    /// Its device.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// libibverbs' object, valid for as long as `self`.
    pub fn as_ptr(&self) -> *mut ibv_pd {
        self.pd.as_ptr()
    }

    /// The number by which raw kernel commands name it.
    pub(crate) fn handle(&self) -> u32 {
        // SAFETY: the domain is live, and its handle never changes.
        unsafe { (*self.as_ptr()).handle }
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        if self.context.generation().is_current() {
            // SAFETY: the domain is ours, and is freed once.
            let free = || unsafe { (self.context.verbs().ibv_dealloc_pd)(self.as_ptr()) };
            os::warn_if_leaked("protection domain", self.context.destroy(free));
        }
    }
}
