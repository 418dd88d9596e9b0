//! The simulated device, shared between threads that can sleep.

use std::sync::{Arc, Mutex};

use immring_sim::{Fabric, Options, SharedFabric, Side, Transport};
use immring_verbs::Generation;

use crate::Result;
use crate::os::{Bell, lock};

/// One side's handle on a fabric.
#[derive(Clone, Debug)]
pub(crate) struct Loopback {
    pub(crate) side: Side,
    pub(super) has_atomics: bool,
    inner: Arc<Inner>,
}

#[derive(Debug)]
struct Inner {
    fabric: Mutex<Fabric>,
    bells: [(Side, Arc<Bell>); 2],
    generation: Generation,
}

impl Loopback {
    /// Each side's bell stands in for its completion and connection events.
    pub(crate) fn pair(options: Options, [a, b]: [Arc<Bell>; 2]) -> Result<[Self; 2]> {
        let has_atomics = options.transport != Transport::Iwarp;
        let fabric = Mutex::new(Fabric::new(options)?);
        let bells = [(Side::A, a), (Side::B, b)];
        let inner = Arc::new(Inner { fabric, bells, generation: Generation::current() });
        Ok([Side::A, Side::B].map(|side| Self { side, has_atomics, inner: inner.clone() }))
    }

    pub(crate) fn is_peer_gone(&self) -> bool {
        self.with(|fabric| fabric.is_stopped(self.peer().0))
    }

    pub(crate) fn wake_peer(&self) {
        if self.inner.generation.is_current() {
            self.peer().1.ring();
        }
    }

    fn peer(&self) -> &(Side, Arc<Bell>) {
        &self.inner.bells[usize::from(self.side == Side::A)]
    }
}

// SAFETY: the clones share one fabric, and ringing a bell is only a system call.
unsafe impl SharedFabric for Loopback {
    fn with<R>(&self, use_it: impl FnOnce(&mut Fabric) -> R) -> R {
        let mut fabric = lock(&self.inner.fabric);
        let result = use_it(&mut fabric);
        for (side, bell) in &self.inner.bells {
            if fabric.take_wakeup(*side) {
                bell.ring();
            }
        }
        result
    }
}
