//! One descriptor wakes every task that waits on its channel.

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use crate::os::lock;

/// The reactor keeps one waker for each descriptor. This is that one, so a sending and a
/// receiving task never displace each other, and a cancelled one takes no wake-up with it.
#[derive(Debug, Default)]
pub(super) struct Wakers(Mutex<Vec<Waker>>);

impl Wakers {
    pub(super) fn add(&self, waker: &Waker) {
        let mut wakers = lock(&self.0);
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }
}

impl Wake for Wakers {
    fn wake(self: Arc<Self>) {
        // One at a time, so that none runs under the lock and the list keeps its allocation.
        let count = lock(&self.0).len();
        for _ in 0..count {
            let waker = {
                let mut wakers = lock(&self.0);
                (!wakers.is_empty()).then(|| wakers.remove(0))
            };
            waker.into_iter().for_each(Waker::wake);
        }
    }
}
