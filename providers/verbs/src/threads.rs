//! The library's own threads.
//!
//! A thread that is running and cannot map what it needs aborts the process. So none is started
//! close to `vm.max_map_count`, and they are not std's, each of which maps a signal stack too.

use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::{io, mem};

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

use crate::{Limit, page_size};

const STACK_BYTES: usize = 2 << 20;

/// For its stack and its heap, and for what other threads map meanwhile.
const SPARE_MAPPINGS: usize = 12;

type Work = (&'static CStr, Box<dyn FnOnce() + Send>);

/// Starts a detached thread, or drops `work`. The thread takes no signals: those are for the
/// application's threads, which may be blocking them on purpose.
///
/// # Errors
///
/// One that holds the [`Limit`].
pub fn spawn(name: &'static CStr, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    require_spare_mappings()?;
    let work = Box::into_raw(Box::<Work>::new((name, Box::new(work))));
    // SAFETY: zeros will do for each of these until it is initialised. The thread takes the box,
    // if there is a thread.
    let code = unsafe {
        let (mut thread, mut attr, mut all, mut before) = mem::zeroed();
        libc::pthread_attr_init(&mut attr);
        libc::pthread_attr_setdetachstate(&mut attr, libc::PTHREAD_CREATE_DETACHED);
        libc::pthread_attr_setstacksize(&mut attr, STACK_BYTES);
        libc::sigfillset(&mut all);
        // A fault would otherwise skip the application's handler.
        libc::sigdelset(&mut all, libc::SIGSEGV);
        libc::sigdelset(&mut all, libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let code = libc::pthread_create(&mut thread, &attr, run, work.cast());
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
        libc::pthread_attr_destroy(&mut attr);
        code
    };
    if code == 0 {
        return Ok(());
    }
    let error = explain(io::Error::from_raw_os_error(code));
    // SAFETY: no thread has it.
    drop(unsafe { Box::from_raw(work) });
    Err(error)
}

/// Drops a value whose destructor can block for long, on a thread of its own if there is one.
pub fn discard(value: impl Send + 'static) {
    _ = spawn(c"immring-discard", move || drop(value));
}

fn require_spare_mappings() -> io::Result<()> {
    let (page, len) = (page_size(), (SPARE_MAPPINGS + 1) * page_size());
    // SAFETY: the pages are new, and are only split up and unmapped.
    unsafe {
        let start = mmap_anonymous(null_mut(), len, ProtFlags::empty(), MapFlags::PRIVATE);
        let start = start.map_err(explain)?;
        let split = |index| mprotect(start.byte_add(index * page), page, MprotectFlags::READ);
        let outcome = (1..SPARE_MAPPINGS).step_by(2).try_for_each(split).map_err(explain);
        _ = munmap(start, len);
        outcome
    }
}

fn explain(error: impl Into<io::Error>) -> io::Error {
    io::Error::other(Limit::behind(&error.into()).unwrap_or(Limit::Threads))
}

extern "C" fn run(work: *mut c_void) -> *mut c_void {
    // SAFETY: `spawn` has given the box up.
    let (name, work) = *unsafe { Box::from_raw(work.cast::<Work>()) };
    _ = rustix::thread::set_name(name);
    _ = catch_unwind(AssertUnwindSafe(work));
    null_mut()
}
