//! Many channels on one thread.

mod key;
mod pool;
mod queue;

use std::collections::VecDeque;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use immring_verbs::Generation;
use slab::Slab;

pub use self::key::ChannelId;
use self::key::Key;
use self::pool::Pool;
pub(crate) use self::queue::Member;
use crate::connect::{Acceptor, Handshake, first_of};
use crate::device::AnyCq;
use crate::os::{Deadline, Poller, coarse_time};
use crate::{Channel, Config, Error, ErrorKind, Result};

/// While channels keep a hub busy, it attends to everything else once in this many events.
const EVENTS_PER_ROUND: u32 = 128;

/// Serves many channels on one thread, through shared completion queues. The cost follows the
/// channels that are busy; an idle one costs only its keepalive.
///
/// The hub owns its channels and does all the waiting. Their calls never block, and return
/// [`ErrorKind::WouldBlock`] instead, so a slow peer delays no other.
///
/// ```no_run
/// use immring::{Channel, Config, Event, Hub, Result};
///
/// /// Counts bytes until it would block, or the channel has closed.
/// fn serve(channel: &Channel, total: &mut usize) -> Result<()> {
///     while let Some(message) = channel.try_recv()? {
///         *total += message.len();
///     }
///     channel.try_close()
/// }
///
/// let mut hub = Hub::new(&Config::new())?;
/// hub.listen("0.0.0.0:7471")?;
/// let mut total = 0;
/// loop {
///     if let Event::Ready(id) = hub.wait(None)? {
///         match hub.get(id).map(|channel| serve(channel, &mut total)) {
///             Some(Err(error)) if error.would_block() => {}
///             _ => drop(hub.remove(id)),
///         }
///     }
/// }
/// # Ok::<(), immring::Error>(())
/// ```
#[derive(Debug)]
pub struct Hub {
    entries: Slab<Entry>,
    listeners: Vec<Acceptor>,
    pool: Pool,
    poller: Arc<Poller>,
    /// Openings and failed handshakes, not yet reported.
    news: VecDeque<Event>,
    config: Config,
    next_serial: u64,
    until_round: u32,
    generation: Generation,
}

#[derive(Debug)]
struct Entry {
    serial: u64,
    stage: Stage,
}

#[derive(Debug)]
enum Stage {
    Connecting(Box<Handshake>),
    Open { channel: Box<Channel>, inbox: usize },
}

/// What a [`Hub`] reports.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A channel was accepted, or has connected. A [`Ready`](Self::Ready) follows.
    Opened(ChannelId),
    /// Something may have changed on the channel: a message, room to send, a finished transfer,
    /// its end or its failure. Use it until its calls would block, or [`requeue`](Hub::requeue)
    /// it: the event is not repeated for what was left undone.
    Ready(ChannelId),
    /// A connection that [`Hub::connect`] started has failed, and is gone.
    ConnectFailed(ChannelId, Error),
    /// A peer's handshake has failed. The hub goes on listening.
    AcceptFailed(Error),
}

impl Hub {
    /// A hub whose channels all have the given settings. Polled mode is refused.
    pub fn new(config: &Config) -> Result<Self> {
        config.params()?;
        config.require_wakeups()?;
        let poller = Arc::new(Poller::new()?);
        Ok(Self {
            entries: Slab::new(),
            listeners: Vec::new(),
            pool: Pool::new(poller.clone()),
            poller,
            news: VecDeque::new(),
            config: config.clone(),
            next_serial: 0,
            until_round: EVENTS_PER_ROUND,
            generation: Generation::current(),
        })
    }

    /// Accepts channels on one more address, and returns it with its port filled in.
    pub fn listen(&mut self, address: impl ToSocketAddrs) -> Result<SocketAddr> {
        self.generation.check()?;
        let listener = first_of(address, |address| Acceptor::bind(address, &self.config))?;
        self.poller.add(&listener, Key::Listener(self.listeners.len()).into())?;
        let address = listener.local_addr();
        self.listeners.push(listener);
        Ok(address)
    }

    /// Starts to connect. [`Event::Opened`] or [`Event::ConnectFailed`] follows.
    pub fn connect(&mut self, address: SocketAddr) -> Result<ChannelId> {
        self.generation.check()?;
        self.insert(Stage::Connecting(Box::new(Handshake::dial(address, &self.config)?)))
    }

    /// The channel, if it is open and has not been removed.
    #[inline]
    pub fn get(&self, id: ChannelId) -> Option<&Channel> {
        match self.stage(id)? {
            Stage::Open { channel, .. } => Some(channel),
            Stage::Connecting(_) => None,
        }
    }

    /// Drops a channel, or gives up connecting, and returns whether there was one. A channel
    /// stays until this is called, even once it has closed or failed.
    pub fn remove(&mut self, id: ChannelId) -> bool {
        let exists = self.stage(id).is_some();
        if exists {
            let entry = self.entries.remove(id.index);
            // A forked child shares the parent's epoll instance.
            if self.generation.is_current() {
                self.poller.remove(&entry.stage);
            }
        }
        exists
    }

    /// Reports the channel as ready again, after the others that are. With this, a server can
    /// bound the work that it does for one peer in one turn.
    pub fn requeue(&self, id: ChannelId) {
        if let Some(&Stage::Open { inbox, .. }) = self.stage(id)
            && self.generation.is_current()
        {
            self.pool.list(inbox);
        }
    }

    /// How many channels are open or connecting.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// How many completion queues the channels have needed so far.
    pub fn completion_queues(&self) -> usize {
        self.pool.len()
    }

    /// Blocks until there is something to report.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::TimedOut`] once `timeout` has passed.
    #[inline]
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Event> {
        self.next_event()?.map_or_else(|| self.block(Deadline::after(timeout)), Ok)
    }

    /// Like [`wait`](Self::wait), but never blocks. In an event loop, call it until it would
    /// block, and then wait for the hub's descriptor to become readable.
    pub fn try_wait(&mut self) -> Result<Event> {
        loop {
            if let Some(event) = self.next_event()? {
                return Ok(event);
            }
            if !self.pool.arm()? && !self.attend(Deadline::Now)? {
                return Err(Error::WOULD_BLOCK);
            }
        }
    }

    fn block(&mut self, deadline: Deadline) -> Result<Event> {
        let spin_until =
            Deadline::after((!self.config.spins()).then_some(self.config.spin_before_sleep));
        let mut attended = None;
        loop {
            if !spin_until.has_passed() {
                let now = Some(coarse_time());
                if attended != now {
                    attended = now;
                    self.attend(Deadline::Now)?;
                }
            } else if !self.pool.arm()? {
                // The queues were last looked at while armed, so nothing can be missed.
                self.attend(deadline)?;
            }
            if let Some(event) = self.next_event()? {
                return Ok(event);
            }
            if deadline.has_passed() {
                return Err(
                    Error::new(ErrorKind::TimedOut, "the timeout has passed").during("wait")
                );
            }
        }
    }

    fn next_event(&mut self) -> Result<Option<Event>> {
        self.generation.check()?;
        self.until_round -= 1;
        let new_round = self.until_round == 0;
        if new_round {
            self.until_round = EVENTS_PER_ROUND;
            self.attend(Deadline::Now)?;
        }
        if let Some(event) = self.news.pop_front() {
            return Ok(Some(event));
        }
        let ready = self.pool.next_ready(new_round);
        if let Some(channel) = ready.and_then(|id| self.get(id)) {
            // Credits keep flowing even if the application has nothing to do with this channel.
            _ = channel.link.poll();
        }
        Ok(ready.map(Event::Ready))
    }

    /// Takes the events of the descriptors that are readable, and returns whether any was.
    fn attend(&mut self, deadline: Deadline) -> Result<bool> {
        let mut any = false;
        for key in self.poller.wait::<64>(deadline)? {
            any = true;
            match Key::from(key) {
                Key::Queue(index) => self.pool.take_events(index)?,
                Key::Device(index) => self.pool.take_device_events(index)?,
                Key::Listener(index) => self.accept(index),
                Key::Entry(index) => self.attend_entry(index)?,
            }
        }
        Ok(any)
    }

    fn accept(&mut self, listener: usize) {
        let accepted = self.listeners[listener].poll(&mut self.pool);
        match accepted.and_then(|channel| self.insert(Stage::open(channel))) {
            Ok(id) => self.announce(id),
            Err(error) if error.would_block() => {}
            Err(error) => self.news.push_back(Event::AcceptFailed(error)),
        }
    }

    fn attend_entry(&mut self, index: usize) -> Result<()> {
        let Some(entry) = self.entries.get_mut(index) else { return Ok(()) };
        let id = ChannelId { serial: entry.serial, index };
        match &mut entry.stage {
            Stage::Open { channel, inbox } => {
                channel.attend(Deadline::Now)?;
                if channel.link.failure().is_some() {
                    self.pool.list(*inbox);
                }
            }
            // The channel has the handshake's descriptor, so the poller needs no change.
            Stage::Connecting(handshake) => match handshake.poll(&mut self.pool) {
                Ok(channel) => {
                    entry.stage = Stage::open(channel);
                    self.announce(id);
                }
                Err(error) if error.would_block() => {}
                Err(error) => {
                    self.remove(id);
                    self.news.push_back(Event::ConnectFailed(id, error));
                }
            },
        }
        Ok(())
    }

    fn insert(&mut self, stage: Stage) -> Result<ChannelId> {
        let place = self.entries.vacant_entry();
        let id = ChannelId { serial: self.next_serial, index: place.key() };
        self.poller.add(&stage, Key::Entry(id.index).into())?;
        place.insert(Entry { serial: id.serial, stage });
        self.next_serial += 1;
        Ok(id)
    }

    fn announce(&mut self, id: ChannelId) {
        if let Some(&Stage::Open { inbox, .. }) = self.stage(id) {
            self.pool.assign(inbox, id);
            self.news.push_back(Event::Opened(id));
        }
    }

    #[inline]
    fn stage(&self, id: ChannelId) -> Option<&Stage> {
        self.entries
            .get(id.index)
            .filter(|entry| entry.serial == id.serial)
            .map(|entry| &entry.stage)
    }
}

impl Stage {
    fn open(channel: Channel) -> Self {
        // SAFETY: this only reads which inbox the channel has.
        let inbox = unsafe {
            channel.link.with_queues(|_, cq| match cq {
                AnyCq::Shared(member) => member.inbox,
                _ => unreachable!("the hub's pool made the queues"),
            })
        };
        Self::Open { channel: Box::new(channel), inbox }
    }
}

impl AsFd for Stage {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Connecting(handshake) => handshake.as_fd(),
            Self::Open { channel, .. } => channel.as_fd(),
        }
    }
}

/// See [`Hub::try_wait`].
impl AsFd for Hub {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl AsRawFd for Hub {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
