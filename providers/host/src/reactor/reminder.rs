//! Has calls that never wait take their timers too.
//!
//! A call that succeeds at once cannot afford to read a clock. But every call compares one word, to
//! refuse a forked child, so a thread changes that word when a timer is due.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Instant;

use super::Reactor;
use crate::lock;
use crate::process::PerProcess;
use crate::transport::{Epoch, threads};

static ALARM: PerProcess<Alarm> = PerProcess::new();

/// Falls due with a reactor's next timer, in a forked child, and at times for no reason.
#[derive(Debug, Default)]
pub(crate) struct Reminder(Cell<Epoch>);

impl Reminder {
    #[inline(always)]
    pub(crate) fn is_due(&self) -> bool {
        !self.0.get().is_current()
    }

    /// For one whose timers somebody else takes.
    pub(crate) fn dismiss(&self) {
        self.0.set(Epoch::current());
    }

    /// Sets it for the next timer, after `take_timers` if one has expired.
    pub(crate) fn renew(&self, reactor: &Reactor, take_timers: impl FnOnce()) {
        self.dismiss();
        if reactor.next_expiry().is_some_and(|due| due <= Instant::now()) {
            take_timers();
        }
        let Some(due) = reactor.next_expiry() else { return };
        if !ALARM.get().is_some_and(|alarm| alarm.ring_by(due)) {
            // Without the thread, every call has to look.
            self.0.take();
        }
    }

    /// The same for a timer that has just been set. The first starts the thread.
    pub(crate) fn start(&self, reactor: &Reactor) {
        if reactor.next_expiry().is_some() {
            _ = ALARM.get_or_make(|| Ok(Alarm::default())).map(Alarm::start);
        }
        self.renew(reactor, || {});
    }
}

/// A copy of a [`Reminder`] that is behind a lock. It falls due no later.
#[derive(Debug)]
pub(crate) struct SharedReminder(AtomicUsize);

impl SharedReminder {
    pub(crate) fn new() -> Self {
        Self(Epoch::default().0.into())
    }

    #[inline(always)]
    pub(crate) fn is_due(&self) -> bool {
        !Epoch(self.0.load(Relaxed)).is_current()
    }

    pub(crate) fn follow(&self, original: &Reminder) {
        self.0.store(original.0.get().0, Relaxed);
    }
}

/// It needs to keep only the earliest time: that makes all reminders due, and each is set again if
/// its owner is still being called. So idle channels leave the thread asleep.
#[derive(Default)]
struct Alarm {
    state: Mutex<State>,
    moved_up: Condvar,
}

#[derive(Default)]
struct State {
    due: Option<Instant>,
    has_thread: bool,
}

impl Alarm {
    fn start(&'static self) {
        let mut state = lock(&self.state);
        if !state.has_thread {
            state.has_thread = threads::spawn(c"immring-alarm", || self.run()).is_ok();
        }
    }

    /// Returns whether it will.
    fn ring_by(&self, due: Instant) -> bool {
        let mut state = lock(&self.state);
        if state.due.is_none_or(|earliest| due < earliest) {
            state.due = Some(due);
            self.moved_up.notify_one();
        }
        state.has_thread
    }

    fn run(&self) -> ! {
        let mut state = lock(&self.state);
        loop {
            state = match state.due.map(|due| due.checked_duration_since(Instant::now())) {
                None => self.moved_up.wait(state).unwrap_or_else(PoisonError::into_inner),
                Some(Some(left)) => {
                    let woken = self.moved_up.wait_timeout(state, left);
                    woken.unwrap_or_else(PoisonError::into_inner).0
                }
                Some(None) => {
                    state.due = None;
                    Epoch::advance();
                    state
                }
            };
        }
    }
}
