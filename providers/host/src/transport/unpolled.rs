//! What takes a completion queue's place while the real one is with another thread.

use std::fmt;

use immring_core::provider::{Completion, CompletionQueue, Fault};

use super::Completions;

/// It only carries a value.
pub(crate) struct Unpolled<T>(pub(crate) T);

// SAFETY: it reports nothing.
unsafe impl<T> CompletionQueue for Unpolled<T> {
    fn poll(&mut self) -> Option<Completion> {
        None
    }

    fn arm(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}

impl<T: Send + 'static> Completions for Unpolled<T> {}

impl<T> fmt::Debug for Unpolled<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Unpolled")
    }
}
