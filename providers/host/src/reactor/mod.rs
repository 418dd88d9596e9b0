//! Descriptors, timers and wake-ups, all behind one descriptor.
//!
//! A channel has a reactor to itself, unless it is in a hub, whose channels all share one.

mod deadline;
mod devices;
mod inbox;
mod pool;
mod reminder;
mod subscription;
mod workers;

use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bitflags::bitflags;
use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use slab::Slab;

pub(crate) use self::deadline::{Deadline, coarse_time, is_readable, wait_readable, wait_writable};
pub(crate) use self::inbox::Member;
pub(crate) use self::pool::{Next, Pool};
pub(crate) use self::reminder::{Reminder, SharedReminder};
pub(crate) use self::subscription::Subscription;
pub(crate) use self::workers::{Errand, Workers};
use crate::transport::Generation;
use crate::{Error, Result, lock};

bitflags! {
    /// What wants attention.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Sources: u8 {
        const COMPLETION = 1;
        const CONNECTION = 2;
        const TIMER = 4;
        /// Another thread, or a software device. It may stand for any of the others.
        const WAKE = 8;
        /// With `TIMER`: it has expired more than once.
        const LATE = 16;
    }
}

/// Whom an event is for, by its index among those of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    Channel(usize),
    Listener(usize),
    Handshake {
        listener: usize,
        index: usize,
    },
    Queue(usize),
    Device(usize),
    /// Whoever made the reactor.
    Itself,
}

/// Its descriptor is readable while any subscriber has an event.
#[derive(Debug)]
pub(crate) struct Reactor {
    epoll: OwnedFd,
    wake_fd: OwnedFd,
    timer_fd: OwnedFd,
    state: Mutex<State>,
    generation: Generation,
}

#[derive(Debug, Default)]
struct State {
    subscribers: Slab<Subscriber>,
    woken: Vec<usize>,
    timers: BTreeSet<(Instant, usize)>,
}

#[derive(Debug)]
struct Subscriber {
    owner: Owner,
    woken: bool,
    /// The next expiry, and the period.
    timer: Option<(Instant, Duration)>,
}

impl Reactor {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let create = || {
            let timer_flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
            Ok(Self {
                epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
                wake_fd: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
                timer_fd: time::timerfd_create(TimerfdClockId::Monotonic, timer_flags)?,
                state: Mutex::new(State { woken: Vec::with_capacity(1), ..State::default() }),
                generation: Generation::current(),
            })
        };
        let reactor = create().map_err(|errno: Errno| Error::os("create a descriptor", errno))?;
        reactor.watch(reactor.wake_fd.as_fd(), 0, Sources::WAKE, false)?;
        reactor.watch(reactor.timer_fd.as_fd(), 0, Sources::TIMER, false)?;
        Ok(Arc::new(reactor))
    }

    /// Waits until `deadline` for the first of up to `N` descriptors, and takes their events.
    /// Those in `leave` stay, and are reported as news of the connection. `report` runs under the
    /// lock, so it only takes note.
    pub(crate) fn take_events<const N: usize>(
        &self,
        deadline: Deadline,
        leave: Sources,
        mut report: impl FnMut(Owner, Sources),
    ) -> Result<()> {
        let empty =
            epoll::Event { flags: epoll::EventFlags::IN, data: epoll::EventData::new_u64(0) };
        let mut events = [empty; N];
        let count = match epoll::wait(&self.epoll, &mut events, deadline.timespec().as_ref()) {
            Ok(count) => count,
            Err(Errno::INTR) => 0,
            Err(errno) => return Err(Error::os("wait for events", errno)),
        };
        for key in events[..count].iter().map(|event| event.data.u64()) {
            let (state, source) = (&mut *lock(&self.state), Sources::from_bits_retain(key as u8));
            match source {
                _ if leave.contains(source) => report(Owner::Itself, Sources::CONNECTION),
                Sources::WAKE => self.take_wakes(state, &mut report),
                Sources::TIMER => self.take_expiries(state, &mut report)?,
                _ => {
                    let subscriber = state.subscribers.get((key >> 8) as usize);
                    subscriber.inspect(|subscriber| report(subscriber.owner, source));
                }
            }
        }
        Ok(())
    }

    /// The same for a reactor that serves one connection.
    pub(crate) fn take_sources(&self, deadline: Deadline, leave: Sources) -> Result<Sources> {
        let mut ready = Sources::empty();
        self.take_events::<8>(deadline, leave, |_, source| ready |= source)?;
        Ok(ready)
    }

    fn take_wakes(&self, state: &mut State, mut report: impl FnMut(Owner, Sources)) {
        _ = rustix::io::read(&self.wake_fd, &mut [0; 8]);
        for id in state.woken.drain(..) {
            if let Some(subscriber) = state.subscribers.get_mut(id) {
                subscriber.woken = false;
                report(subscriber.owner, Sources::WAKE);
            }
        }
    }

    /// A timer that has expired several times is reported once.
    fn take_expiries(
        &self,
        state: &mut State,
        mut report: impl FnMut(Owner, Sources),
    ) -> Result<()> {
        let now = Instant::now();
        while let Some(&(due, id)) = state.timers.first().filter(|(due, _)| *due <= now) {
            let Subscriber { owner, timer, .. } = state.subscribers[id];
            let next =
                |period| Some((now.checked_add(period - modulo(now - due, period))?, period));
            state.set_timer(id, timer.and_then(|(_, period)| next(period)));
            let is_late = timer.is_some_and(|(_, period)| now - due >= period);
            report(owner, if is_late { Sources::TIMER | Sources::LATE } else { Sources::TIMER });
        }
        self.schedule(state)
    }

    fn next_expiry(&self) -> Option<Instant> {
        lock(&self.state).timers.first().map(|&(due, _)| due)
    }

    /// Sets the one timer to the earliest expiry, which also makes it unreadable.
    fn schedule(&self, state: &State) -> Result<()> {
        let first = state.timers.first().and_then(|&(due, _)| Deadline::At(due).timespec());
        // A zero would stop the timer.
        let it_value = first.map(|first| time::Timespec { tv_nsec: first.tv_nsec | 1, ..first });
        let spec =
            Itimerspec { it_interval: Default::default(), it_value: it_value.unwrap_or_default() };
        time::timerfd_settime(&self.timer_fd, TimerfdTimerFlags::empty(), &spec)
            .map(drop)
            .map_err(|errno| Error::os("set a timer", errno))
    }

    fn wake(&self, id: usize) {
        let state = &mut *lock(&self.state);
        if state.subscribers.get_mut(id).is_some_and(|it| !std::mem::replace(&mut it.woken, true)) {
            state.woken.push(id);
            if state.woken.len() == 1 {
                _ = rustix::io::write(&self.wake_fd, &1u64.to_ne_bytes());
            }
        }
    }

    fn watch(&self, fd: BorrowedFd<'_>, id: usize, source: Sources, writable: bool) -> Result<()> {
        let key = epoll::EventData::new_u64((id as u64) << 8 | u64::from(source.bits()));
        let mut flags = epoll::EventFlags::IN;
        flags.set(epoll::EventFlags::OUT, writable);
        match epoll::modify(&self.epoll, fd, key, flags) {
            Err(Errno::NOENT) => epoll::add(&self.epoll, fd, key, flags),
            result => result,
        }
        .map_err(|errno| Error::os("watch a descriptor", errno))
    }
}

impl State {
    fn set_timer(&mut self, id: usize, timer: Option<(Instant, Duration)>) {
        if let Some((due, _)) = std::mem::replace(&mut self.subscribers[id].timer, timer) {
            self.timers.remove(&(due, id));
        }
        self.timers.extend(timer.map(|(due, _)| (due, id)));
    }
}

fn modulo(time: Duration, period: Duration) -> Duration {
    Duration::from_nanos((time.as_nanos() % period.as_nanos()) as u64)
}

impl AsFd for Reactor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl AsRawFd for Reactor {
    fn as_raw_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }
}
