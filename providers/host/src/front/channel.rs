//! The blocking channel.

use std::fmt;
use std::io::IoSlice;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use immring_core::{Mode, Slot, Stats};

use super::connect::first_of;
use super::wait::Waiting;
use crate::connection::{Call, Connection, Obstacle, simulated_pair};
use crate::{Config, Connecting, Message, Result};
#[cfg(doc)]
use crate::{Error, ErrorKind};

/// One end of a full-duplex, flow-controlled message channel.
///
/// Methods take `&self`, so messages can be held while sending. A channel is `Send` but not
/// `Sync`: to use it from two threads, [`split`](Self::split) it.
///
/// Credits and ring space go back to the peer, and a dead peer is noticed, only within the
/// channel's calls. Between them the device goes on sending, placing and serving grants. On
/// [tcp](crate::Transport::TCP) and [shm](crate::Transport::SHM), one thread for the whole process
/// does that in its place.
///
/// Dropping a channel that has not been [closed](Self::close) cuts it, which the peer sees as an
/// error.
///
/// # Errors
///
/// Any call can return the failure that has ended the channel, for which [`Error::is_fatal`] holds.
/// One that blocks can also give [`ErrorKind::TimedOut`], and one that does not,
/// [`ErrorKind::WouldBlock`]. Each method names the rest.
///
/// ```
/// use immring::{Channel, Result};
///
/// fn echo(channel: Channel) -> Result<()> {
///     while let Some(message) = channel.recv()? {
///         let mut slot = channel.reserve(message.len())?;
///         message.copy_to(0, &mut slot);
///         slot.commit();
///         channel.flush()?;
///     }
///     channel.close()
/// }
///
/// let (client, server) = Channel::pair(&immring::Config::new())?;
/// let server = std::thread::spawn(|| echo(server));
/// client.send(b"ping")?;
/// assert_eq!(client.recv()?.unwrap().to_vec(), b"ping");
/// client.close()?;
/// server.join().unwrap()?;
/// # Ok::<(), immring::Error>(())
/// ```
pub struct Channel {
    pub(super) connection: Connection,
    pub(super) waiting: Waiting,
}

// A debug build inlines no fast path: a copy at every call makes it slow to compile.
impl Channel {
    pub(super) fn new(connection: Connection, config: &Config) -> Self {
        Self { connection, waiting: Waiting::new(config) }
    }

    /// Connects to a [`Listener`](crate::Listener), trying each of the addresses in turn. It
    /// returns once the listener has accepted.
    ///
    /// ```no_run
    /// let channel = immring::Channel::connect("192.0.2.1:7471", &immring::Config::new())?;
    /// channel.send(b"hello")?;
    /// channel.close()?;
    /// # Ok::<(), immring::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The last address's: no device, nobody listening, a peer that does not fit, or the timeout.
    pub fn connect(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        first_of(address, |address| Connecting::start(address, config)?.finish())
    }

    /// Two connected ends on the simulated device, which needs no hardware, library or privilege.
    /// It takes at most 256 receives and a send depth of 128.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidConfig`], or [`ErrorKind::Unsupported`] beyond the device's limits.
    pub fn pair(config: &Config) -> Result<(Self, Self)> {
        Self::pair_on(immring_sim::Options::default(), config)
    }

    /// The same on a device with a character of its own, such as iWARP's or one that reorders.
    /// The depths come from `config`, and the device never waits to be stepped.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidConfig`], or [`ErrorKind::Unsupported`] beyond the device's limits.
    pub fn pair_on(device: immring_sim::Options, config: &Config) -> Result<(Self, Self)> {
        Ok(simulated_pair(device, [config, config])?.map(|end| Self::new(end, config)).into())
    }

    /// Sends one message, behind any that were committed. On success it is on its way; after an
    /// error that is not fatal, such as a timeout, it has not been queued.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::TooLarge`], [`ErrorKind::Reserved`] or [`ErrorKind::Shutdown`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn send(&self, message: &[u8]) -> Result<()> {
        self.block_rarely(
            Call::Send,
            #[inline(always)]
            move || self.connection.send(message),
        )
    }

    /// Like [`send`](Self::send), but never blocks.
    ///
    /// # Errors
    ///
    /// As for the call that blocks, or [`ErrorKind::WouldBlock`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_send(&self, message: &[u8]) -> Result<()> {
        self.connection.once(
            Call::Send,
            #[cfg_attr(not(debug_assertions), inline(always))]
            || {
                self.connection
                    .send(message)
                    .inspect_err(|_| self.connection.await_room(message.len()))
            },
        )
    }

    /// Sends one message that is made of several parts, such as a header and a body.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send).
    pub fn send_vectored(&self, parts: &[IoSlice<'_>]) -> Result<()> {
        self.block(Call::Send, || self.connection.send_vectored(parts))
    }

    /// Like [`send_vectored`](Self::send_vectored), but never blocks.
    ///
    /// # Errors
    ///
    /// As for [`try_send`](Self::try_send).
    pub fn try_send_vectored(&self, parts: &[IoSlice<'_>]) -> Result<()> {
        let refused = |_: &_| self.connection.await_room(total_len(parts));
        self.connection
            .once(Call::Send, || self.connection.send_vectored(parts).inspect_err(refused))
    }

    /// Reserves room for a message of up to `len` bytes, to be written in place and committed.
    /// One slot can be open at a time.
    ///
    /// Committed messages go out together, as one WRITE, at the next [`flush`](Self::flush), or
    /// sooner if a call on this channel has to wait or has something to tell the peer.
    ///
    /// ```
    /// # let (channel, peer) = immring::Channel::pair(&immring::Config::new())?;
    /// for number in 0..100u64 {
    ///     let mut slot = channel.reserve(8)?;
    ///     slot.copy_from_slice(&number.to_be_bytes());
    ///     slot.commit();
    /// }
    /// channel.flush()?;
    /// assert_eq!(channel.stats().writes, 1);
    /// # Ok::<(), immring::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::TooLarge`], [`ErrorKind::Reserved`] or [`ErrorKind::Shutdown`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn reserve(&self, len: usize) -> Result<Slot<'_>> {
        self.connection.begin_call()?;
        loop {
            if let Ok(slot) = self.connection.reserve(len) {
                return Ok(slot);
            }
            self.wait_for_room(len)?;
        }
    }

    /// It hands over no slot, so that the usual one can stay in the CPU's registers.
    #[cold]
    #[inline(never)]
    fn wait_for_room(&self, len: usize) -> Result<()> {
        self.block(Call::Reserve, || self.connection.reserve(len).map(drop))
    }

    /// Like [`reserve`](Self::reserve), but never blocks.
    ///
    /// # Errors
    ///
    /// As for the call that blocks, or [`ErrorKind::WouldBlock`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_reserve(&self, len: usize) -> Result<Slot<'_>> {
        self.connection.once(Call::Reserve, || {
            self.connection.reserve(len).inspect_err(|_| self.connection.await_room(len))
        })
    }

    /// Sends all committed messages, and whatever is due back to the peer. It waits only if that
    /// takes a credit or a send-queue slot that is not there.
    ///
    /// # Errors
    ///
    /// Only [the usual](Self#errors).
    #[inline]
    pub fn flush(&self) -> Result<()> {
        self.block_rarely(
            Call::Flush,
            #[inline(always)]
            move || self.connection.flush(),
        )
    }

    /// Like [`flush`](Self::flush), but never blocks. Repeat it until it succeeds before you
    /// leave the channel alone.
    ///
    /// # Errors
    ///
    /// As for the call that blocks, or [`ErrorKind::WouldBlock`].
    #[inline]
    pub fn try_flush(&self) -> Result<()> {
        self.connection.once(Call::Flush, || self.connection.flush())
    }

    /// Takes the next message. `None` is the clean end of the peer's messages: a cut stream is
    /// always an error, which comes after all that was delivered.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Pinned`] in place of waiting, if the messages held leave the peer no room for
    /// one of the largest size.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn recv(&self) -> Result<Option<Message<'_>>> {
        self.connection.begin_call()?;
        loop {
            match self.connection.recv() {
                Ok(message) => return Ok(message.map(Message)),
                Err(obstacle) => self.wait_for_message(obstacle)?,
            }
        }
    }

    /// It hands over no message, so that the usual one can stay in the CPU's registers.
    #[cold]
    #[inline(never)]
    fn wait_for_message(&self, obstacle: Obstacle) -> Result<()> {
        if obstacle != Obstacle::WouldBlock {
            return Err(self.connection.conclude(Call::Receive, obstacle));
        }
        self.block(Call::Receive, || self.connection.await_message())
    }

    /// Like [`recv`](Self::recv), but never blocks.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::WouldBlock`] if there is no message.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_recv(&self) -> Result<Option<Message<'_>>> {
        self.connection.once(
            Call::Receive,
            #[cfg_attr(not(debug_assertions), inline(always))]
            || Ok(self.connection.recv()?.map(Message)),
        )
    }

    /// Ends this direction behind the messages already committed, and waits until the peer's
    /// device has them all. Receiving goes on.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Reserved`] while a slot is open.
    pub fn shutdown(&self) -> Result<()> {
        self.block(Call::Shutdown, || self.connection.shutdown())
    }

    /// Like [`shutdown`](Self::shutdown), but never blocks. The direction is ended even if this
    /// would block.
    ///
    /// # Errors
    ///
    /// As for the call that blocks, or [`ErrorKind::WouldBlock`].
    pub fn try_shutdown(&self) -> Result<()> {
        self.connection.once(Call::Shutdown, || self.connection.shutdown())
    }

    /// Shuts down, and waits for the peer to do the same. Success means that each end has
    /// received and dropped every message of the other.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unread`] if a message is or becomes unread. If the peer may still be sending,
    /// call [`shutdown`](Self::shutdown) and receive until `None` first.
    pub fn close(self) -> Result<()> {
        self.block(Call::Close, || self.connection.close())
    }

    /// Like [`close`](Self::close), but never blocks, and [`ErrorKind::Unread`] loses nothing.
    /// Drop the channel once it has succeeded.
    ///
    /// # Errors
    ///
    /// As for the call that blocks, or [`ErrorKind::WouldBlock`].
    pub fn try_close(&self) -> Result<()> {
        self.connection.once(Call::Close, || self.connection.close())
    }

    /// Bounds each blocking call other than [`recv`](Self::recv). The default is no bound.
    pub fn set_send_timeout(&self, timeout: Option<Duration>) {
        self.waiting.send_timeout.set(timeout);
    }

    /// Bounds each [`recv`](Self::recv). The default is no bound.
    pub fn set_recv_timeout(&self, timeout: Option<Duration>) {
        self.waiting.recv_timeout.set(timeout);
    }

    /// The longest message, in either direction.
    #[inline]
    pub fn max_message(&self) -> usize {
        self.connection.max_message()
    }

    /// The size of each direction's ring.
    pub fn ring_size(&self) -> usize {
        self.connection.ring_size()
    }

    /// How this end announces its messages.
    pub fn send_mode(&self) -> Mode {
        self.connection.modes().0
    }

    /// How the peer announces its messages.
    pub fn recv_mode(&self) -> Mode {
        self.connection.modes().1
    }

    /// The provider's name: `mlx5`, `rxe`, `siw`, `verbs`, `tcp`, `shm` or `sim`, or your own.
    pub fn provider(&self) -> &'static str {
        self.connection.device.provider
    }

    /// The device's name.
    pub fn device(&self) -> &str {
        &self.connection.device.name
    }

    /// This end's address. A simulated channel has none.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.connection.addresses().map(|(local, _)| local)
    }

    /// The peer's address. A simulated channel has none.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.connection.addresses().map(|(_, peer)| peer)
    }

    /// The counters.
    pub fn stats(&self) -> Stats {
        self.connection.stats()
    }
}

pub(super) fn total_len(parts: &[IoSlice<'_>]) -> usize {
    parts.iter().fold(0, |total, part| total.saturating_add(part.len()))
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel")
            .field("peer", &self.peer_addr())
            .field("device", &self.device())
            .field("provider", &self.provider())
            .field("mode", &self.send_mode())
            .field("ring_size", &self.ring_size())
            .finish_non_exhaustive()
    }
}
