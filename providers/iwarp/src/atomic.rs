//! RFC 7306's atomics, which have masks.

use immring_core::provider::Atomic;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Masked {
    /// Compare-and-swap, rather than fetch-and-add.
    pub(crate) swaps: bool,
    pub(crate) value: u64,
    /// The bits to swap, or those whose carry an addition drops.
    pub(crate) mask: u64,
    pub(crate) expected: u64,
    pub(crate) expected_mask: u64,
}

impl From<Atomic> for Masked {
    fn from(operation: Atomic) -> Self {
        let (swaps, value, mask, expected) = match operation {
            Atomic::FetchAdd(value) => (false, value, 0, 0),
            Atomic::CompareSwap { expected, new } => (true, new, u64::MAX, expected),
        };
        Self { swaps, value, mask, expected, expected_mask: u64::MAX }
    }
}

impl Masked {
    /// Returns the word's earlier value.
    ///
    /// # Safety
    ///
    /// `word` is aligned to 8 bytes, can be written, and is covered by no reference.
    pub(crate) unsafe fn apply(self, word: *mut u64) -> u64 {
        cfg_select! {
            target_has_atomic = "64" => {
                use core::sync::atomic::{AtomicU64, Ordering::SeqCst};
                // SAFETY: passed on to the caller.
                let word = unsafe { AtomicU64::from_ptr(word) };
                word.update(SeqCst, SeqCst, |earlier| self.result(earlier))
            }
            _ => {
                // Such a CPU can only be atomic among the connections that one core serves.
                // SAFETY: passed on to the caller.
                unsafe {
                    let earlier = word.read_volatile();
                    word.write_volatile(self.result(earlier));
                    earlier
                }
            }
        }
    }

    fn result(self, earlier: u64) -> u64 {
        let Self { swaps, value, mask, expected, expected_mask } = self;
        if !swaps {
            (earlier & !mask).wrapping_add(value & !mask) ^ ((earlier ^ value) & mask)
        } else if (earlier ^ expected) & expected_mask == 0 {
            (earlier & !mask) | (value & mask)
        } else {
            earlier
        }
    }
}
