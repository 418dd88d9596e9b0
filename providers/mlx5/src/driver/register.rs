//! Getting each queue pair a doorbell register that libmlx5 will not write.
//!
//! libmlx5 shares its registers among queue pairs, under a lock that it does not export. A thread
//! domain reserves one, but a device has only so many. So each context first sets one aside, and
//! the queue pairs that come too late for their own share that, under our lock.

use std::io;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::vec::Vec;

use immring_verbs::{Context, Error, ProtectionDomain, Result, sys};

/// One queue pair's claim on a register. The fields are dropped in this order.
#[derive(Debug)]
pub(super) struct Register {
    /// `None` if the device had no thread domain at all, and libmlx5 chooses the register.
    parent: Option<ParentDomain>,
    own: Option<ThreadDomain>,
    spare: Arc<Spare>,
    domain: Arc<ProtectionDomain>,
    needs_lock: bool,
}

impl Register {
    pub(super) fn reserve(domain: &Arc<ProtectionDomain>) -> Result<Self> {
        let spare = Spare::of(domain.context());
        let own = spare.thread.as_ref().and_then(|_| ThreadDomain::new(domain.context()));
        let thread = own.as_ref().or(spare.thread.as_ref());
        let parent = thread.map(|thread| ParentDomain::new(domain, thread)).transpose()?;
        Ok(Self { parent, needs_lock: own.is_none(), own, spare, domain: domain.clone() })
    }

    /// The domain in which a queue pair gets this register.
    pub(super) fn domain(&self) -> *mut sys::ibv_pd {
        self.parent.as_ref().map_or(self.domain.as_ptr(), |parent| parent.pd.as_ptr())
    }

    /// How much of the BlueFlame buffer that libmlx5 `offered` may be used.
    pub(super) fn usable_blueflame(&mut self, offered: u32) -> u32 {
        // A register without BlueFlame combines no writes, so libmlx5 too shares it without a lock.
        self.needs_lock = self.own.is_none() && offered != 0;
        if self.needs_lock { 0 } else { offered }
    }

    #[inline]
    pub(super) fn needs_lock(&self) -> bool {
        self.needs_lock
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, ()> {
        self.spare.lock.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The register that a context's queue pairs share once there are no others.
#[derive(Debug)]
struct Spare {
    thread: Option<ThreadDomain>,
    lock: Mutex<()>,
    context: Arc<Context>,
}

impl Spare {
    fn of(context: &Arc<Context>) -> Arc<Self> {
        static SPARES: Mutex<Vec<Weak<Spare>>> = Mutex::new(Vec::new());
        let mut spares = SPARES.lock().unwrap_or_else(PoisonError::into_inner);
        spares.retain(|spare| spare.strong_count() != 0);
        let mut live = spares.iter().filter_map(Weak::upgrade);
        live.find(|spare| Arc::ptr_eq(&spare.context, context)).unwrap_or_else(|| {
            let (thread, context) = (ThreadDomain::new(context), context.clone());
            let spare = Arc::new(Self { thread, lock: Mutex::new(()), context });
            spares.push(Arc::downgrade(&spare));
            spare
        })
    }
}

#[derive(Debug)]
struct ThreadDomain {
    td: NonNull<sys::ibv_td>,
    context: Arc<Context>,
}

// SAFETY: libmlx5 counts a thread domain's users atomically. The promise that it stands for, one
// thread at a time, concerns posting through libmlx5, which never happens.
unsafe impl Send for ThreadDomain {}
// SAFETY: as above.
unsafe impl Sync for ThreadDomain {}

impl ThreadDomain {
    fn new(context: &Arc<Context>) -> Option<Self> {
        // SAFETY: the context is open.
        let td = unsafe { sys::ibv_alloc_td(context.as_ptr(), &mut Default::default()) };
        let Some(td) = NonNull::new(td) else {
            let error = io::Error::last_os_error();
            tracing::debug!(%error, "no doorbell register is free: sharing one, without BlueFlame");
            return None;
        };
        Some(Self { td, context: context.clone() })
    }
}

impl Drop for ThreadDomain {
    fn drop(&mut self) {
        if self.context.generation().is_current() {
            // SAFETY: the domain is ours. libmlx5 refuses to free one that is still in use.
            warn_if_leaked("thread domain", unsafe { sys::ibv_dealloc_td(self.td.as_ptr()) });
        }
    }
}

/// Joins a protection domain to a thread domain.
#[derive(Debug)]
struct ParentDomain {
    pd: NonNull<sys::ibv_pd>,
    context: Arc<Context>,
}

// SAFETY: libibverbs does not tie a domain to a thread.
unsafe impl Send for ParentDomain {}

impl ParentDomain {
    fn new(domain: &ProtectionDomain, thread: &ThreadDomain) -> Result<Self> {
        let (pd, td, context) = (domain.as_ptr(), thread.td.as_ptr(), domain.context());
        let mut attr = sys::ibv_parent_domain_init_attr { pd, td, ..Default::default() };
        // SAFETY: both domains are live, and of this context.
        let pd = unsafe { sys::ibv_alloc_parent_domain(context.as_ptr(), &mut attr) };
        let pd = NonNull::new(pd).ok_or_else(|| Error::last_os("allocate a parent domain"))?;
        Ok(Self { pd, context: context.clone() })
    }
}

impl Drop for ParentDomain {
    fn drop(&mut self) {
        if self.context.generation().is_current() {
            // SAFETY: the domain is ours. libmlx5 refuses to free one that is still in use.
            let code = unsafe { (self.context.verbs().ibv_dealloc_pd)(self.pd.as_ptr()) };
            warn_if_leaked("parent domain", code);
        }
    }
}

fn warn_if_leaked(what: &str, code: i32) {
    if code != 0 {
        tracing::warn!(error = %io::Error::from_raw_os_error(code), "leaking a {what}");
    }
}
