//! Waking those who sleep, and nobody else.
//!
//! A sleeper raises its flag and then looks for work. A waker makes work and then looks at the
//! flag. Each has a full fence between its two steps, so at least one sees the other.

#![forbid(unsafe_code)]

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, fence};

/// Someone who has asked to be woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Sleeper {
    /// Whoever armed this end's port.
    Port,
    /// Whoever armed the peer's port.
    PeerPort,
    /// Whoever calls [`serve`](crate::Engine::serve) on the peer's engine.
    PeerEngine,
}

/// How to wake a sleeper: by a system call, or an interrupt. `()` suits ends that only poll.
pub trait Doorbell {
    /// Wakes `sleeper`, or keeps it from falling asleep. It must not block or use this end's
    /// port or engine. It is called at most once each time that the sleeper has asked.
    fn ring(&self, sleeper: Sleeper);
}

impl Doorbell for () {
    #[inline]
    fn ring(&self, _: Sleeper) {}
}

/// A request to be woken once.
#[repr(transparent)]
pub(crate) struct Flag(AtomicU32);

impl Flag {
    pub(crate) fn raise(&self) {
        self.0.store(1, Relaxed);
        fence(SeqCst);
    }

    #[inline(always)]
    pub(crate) fn wake(&self, doorbell: &impl Doorbell, sleeper: Sleeper) {
        fence(SeqCst);
        // Only the load runs while nobody sleeps, so both ends keep the line in their caches.
        if self.0.load(Relaxed) != 0 && self.0.swap(0, Relaxed) != 0 {
            core::hint::cold_path();
            doorbell.ring(sleeper);
        }
    }
}
