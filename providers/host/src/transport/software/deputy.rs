//! The one thread of a process that stands in for a NIC, on channels that have been left alone.
//!
//! A channel is either *listed* or *watched*. The thread looks at a listed one every few
//! milliseconds, and only asks whether the application has attended to it. At the first "no" it
//! serves the channel, which is then watched: the thread sleeps until its descriptor fires, and
//! asks again. So a busy channel costs the thread nothing for each message, and an idle one nothing
//! at all.

#![forbid(unsafe_code)]

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, io, mem};

use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use slab::Slab;

use crate::process::PerProcess;
use crate::transport::{Generation, threads};
use crate::{Error, Result, lock};

/// The time between looks doubles from the first to the second while no channel is left alone.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(8);
const BELL: u64 = u64::MAX;

static DEPUTY: PerProcess<Deputy> = PerProcess::new();

/// The work that a device would do for one channel.
pub(crate) trait Duty: Send + Sync + 'static {
    /// What tells of new work. It is always the same.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Whether the application has done the work itself since this was last asked.
    fn was_attended(&self) -> bool;

    /// Does a bounded amount of it, and wakes whoever waits for the completions.
    fn serve(&self) -> Await;
}

/// When a [`Duty`] is to be served next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Await {
    /// When its descriptor is readable.
    Input,
    /// When that is readable or writable.
    InputOrRoom,
    /// As soon as the others have had their turn.
    #[allow(dead_code, reason = "a socket's own readiness says when work is left")]
    Again,
    /// Never: it has ended.
    Nothing,
}

/// A channel's place with the thread. Dropping it waits for a [`Duty::serve`] in progress.
pub(crate) struct Cover {
    deputy: &'static Deputy,
    post: Arc<Post>,
}

impl Cover {
    /// Starts the thread, unless this process has it already.
    pub(crate) fn new(duty: Arc<dyn Duty>) -> Result<Self> {
        let cover = DEPUTY.get_or_make(Deputy::new).and_then(|deputy| deputy.enlist(duty));
        cover.map_err(|cause| Error::os("set up the thread that serves idle channels", cause))
    }

    /// Says that there is work which the descriptor will not tell of. It takes no lock of the duty.
    #[inline]
    pub(crate) fn alert(&self) {
        if !self.post.is_listed.load(SeqCst) {
            self.deputy.list(&self.post);
        }
    }
}

impl Drop for Cover {
    fn drop(&mut self) {
        // A forked child shares the epoll instance, and lacks the thread that may hold the locks.
        if !self.deputy.generation.is_current() {
            if let Ok(mut duty) = self.post.duty.try_lock() {
                *duty = None;
            }
            return;
        }
        if let Some(duty) = lock(&self.post.duty).take() {
            _ = epoll::delete(&self.deputy.epoll, duty.descriptor());
        }
        lock(&self.deputy.roster).posts.remove(self.post.index);
    }
}

impl fmt::Debug for Cover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cover").field(&self.post.index).finish()
    }
}

struct Post {
    /// `None` once the channel has gone.
    duty: Mutex<Option<Arc<dyn Duty>>>,
    is_listed: AtomicBool,
    index: usize,
}

struct Deputy {
    epoll: OwnedFd,
    bell: OwnedFd,
    roster: Mutex<Roster>,
    generation: Generation,
}

#[derive(Default)]
struct Roster {
    posts: Slab<Arc<Post>>,
    listed: Vec<Arc<Post>>,
    has_thread: bool,
    /// Whether the thread sleeps with no timeout.
    needs_bell: bool,
}

impl Deputy {
    fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &bell, EventData::new_u64(BELL), EventFlags::IN)?;
        Ok(Self { epoll, bell, roster: Mutex::default(), generation: Generation::current() })
    }

    fn enlist(&'static self, duty: Arc<dyn Duty>) -> io::Result<Cover> {
        let mut roster = lock(&self.roster);
        if !roster.has_thread {
            threads::spawn(c"immring-deputy", || self.run())?;
            roster.has_thread = true;
        }
        let index = roster.posts.vacant_key();
        let key = EventData::new_u64(index as u64);
        epoll::add(&self.epoll, duty.descriptor(), key, EventFlags::ONESHOT)?;
        let post = Arc::new(Post { duty: Some(duty).into(), is_listed: false.into(), index });
        roster.posts.insert(post.clone());
        // Listing must not allocate on a message's path.
        let unlisted = roster.posts.len().saturating_sub(roster.listed.len());
        roster.listed.reserve(unlisted);
        drop(roster);
        self.list(&post);
        Ok(Cover { deputy: self, post })
    }

    fn list(&self, post: &Arc<Post>) {
        if !post.is_listed.swap(true, SeqCst) {
            let mut roster = lock(&self.roster);
            roster.listed.push(post.clone());
            if mem::take(&mut roster.needs_bell) {
                _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
            }
        }
    }

    fn run(&self) -> ! {
        let (mut due, mut unfinished) = (Vec::new(), Vec::new());
        let (mut pause, mut next_look) = (SHORTEST_PAUSE, None);
        loop {
            let now = Instant::now();
            if next_look.is_some_and(|look| look <= now) {
                due.append(&mut lock(&self.roster).listed);
                let mut all_attended = true;
                for post in due.drain(..) {
                    post.is_listed.store(false, SeqCst);
                    all_attended &= self.visit(post, &mut unfinished);
                }
                pause = if all_attended { LONGEST_PAUSE.min(2 * pause) } else { SHORTEST_PAUSE };
                next_look = None;
            }
            if next_look.is_none() {
                let mut roster = lock(&self.roster);
                roster.needs_bell = roster.listed.is_empty();
                next_look = (!roster.needs_bell).then(|| now + pause);
            }
            due.append(&mut unfinished);
            let timeout = next_look.map(|look| look.saturating_duration_since(now));
            self.wait(if due.is_empty() { timeout } else { Some(Duration::ZERO) }, &mut due);
            for post in due.drain(..).filter(|post| !post.is_listed.load(SeqCst)) {
                self.visit(post, &mut unfinished);
            }
        }
    }

    /// Adds the channels whose descriptors fire to `fired`.
    fn wait(&self, timeout: Option<Duration>, fired: &mut Vec<Arc<Post>>) {
        let mut events = [Event { flags: EventFlags::IN, data: EventData::new_u64(0) }; 64];
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // Only a stop and a continuation of the process can interrupt it.
        let count = epoll::wait(&self.epoll, &mut events, timeout.as_ref()).unwrap_or(0);
        let mut roster = lock(&self.roster);
        roster.needs_bell = false;
        for key in events[..count].iter().map(|event| event.data.u64()) {
            match key {
                BELL => _ = rustix::io::read(&self.bell, &mut [0; 8]),
                index => fired.extend(roster.posts.get(index as usize).cloned()),
            }
        }
    }

    /// Lists a channel that has been attended to, and serves any other. Returns which it was.
    fn visit(&self, post: Arc<Post>, unfinished: &mut Vec<Arc<Post>>) -> bool {
        let guard = lock(&post.duty);
        let Some(duty) = &*guard else { return false };
        if duty.was_attended() {
            self.list(&post);
            return true;
        }
        let flags = match duty.serve() {
            Await::Input => EventFlags::IN,
            Await::InputOrRoom => EventFlags::IN | EventFlags::OUT,
            Await::Again => {
                unfinished.push(post.clone());
                return false;
            }
            Await::Nothing => return false,
        };
        let key = EventData::new_u64(post.index as u64);
        if epoll::modify(&self.epoll, duty.descriptor(), key, flags | EventFlags::ONESHOT).is_err()
        {
            self.list(&post);
        }
        false
    }
}
