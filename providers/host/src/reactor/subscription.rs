//! One owner's share of a reactor.

#![forbid(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::time::{ClockId, clock_gettime};

use super::{Owner, Reactor, Sources, Subscriber, modulo};
use crate::transport::Watcher;
use crate::{Result, lock};

/// The descriptors, the timer and the wake-ups of one owner.
#[derive(Debug)]
pub(crate) struct Subscription {
    pub(crate) reactor: Arc<Reactor>,
    id: usize,
}

impl Subscription {
    pub(crate) fn new(reactor: &Arc<Reactor>, owner: Owner) -> Self {
        let subscriber = Subscriber { owner, woken: false, timer: None };
        Self { reactor: reactor.clone(), id: lock(&reactor.state).subscribers.insert(subscriber) }
    }

    /// One with a reactor to itself.
    pub(crate) fn alone() -> Result<Self> {
        Ok(Self::new(&Reactor::new()?, Owner::Channel(0)))
    }

    pub(crate) fn set_owner(&self, owner: Owner) {
        lock(&self.reactor.state).subscribers[self.id].owner = owner;
    }

    /// Its descriptors are reported as `source`.
    pub(crate) fn watcher(&self, source: Sources) -> Arc<dyn Watcher> {
        Arc::new(Route { reactor: Arc::downgrade(&self.reactor), id: self.id, source })
    }

    pub(crate) fn wake(&self) {
        self.reactor.wake(self.id);
    }

    /// Expires every `period` from now on, or with `None`, never.
    pub(crate) fn repeat(&self, period: Option<Duration>) -> Result<()> {
        self.set_timer(period, |period| period)
    }

    /// The same, but the first expiry may be up to a quarter early, so that any number of
    /// subscribers, of any reactor, expire at only four times in each period.
    pub(crate) fn repeat_in_step(&self, period: Option<Duration>) -> Result<()> {
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        self.set_timer(period, |period| period - modulo(now, period / 4))
    }

    fn set_timer(
        &self,
        period: Option<Duration>,
        first: impl Fn(Duration) -> Duration,
    ) -> Result<()> {
        let period = period.map(|period| period.max(Duration::from_millis(1)));
        let timer = period.and_then(|it| Some((Instant::now().checked_add(first(it))?, it)));
        let state = &mut lock(&self.reactor.state);
        let earliest = state.timers.first().copied();
        state.set_timer(self.id, timer);
        if state.timers.first().copied() == earliest {
            Ok(())
        } else {
            self.reactor.schedule(state)
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // In a forked child, a thread that no longer exists may hold the lock.
        if self.reactor.generation.is_current() {
            let state = &mut lock(&self.reactor.state);
            state.set_timer(self.id, None);
            state.subscribers.remove(self.id);
        }
    }
}

/// It may outlive its subscription, and then wakes a successor in vain, which does no harm.
#[derive(Debug)]
struct Route {
    reactor: Weak<Reactor>,
    id: usize,
    source: Sources,
}

impl Route {
    /// A forked child shares its parent's epoll instance.
    fn reactor(&self) -> Option<Arc<Reactor>> {
        self.reactor.upgrade().filter(|reactor| reactor.generation.is_current())
    }
}

impl Watcher for Route {
    fn watch(&self, fd: BorrowedFd<'_>, writable: bool) -> Result<()> {
        self.reactor().map_or(Ok(()), |reactor| reactor.watch(fd, self.id, self.source, writable))
    }

    fn unwatch(&self, fd: BorrowedFd<'_>) {
        // It fails only if the descriptor is not there.
        self.reactor().inspect(|reactor| _ = epoll::delete(&reactor.epoll, fd));
    }

    fn wake(&self) {
        self.reactor().inspect(|reactor| reactor.wake(self.id));
    }
}
