//! The process's one device, the thread that runs it, and what fork and exit do to them.

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use crate::device::Device;
use crate::settings::Settings;

const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(4);

type Guard = MutexGuard<'static, Option<Device>>;

static DEVICE: Mutex<Option<Device>> = Mutex::new(None);

thread_local! {
    static HELD_ACROSS_FORK: Cell<Option<Guard>> = const { Cell::new(None) };
}

fn lock() -> Guard {
    DEVICE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts the device on first use, so that other programs in the run pay nothing.
pub(crate) fn with_device<T>(action: impl FnOnce(&mut Device) -> T) -> T {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers are functions of a library that is never unloaded.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        libc::atexit(at_exit);
    });
    let mut guard = lock();
    let device = guard.get_or_insert_with(|| {
        Device::new(Settings::from_environment()).expect("the mlx5 model joins its fabric")
    });
    let result = action(device);
    if !device.settings.stepped && !mem::replace(&mut device.has_thread, true) {
        spawn_runner();
    }
    result
}

pub(crate) fn if_started(action: impl FnOnce(&mut Device)) {
    lock().as_mut().map(action);
}

extern "C" fn before_fork() {
    HELD_ACROSS_FORK.set(Some(lock()));
}

extern "C" fn in_parent() {
    HELD_ACROSS_FORK.take();
}

/// The queues stay the parent's. The child gets a NIC of its own if it opens the device.
extern "C" fn in_child() {
    if let Some(mut guard) = HELD_ACROSS_FORK.take() {
        *guard = None;
    }
}

extern "C" fn at_exit() {
    if_started(Device::shut_down);
}

fn spawn_runner() {
    // SAFETY: zeroes are a valid signal set, and each call gets valid sets.
    unsafe {
        // The thread inherits a full mask, so that it takes none of the program's signals.
        let (mut all, mut previous) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut previous);
        thread::Builder::new()
            .name("mlx5-model".into())
            .spawn(run)
            .expect("the NIC's thread starts");
        libc::pthread_sigmask(libc::SIG_SETMASK, &previous, ptr::null_mut());
    }
}

/// A doorbell is a plain store and wakes nobody, so this naps: longer as idleness lasts.
fn run() {
    let _abort = AbortOnPanic;
    ask_for_prompt_wakeups();
    let mut last_work = Instant::now();
    loop {
        let mut guard = lock();
        let Some(device) = guard.as_mut() else { return };
        if device.settings.stepped {
            device.has_thread = false;
            return;
        }
        if device.step() {
            last_work = Instant::now();
        }
        let mut sockets = device.outside.fabric.interests();
        drop(guard);

        let nap = (last_work.elapsed() / 8).clamp(SHORTEST_NAP, LONGEST_NAP);
        let timeout = libc::timespec { tv_sec: 0, tv_nsec: nap.subsec_nanos().into() };
        // SAFETY: the pointer and length are one vector's.
        unsafe { libc::ppoll(sockets.as_mut_ptr(), sockets.len() as _, &timeout, ptr::null()) };
    }
}

/// Lets the thread interrupt programs that spin on every core. Older kernels ignore the slice.
fn ask_for_prompt_wakeups() {
    // SAFETY: zeroes are a valid `sched_attr`, and the calls touch nothing else.
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, 1000 as libc::c_ulong);
        let mut attributes: libc::sched_attr = mem::zeroed();
        let size = size_of::<libc::sched_attr>();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0 {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// Without its thread the device would only hang.
struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            std::process::abort();
        }
    }
}
