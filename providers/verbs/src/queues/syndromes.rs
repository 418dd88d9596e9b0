//! Carries a vendor's syndrome from whoever polls a failure to the queue pair that had it.
//!
//! A link keeps only the status, and in a hub it is not even the one that polls.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Those of a completion queue's queue pairs, by number.
#[derive(Debug, Default)]
pub(super) struct Syndromes(Mutex<BTreeMap<u32, Syndrome>>);

/// That of one queue pair: zero until it has one.
#[derive(Clone, Debug, Default)]
pub(super) struct Syndrome(Arc<AtomicU32>);

impl Syndromes {
    pub(super) fn join(&self, number: u32) -> Syndrome {
        let syndrome = Syndrome::default();
        self.lock().insert(number, syndrome.clone());
        syndrome
    }

    /// The number may be another queue pair's by now.
    pub(super) fn leave(&self, number: u32, own: &Syndrome) {
        let mut all = self.lock();
        if all.get(&number).is_some_and(|it| Arc::ptr_eq(&it.0, &own.0)) {
            all.remove(&number);
        }
    }

    /// Keeps the first, which is the cause of the rest.
    pub(super) fn note(&self, number: u32, code: u32) {
        if let Some(syndrome) = self.lock().get(&number) {
            _ = syndrome.0.compare_exchange(0, code, Relaxed, Relaxed);
        }
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<u32, Syndrome>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Syndrome {
    pub(super) fn get(&self) -> Option<u32> {
        Some(self.0.load(Relaxed)).filter(|&code| code != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::Syndromes;

    #[test]
    fn a_syndrome_stays_with_its_queue_pair_when_the_number_is_reused() {
        let all = Syndromes::default();
        let (old, other) = (all.join(7), all.join(8));
        [0x88, 0x99].into_iter().for_each(|code| all.note(7, code));
        let new = all.join(7);
        all.leave(7, &old);
        assert_eq!([&old, &new, &other].map(|it| it.get()), [Some(0x88), None, None]);
        all.note(7, 0x81);
        assert_eq!(new.get(), Some(0x81));
        all.leave(7, &new);
        assert_eq!(all.lock().len(), 1);
    }
}
