//! What a process has one of: a thread in the background, and the state that it serves.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::{io, mem, ptr, thread};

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

/// The application's signals are for its own threads, which may be blocking them on purpose.
pub(crate) fn spawn_without_signals(
    name: &str,
    run: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    // SAFETY: any bytes make a signal set, and the calls touch nothing but these two.
    unsafe {
        let [mut all, mut before] = [mem::zeroed(); 2];
        libc::sigfillset(&mut all);
        // A fault would otherwise skip the application's handler.
        libc::sigdelset(&mut all, libc::SIGSEGV);
        libc::sigdelset(&mut all, libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = thread::Builder::new().name(name.into()).spawn(run);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        spawned.map(drop)
    }
}
