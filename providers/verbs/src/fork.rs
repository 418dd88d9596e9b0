//! Tells a process from its forked children without a system call.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::{Error, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that made an object. A forked child shares its parent's queues and descriptors, so
/// it must neither use nor destroy them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Generation(u32);

impl Generation {
    /// This process.
    pub fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
        }
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            // SAFETY: the handler is async-signal-safe.
            let code = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            assert_eq!(code, 0, "out of memory for a fork handler");
        });
        Self(FORKS.load(Relaxed))
    }

    /// Whether this is still the same process. It costs one load.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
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
