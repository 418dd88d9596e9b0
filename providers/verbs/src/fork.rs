//! Keeping a process and its forked children apart.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use rdma_core_sys::Ibverbs;
use rustix::mm::{Advice, madvise};

use crate::{Error, Result, os, page_size};

/// This process's generation, or zero until it is asked for. The kernel zeroes it in every child,
/// even one from `_Fork` or `clone`, which run no fork handler.
static MARK: Mark = Mark {
    _before: [0; _],
    generation: AtomicU32::new(0),
    epoch: AtomicUsize::new(0),
    _after: [0; _],
};
/// The newest generation among this process and its ancestors.
static NEWEST: AtomicU32 = AtomicU32::new(0);
static LIBRARY_LEAVES_HOLES: AtomicBool = AtomicBool::new(false);

/// Words that have their page to themselves, at any page size. In a static, each takes one load.
#[repr(C, align(16))]
struct Mark {
    _before: [u8; 64 << 10],
    generation: AtomicU32,
    epoch: AtomicUsize,
    _after: [u8; 64 << 10],
}

/// The process that made an object. A forked child shares its parent's queues and descriptors, so
/// it must neither use nor destroy them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Generation(u32);

impl Generation {
    /// This process.
    pub fn current() -> Self {
        if MARK.generation.load(Relaxed) == 0 {
            let page = MARK.generation.as_ptr().map_addr(|at| at - at % page_size());
            // SAFETY: the page holds the mark and padding. A kernel that refuses is too old for a
            // `Mapping`, so it has no channel to protect.
            _ = unsafe { madvise(page.cast(), page_size(), Advice::LinuxWipeOnFork) };
            let fresh = NEWEST.fetch_add(1, Relaxed) + 1;
            _ = MARK.generation.compare_exchange(0, fresh, AcqRel, Acquire);
        }
        Self(MARK.generation.load(Acquire))
    }

    /// Whether this is still the same process. It costs one load.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == MARK.generation.load(Relaxed)
    }

    /// Succeeds in the process that this value came from.
    ///
    /// # Errors
    ///
    /// [`Error::Forked`] in a child.
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(Error::Forked) }
    }
}

/// A stretch of a [`Generation`], which [`advance`](Self::advance) ends too. One comparison thus
/// checks for a fork and for anything else that is rare. The default is never current.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Epoch(pub usize);

impl Epoch {
    pub fn current() -> Self {
        if MARK.epoch.load(Acquire) == 0 {
            Self::advance();
        }
        Self(MARK.epoch.load(Acquire))
    }

    pub fn advance() {
        // Odd, and so neither the default nor a wiped page. A child goes on from its parent's count.
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        Generation::current();
        MARK.epoch.store(NEXT.fetch_add(2, Relaxed), Release);
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == MARK.epoch.load(Relaxed)
    }
}

impl Default for Epoch {
    fn default() -> Self {
        Self(2)
    }
}

/// Has libibverbs keep pinned pages out of children, on a kernel that may not copy them at a fork.
/// There the parent's next store would part it from the rings that a provider has on the heap.
///
/// It is not asked for elsewhere, since it leaves holes in a child's heap.
pub(crate) fn protect_queues(verbs: &Ibverbs) {
    /// Linux copies ordinary pages since 5.9, and huge ones since this.
    const COPIES_ON_FORK: [u32; 2] = [5, 12];
    let kernel = rustix::system::uname();
    let release = kernel.release().to_string_lossy();
    let version = release.split('.').map_while(|number| number.parse::<u32>().ok());
    if version.take(2).ge(COPIES_ON_FORK) {
        return;
    }
    // SAFETY: it may be called at any time, and again.
    match os::status(unsafe { (verbs.ibv_fork_init)() }) {
        Ok(()) => LIBRARY_LEAVES_HOLES.store(true, Relaxed),
        Err(error) => tracing::warn!(
            %error,
            "on this kernel a fork can break channels: set RDMAV_FORK_SAFE=1, or do not fork"
        ),
    }
}

/// Undoes what registering has done under [`protect_queues`], for pages that are wiped on a fork.
/// They are safe as they are, and a hole would crash a child that still has a reference.
///
/// # Safety
///
/// The bytes lie in a [`Mapping`](crate::Mapping).
pub(crate) unsafe fn keep_mapped_in_children(start: *mut u8, len: usize) {
    if LIBRARY_LEAVES_HOLES.load(Relaxed) {
        let before = start.addr() % page_size();
        // SAFETY: a mapping is whole pages, and the advice changes nothing in this process.
        _ = unsafe { madvise(start.sub(before).cast(), before + len, Advice::LinuxDoFork) };
    }
}
