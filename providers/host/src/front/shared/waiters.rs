//! The threads or tasks that wait on one connection, and the rule by which they are woken.
//!
//! There is a line each for sending, receiving and starting transfers. An event wakes the first of each, and
//! whoever leaves a line wakes the next, so each is served in order and at most one is woken in
//! vain. Those who wait for anything else are all woken by every event.
//!
//! `tests/wakeups` runs this file under loom.

use std::collections::VecDeque;
use std::hint;
use std::ops::Deref;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use super::sync::{AtomicBool, AtomicUsize, Mutex, MutexGuard, thread};
use crate::Result;
use crate::connection::Connection;
use crate::front::spin::Spin;
use crate::front::wait::Pause;
#[cfg(feature = "tokio")]
use crate::reactor::Deadline;
use crate::reactor::Sources;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Line {
    Send,
    Receive,
    Start,
    Unordered,
}

/// One call's place in a line. It has a ticket from its first wait until it [leaves](Waiters::leave).
#[derive(Debug)]
pub(crate) struct Place {
    line: Line,
    ticket: Option<u64>,
}

impl Place {
    pub(crate) fn new(line: Line) -> Self {
        Self { line, ticket: None }
    }
}

#[derive(Debug)]
enum Sleeper {
    Waker(Waker),
    Parked(thread::Thread),
    /// It only holds its place.
    Spinning,
}

#[derive(Debug, Default)]
pub(crate) struct Waiters {
    lines: Mutex<Lines>,
    /// How many are in the lines. It rises only under the connection's lock.
    count: AtomicUsize,
    /// Whether a thread sleeps on the descriptor. It alone takes the events, and then wakes the
    /// others, so none can swallow another's wake-up. It changes only under the connection's lock.
    watched: AtomicBool,
}

#[derive(Debug, Default)]
struct Lines {
    /// By ticket. Whoever is woken is taken out, and goes back to the same place if need be.
    asleep: [VecDeque<(u64, Sleeper)>; 4],
    tickets: u64,
}

impl Waiters {
    /// Blocks this thread until `attempt` yields a value in place of a pause. That is told whether
    /// it is this call's turn. `lock` takes the connection's lock, and `interrupt` makes its
    /// descriptor readable.
    #[inline]
    pub(crate) fn block<G: Deref<Target = Connection>, T>(
        &self,
        place: &mut Place,
        lock: impl Fn() -> Result<G>,
        mut attempt: impl FnMut(&G, bool) -> Result<Result<T, Pause>>,
        interrupt: &Waker,
    ) -> Result<T> {
        let mut guard = lock()?;
        loop {
            let is_turn = self.is_turn(place);
            let Pause { spin, deadline } = match attempt(&guard, is_turn)? {
                Ok(value) => return Ok(value),
                Err(pause) => pause,
            };
            if is_turn && spin != Spin::Over {
                self.stand(place, Sleeper::Spinning);
                drop(guard);
                // The lock is not fair, so another thread needs a moment to take it.
                if spin.is_brief() {
                    hint::spin_loop()
                } else {
                    thread::yield_now()
                }
                guard = lock()?;
            } else if is_turn && guard.arm()? {
                // Only an attempt that is made while armed may be followed by sleep.
            } else if self.watched.swap(true, Relaxed) {
                self.stand(place, Sleeper::Parked(thread::current()));
                drop(guard);
                deadline.left().map_or_else(thread::park, thread::park_timeout);
                guard = lock()?;
            } else {
                self.stand(place, Sleeper::Waker(interrupt.clone()));
                let reactor = guard.reactor().clone();
                drop(guard);
                let ready = reactor.take_sources(deadline, Sources::empty());
                guard = lock()?;
                self.watched.store(false, Relaxed);
                self.stand(place, Sleeper::Spinning);
                self.wake_first();
                guard.handle(ready?)?;
            }
        }
    }

    /// The same for a task, with the connection's lock held. `readable` takes the descriptor's
    /// readiness, or else has [`wake_first`](Self::wake_first) called once there is some.
    #[cfg(feature = "tokio")]
    #[inline]
    pub(crate) fn poll<T>(
        &self,
        place: &mut Place,
        connection: &Connection,
        mut attempt: impl FnMut() -> Option<Result<T>>,
        mut readable: impl FnMut() -> std::task::Poll<Result<()>>,
        waker: &Waker,
    ) -> std::task::Poll<Result<T>> {
        if !self.is_turn(place) {
            self.stand(place, Sleeper::Waker(waker.clone()));
            return std::task::Poll::Pending;
        }
        loop {
            if let Some(result) = attempt() {
                return result.into();
            }
            if !connection.arm()? {
                self.stand(place, Sleeper::Waker(waker.clone()));
                std::task::ready!(readable())?;
                connection.take_events(Deadline::Now)?;
            }
        }
    }

    /// Gives a place up, whether the call is done or cancelled.
    #[inline]
    pub(crate) fn leave(&self, place: &mut Place) {
        if let Some(ticket) = place.ticket.take() {
            self.pass_on(place.line, ticket);
        }
    }

    #[inline(never)]
    fn pass_on(&self, line: Line, ticket: u64) {
        drop(self.take(line, |line| line.binary_search_by_key(&ticket, |it| it.0).ok()));
        if line != Line::Unordered {
            self.wake_one(line);
        }
    }

    /// What each event on the descriptor leads to.
    pub(crate) fn wake_first(&self) {
        self.wake_one(Line::Send);
        self.wake_one(Line::Receive);
        self.wake_one(Line::Start);
        // By ticket, since those who are woken may come back at once.
        let mut woken = 0;
        while let Some((ticket, sleeper)) =
            self.take(Line::Unordered, |line| Some(line.partition_point(|it| it.0 <= woken)))
        {
            woken = ticket;
            sleeper.wake();
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    /// A newcomer goes behind those who sleep.
    #[inline]
    fn is_turn(&self, place: &Place) -> bool {
        if self.is_empty() || place.line == Line::Unordered {
            return true;
        }
        let line = &self.lines().asleep[place.line as usize];
        match place.ticket {
            None => line.is_empty(),
            Some(ticket) => !matches!(line.binary_search_by_key(&ticket, |it| it.0), Ok(1..)),
        }
    }

    fn stand(&self, place: &mut Place, sleeper: Sleeper) {
        let lines = &mut *self.lines();
        let ticket = *place.ticket.get_or_insert_with(|| {
            lines.tickets += 1;
            lines.tickets
        });
        let line = &mut lines.asleep[place.line as usize];
        match line.binary_search_by_key(&ticket, |it| it.0) {
            Ok(index) => line[index].1 = sleeper,
            Err(index) => {
                line.insert(index, (ticket, sleeper));
                self.count.fetch_add(1, Relaxed);
            }
        }
    }

    fn wake_one(&self, line: Line) {
        self.take(line, |_| Some(0)).into_iter().for_each(|(_, sleeper)| sleeper.wake());
    }

    /// A waker is the application's code, so it is run and dropped outside the lock.
    fn take(
        &self,
        line: Line,
        which: impl FnOnce(&VecDeque<(u64, Sleeper)>) -> Option<usize>,
    ) -> Option<(u64, Sleeper)> {
        let line = &mut self.lines().asleep[line as usize];
        line.remove(which(line)?).inspect(|_| _ = self.count.fetch_sub(1, Relaxed))
    }

    fn lines(&self) -> MutexGuard<'_, Lines> {
        self.lines.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Sleeper {
    fn wake(self) {
        match self {
            Self::Waker(waker) => waker.wake(),
            Self::Parked(thread) => thread.unpark(),
            Self::Spinning => {}
        }
    }
}
