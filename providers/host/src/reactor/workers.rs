//! Threads that wait for a device on behalf of an event loop. They exist only while there is work.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::{fmt, thread};

use crate::lock;
use crate::transport::{Watcher, threads};

const MAX_THREADS: usize = 8;

#[derive(Clone, Default)]
pub(crate) struct Workers(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    waiting: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
}

/// Work that is under way. Dropping this does not wait: the worker then drops the outcome.
#[derive(Debug)]
pub(crate) struct Errand<T>(Arc<Mutex<Option<thread::Result<T>>>>);

impl Workers {
    /// Wakes `watcher` once `work` is done.
    pub(crate) fn start<T: Send + 'static>(
        &self,
        watcher: Arc<dyn Watcher>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Errand<T> {
        let errand = Errand(Arc::default());
        let outcome = Arc::downgrade(&errand.0);
        let mut state = lock(&self.0);
        state.waiting.push_back(Box::new(move || {
            if outcome.strong_count() > 0 {
                let result = catch_unwind(AssertUnwindSafe(work));
                outcome.upgrade().inspect(|outcome| *lock(outcome) = Some(result));
                watcher.wake();
            }
        }));
        if state.threads < MAX_THREADS {
            state.threads += 1;
            drop(state);
            let workers = self.clone();
            if threads::spawn(c"immring-set-up", move || workers.work()).is_err() {
                self.work();
            }
        }
        errand
    }

    fn work(&self) {
        loop {
            let mut state = lock(&self.0);
            let Some(next) = state.waiting.pop_front() else { return state.threads -= 1 };
            drop(state);
            next();
        }
    }
}

impl<T> Errand<T> {
    /// The outcome, once. A panic goes on from here.
    pub(crate) fn take(&self) -> Option<T> {
        let outcome = lock(&self.0).take()?;
        Some(outcome.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

impl fmt::Debug for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Workers")
    }
}
