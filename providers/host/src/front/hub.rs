//! Many channels on one thread.

#![forbid(unsafe_code)]

mod handover;

use std::collections::VecDeque;
use std::net::{SocketAddr, ToSocketAddrs};
use std::task::Waker;
use std::time::Duration;

use slab::Slab;

pub use self::handover::{HubHandover, HubNotHandedOver};
use super::connect::first_of;
use super::descriptor;
use super::spin::{Spin, Spinner};
use super::wait::timed_out;
use crate::connection::transfer::{Collector, Finished, Rejected, Transfer, TransferId};
use crate::connection::{Acceptor, Call, Connection, Handshake};
use crate::reactor::{Deadline, Next, Owner, Pool, Reminder, Sources, Subscription, coarse_time};
use crate::transport::{Generation, waker};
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
    /// For [`Event::Woken`].
    subscription: Subscription,
    /// What the reactor has just reported. It is kept for its allocation.
    sources: Vec<(Owner, Sources)>,
    /// All but the readiness of channels, not yet reported.
    news: VecDeque<Event>,
    config: Config,
    spinner: Spinner,
    next_serial: u64,
    until_round: u32,
    reminder: Reminder,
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
    Open(Box<Channel>),
}

/// Names a channel of a [`Hub`]. No two of a hub's channels ever have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId {
    serial: u64,
    index: usize,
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
    /// A peer's handshake has failed. The hub goes on listening, unless the error is
    /// [`ErrorKind::NotListening`], which comes once for an address that has lost its device.
    AcceptFailed(Error),
    /// A transfer that [`Hub::start`] started has succeeded or failed.
    Finished(ChannelId, Box<Finished>),
    /// The hub's [waker](Hub::waker) was woken, once or more.
    Woken,
}

impl Hub {
    /// A hub whose channels all have the given settings. Polled mode is refused.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidConfig`], or [`ErrorKind::Unsupported`] for polled mode.
    pub fn new(config: &Config) -> Result<Self> {
        config.params()?;
        config.require_wakeups()?;
        let config = &config.for_hub();
        let pool = Pool::new()?;
        Ok(Self {
            entries: Slab::new(),
            listeners: Vec::new(),
            subscription: Subscription::new(&pool.reactor, Owner::Itself),
            pool,
            sources: Vec::new(),
            news: VecDeque::new(),
            config: config.clone(),
            spinner: Spinner::new(config),
            next_serial: 0,
            until_round: EVENTS_PER_ROUND,
            reminder: Reminder::default(),
            generation: Generation::current(),
        })
    }

    /// Accepts channels on one more address, and returns it with its port filled in.
    ///
    /// # Errors
    ///
    /// As for [`Listener::bind`](crate::Listener::bind).
    pub fn listen(&mut self, address: impl ToSocketAddrs) -> Result<SocketAddr> {
        self.generation.check()?;
        let (reactor, number) = (&self.pool.reactor, self.listeners.len());
        let listener = first_of(address, |it| Acceptor::bind(it, &self.config, reactor, number))?;
        Ok(self.listeners.push_mut(listener).local_addr())
    }

    /// Stops listening on every address, and rejects the handshakes in progress. Open channels go
    /// on: to drain the hub, serve them until it [is empty](Self::is_empty).
    pub fn stop_listening(&mut self) {
        self.listeners.clear();
        if self.generation.is_current() {
            self.pool.drop_orphans();
        }
    }

    /// Lets any thread make the hub report [`Event::Woken`].
    pub fn waker(&self) -> Waker {
        waker(self.subscription.watcher(Sources::WAKE))
    }

    /// As [`Channel::try_start`], but the outcome comes as [`Event::Finished`].
    ///
    /// # Errors
    ///
    /// As there. After [`ErrorKind::WouldBlock`], try again at the channel's next [`Event::Ready`].
    /// [`ErrorKind::Refused`] if the channel is not open.
    pub fn start(
        &self,
        id: ChannelId,
        transfer: Transfer,
        message: Option<&[u8]>,
    ) -> Result<TransferId, Rejected> {
        transfer.offer(|offered| {
            let not_open = || Error::new(ErrorKind::Refused, "the hub has no such open channel");
            let connection = &self.get(id).ok_or_else(not_open)?.connection;
            connection.once(Call::Start, || connection.start(offered, message, Collector::Claimant))
        })
    }

    /// Starts to connect. [`Event::Opened`] or [`Event::ConnectFailed`] follows.
    ///
    /// # Errors
    ///
    /// An impossible configuration, or no device.
    pub fn connect(&mut self, address: SocketAddr) -> Result<ChannelId> {
        self.generation.check()?;
        let hub = Some((&self.pool, Owner::Channel(self.entries.vacant_key())));
        Ok(self.insert(Stage::Connecting(Box::new(Handshake::dial(address, &self.config, hub)?))))
    }

    /// The channel, if it is open and has not been removed.
    #[inline]
    pub fn get(&self, id: ChannelId) -> Option<&Channel> {
        match self.stage(id)? {
            Stage::Open(channel) => Some(channel),
            Stage::Connecting(_) => None,
        }
    }

    /// Drops a channel, or gives up connecting, and returns whether there was one. A channel
    /// stays until this is called, even once it has closed or failed.
    pub fn remove(&mut self, id: ChannelId) -> bool {
        let removed = self.stage(id).is_some() && self.entries.try_remove(id.index).is_some();
        if self.generation.is_current() {
            self.pool.drop_orphans();
        }
        removed
    }

    /// Reports the channel as ready again, after the others that are. With this, a server can
    /// bound the work that it does for one peer in one turn.
    pub fn requeue(&self, id: ChannelId) {
        if let Some(inbox) = self.get(id).and_then(|channel| channel.connection.inbox)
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

    /// How many completion queues the channels have needed so far, on devices that are still there.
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
        self.count_call()?;
        self.next_event()?.map_or_else(|| self.block(timeout), Ok)
    }

    /// Like [`wait`](Self::wait), but never blocks. In an event loop, call it until it would
    /// block, and then wait for the hub's descriptor to become readable.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::WouldBlock`] if there is nothing to report.
    pub fn try_wait(&mut self) -> Result<Event> {
        self.count_call()?;
        loop {
            if let Some(event) = self.next_event()? {
                return Ok(event);
            }
            if !self.pool.arm()? && !self.take_events(Deadline::Now)? {
                return Err(Error::WOULD_BLOCK);
            }
        }
    }

    #[inline(never)]
    fn block(&mut self, timeout: Option<Duration>) -> Result<Event> {
        let (deadline, mut spinning, mut looked_at) =
            (Deadline::after(timeout), self.spinner.start(), coarse_time());
        loop {
            let spin = self.spinner.next(&mut spinning);
            let is_late = deadline.has_passed();
            if spin != Spin::Over {
                // A brief spin makes no system call, unless completions could hide behind one.
                let now = coarse_time();
                let has_ticked = std::mem::replace(&mut looked_at, now) != now;
                if has_ticked || is_late || spin == Spin::Polite || self.pool.has_armed() {
                    self.take_events(Deadline::Now)?;
                }
                spin.pause(false);
            } else if !self.pool.arm()? {
                self.take_events(deadline)?;
            }
            if let Some(event) = self.next_event()? {
                self.spinner.succeeded(&spinning);
                return Ok(event);
            }
            if is_late {
                return Err(timed_out().during("wait"));
            }
        }
    }

    #[inline(always)]
    fn count_call(&mut self) -> Result<()> {
        self.until_round -= 1;
        if self.until_round == 0 || self.reminder.is_due() { self.begin_round() } else { Ok(()) }
    }

    #[inline(always)]
    fn next_event(&mut self) -> Result<Option<Event>> {
        let mut polled = false;
        while self.news.is_empty() {
            match self.pool.next_ready() {
                Next::Ready(index) => {
                    if let Some((id, connection)) = opened(&self.entries, index) {
                        if connection.has_transfers() {
                            self.advance(index);
                        }
                        return Ok(Some(Event::Ready(id)));
                    }
                }
                Next::Neglected(index) => self.advance(index),
                Next::Nothing if polled => return Ok(None),
                Next::Nothing => polled = self.pool.poll().map(|()| true)?,
            }
        }
        Ok(self.news.pop_front())
    }

    #[cold]
    fn begin_round(&mut self) -> Result<()> {
        self.until_round = EVENTS_PER_ROUND;
        self.generation.check()?;
        self.take_events(Deadline::Now)?;
        self.reminder.renew(&self.pool.reactor, || {});
        self.pool.poll()
    }

    /// Credits and transfers go on even if the application has nothing to do with the channel.
    #[inline(never)]
    fn advance(&mut self, index: usize) {
        let Some((id, connection)) = opened(&self.entries, index) else { return };
        _ = connection.poll();
        let outcomes = std::iter::from_fn(|| connection.finish_claimed(None).ok());
        self.news.extend(outcomes.map(|finished| Event::Finished(id, Box::new(finished))));
    }

    /// Takes the reactor's events, and returns whether there was any. One error loses no other.
    fn take_events(&mut self, deadline: Deadline) -> Result<bool> {
        let mut sources = std::mem::take(&mut self.sources);
        let note = |owner, source| sources.push((owner, source));
        let mut result = self.pool.reactor.take_events::<64>(deadline, Sources::empty(), note);
        let any = !sources.is_empty();
        for (owner, source) in sources.drain(..) {
            result = result.and(match owner {
                Owner::Queue(index) => self.pool.take_wakeup(index, source),
                Owner::Device(index) => self.pool.take_device_events(index),
                Owner::Channel(index) => self.handle_entry(index, source),
                Owner::Itself => {
                    self.news.push_back(Event::Woken);
                    Ok(())
                }
                Owner::Listener(listener) | Owner::Handshake { listener, .. } => {
                    self.accept(listener, owner);
                    Ok(())
                }
            });
        }
        self.sources = sources;
        result.map(|()| any)
    }

    fn accept(&mut self, listener: usize, owner: Owner) {
        let Some(listener) = self.listeners.get_mut(listener) else { return };
        match listener.handle(owner, Some(&mut self.pool)) {
            Ok(None) => {}
            Ok(Some(connection)) => {
                let id = ChannelId { serial: self.next_serial, index: self.entries.vacant_key() };
                let stage = self.open(id, connection);
                self.insert(stage);
            }
            Err(error) => {
                self.pool.drop_orphans();
                self.news.push_back(Event::AcceptFailed(error));
            }
        }
    }

    fn handle_entry(&mut self, index: usize, source: Sources) -> Result<()> {
        let Some(entry) = self.entries.get_mut(index) else { return Ok(()) };
        let id = ChannelId { serial: entry.serial, index };
        match &mut entry.stage {
            Stage::Open(channel) => {
                channel.connection.handle(source)?;
                if channel.connection.has_failed() {
                    self.requeue(id);
                }
            }
            Stage::Connecting(handshake) => match handshake.poll(Some(&mut self.pool)) {
                Ok(connection) => self.entries[index].stage = self.open(id, connection),
                Err(error) if error.would_block() => {}
                Err(error) => {
                    self.remove(id);
                    self.news.push_back(Event::ConnectFailed(id, error));
                }
            },
        }
        Ok(())
    }

    fn open(&mut self, id: ChannelId, connection: Connection) -> Stage {
        connection.subscription.set_owner(Owner::Channel(id.index));
        // An event that its handshake was due may have gone nowhere.
        connection.subscription.wake();
        self.pool.assign(connection.inbox.expect("the pool made its queues"), id.index);
        self.news.push_back(Event::Opened(id));
        Stage::Open(Box::new(Channel::new(connection, &self.config)))
    }

    fn insert(&mut self, stage: Stage) -> ChannelId {
        let serial = self.next_serial;
        self.next_serial += 1;
        ChannelId { serial, index: self.entries.insert(Entry { serial, stage }) }
    }

    #[inline]
    fn stage(&self, id: ChannelId) -> Option<&Stage> {
        let entry = self.entries.get(id.index)?;
        (entry.serial == id.serial).then_some(&entry.stage)
    }
}

#[inline(always)]
fn opened(entries: &Slab<Entry>, index: usize) -> Option<(ChannelId, &Connection)> {
    let &Entry { serial, stage: Stage::Open(ref channel) } = entries.get(index)? else {
        return None;
    };
    Some((ChannelId { serial, index }, &channel.connection))
}

descriptor! {
    /// See [`Hub::try_wait`].
    Hub, |hub| hub.pool.reactor
}
