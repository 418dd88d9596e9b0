//! Getting each queue pair a doorbell register that libmlx5 will not write.
//!
//! libmlx5 shares its registers among queue pairs, under a lock that it does not export. A thread
//! domain reserves one, but all processes draw on the same few pages. So a context takes only as
//! many as libmlx5 would. It sets the first aside, and the queue pairs that come too late for their
//! own share that, under our lock. A hub's share one among themselves, and need none.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::vec::Vec;
use std::{env, io};

use immring_verbs::{Context, Error, LibraryCq, ProtectionDomain, Result, sys};

/// libmlx5's default for `MLX5_TOTAL_UUARS`, which is eight pages.
const REGISTERS_PER_CONTEXT: usize = 16;
/// How many of a hub's queue pairs get a register of their own, and with it BlueFlame.
const OWN_PER_HUB: usize = 4;

/// One queue pair's claim on a register. The fields are dropped in this order.
#[derive(Debug)]
pub(super) struct Register {
    /// `None` if the device had no thread domain at all, and libmlx5 chooses the register.
    parent: Option<ParentDomain>,
    /// `None` if it has the spare.
    lease: Option<Arc<Lease>>,
    pool: Arc<Pool>,
    domain: Arc<ProtectionDomain>,
    needs_lock: bool,
}

impl Register {
    /// `hub` is a completion queue to whose queue pairs only one thread at a time posts.
    pub(super) fn reserve(
        domain: &Arc<ProtectionDomain>,
        hub: Option<&Arc<LibraryCq>>,
    ) -> Result<Self> {
        let pool = Pool::of(domain.context());
        let lease = pool.lease(hub.map(|cq| Arc::as_ptr(cq).addr()));
        let thread = lease.as_ref().map(|lease| &lease.thread).or(pool.spare.as_ref());
        let parent = thread.map(|thread| ParentDomain::new(domain, thread)).transpose()?;
        Ok(Self { parent, needs_lock: lease.is_none(), lease, pool, domain: domain.clone() })
    }

    /// The domain in which a queue pair gets this register.
    pub(super) fn domain(&self) -> *mut sys::ibv_pd {
        self.parent.as_ref().map_or(self.domain.as_ptr(), |parent| parent.pd.as_ptr())
    }

    /// How much of the BlueFlame buffer that libmlx5 `offered` may be used. Its two halves have to
    /// take turns, which only a sole user can see to.
    pub(super) fn usable_blueflame(&mut self, offered: u32) -> u32 {
        // A register without BlueFlame combines no writes, so libmlx5 too shares it without a lock.
        self.needs_lock = self.lease.is_none() && offered != 0;
        if self.lease.as_ref().is_some_and(|lease| !lease.shared) { offered } else { 0 }
    }

    #[inline]
    pub(super) fn needs_lock(&self) -> bool {
        self.needs_lock
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, ()> {
        lock(&self.pool.spare_lock)
    }
}

/// A register that one queue pair has, or several of one hub.
#[derive(Debug)]
struct Lease {
    thread: ThreadDomain,
    /// The address of the hub's completion queue, which its queue pairs keep alive.
    hub: Option<usize>,
    shared: bool,
}

/// The registers of one context.
#[derive(Debug)]
struct Pool {
    spare: Option<ThreadDomain>,
    spare_lock: Mutex<()>,
    leases: Mutex<Vec<Weak<Lease>>>,
    /// How many registers it may have, the spare included.
    limit: usize,
    context: Arc<Context>,
}

impl Pool {
    fn of(context: &Arc<Context>) -> Arc<Self> {
        static POOLS: Mutex<Vec<Weak<Pool>>> = Mutex::new(Vec::new());
        let mut pools = lock(&POOLS);
        pools.retain(|pool| pool.strong_count() != 0);
        let mut live = pools.iter().filter_map(Weak::upgrade);
        live.find(|pool| Arc::ptr_eq(&pool.context, context)).unwrap_or_else(|| {
            let limit = env::var("MLX5_TOTAL_UUARS").ok().and_then(|text| text.parse().ok());
            let pool = Arc::new(Self {
                spare: ThreadDomain::new(context),
                spare_lock: Mutex::default(),
                leases: Mutex::default(),
                limit: limit.unwrap_or(REGISTERS_PER_CONTEXT),
                context: context.clone(),
            });
            pools.push(Arc::downgrade(&pool));
            pool
        })
    }

    fn lease(&self, hub: Option<usize>) -> Option<Arc<Lease>> {
        self.spare.as_ref()?;
        let mut leases = lock(&self.leases);
        leases.retain(|lease| lease.strong_count() != 0);
        let siblings = leases.iter().filter_map(Weak::upgrade);
        let (mut common, own): (Vec<_>, Vec<_>) =
            siblings.filter(|it| hub.is_some() && it.hub == hub).partition(|it| it.shared);
        // A hub takes its own only while half are free, so that other hubs find one to share.
        let shared = hub.is_some() && (own.len() >= OWN_PER_HUB || 2 * leases.len() >= self.limit);
        if shared && !common.is_empty() {
            return common.pop();
        }
        if leases.len() + 1 >= self.limit {
            return None;
        }
        let Some(thread) = ThreadDomain::new(&self.context) else { return common.pop() };
        let lease = Arc::new(Lease { thread, hub, shared });
        leases.push(Arc::downgrade(&lease));
        Some(lease)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
