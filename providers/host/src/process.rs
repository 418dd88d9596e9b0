//! What a process has one of, such as the state that a thread in the background serves.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::{io, ptr};

use crate::transport::Generation;

/// A value that is made on first use, and again in a forked child. It has no lock, which a fork
/// could leave held.
pub(crate) struct PerProcess<T>(AtomicPtr<(Generation, T)>);

impl<T: Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub(crate) fn get(&self) -> Option<&'static T> {
        // SAFETY: what has been published there is never freed.
        let (generation, value) = unsafe { self.0.load(Acquire).as_ref() }?;
        generation.is_current().then_some(value)
    }

    pub(crate) fn get_or_make(&self, make: impl Fn() -> io::Result<T>) -> io::Result<&'static T> {
        loop {
            let known = self.0.load(Acquire);
            if let Some(value) = self.get() {
                return Ok(value);
            }
            let new = Box::into_raw(Box::new((Generation::current(), make()?)));
            if self.0.compare_exchange(known, new, AcqRel, Acquire).is_err() {
                // SAFETY: another thread was first, so nobody has seen this box.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}
