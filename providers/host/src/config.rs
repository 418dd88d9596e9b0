//! The settings of a channel.

#![forbid(unsafe_code)]

use std::fmt;
use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use immring_core::transfer::Transfers;
use immring_core::{Notify, Params, Service};

use crate::reactor::Workers;
use crate::transport::Settings;
use crate::{Bootstrap, Domain, Error, ErrorKind, Mtu, Provider, Result, Transport};

/// How a blocking call waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wait {
    /// Spin briefly, then sleep until the device reports a completion.
    Sleep,
    /// Keep a CPU busy, for the lowest latency. On rxe it yields to the driver's kernel threads.
    Spin,
}

/// The settings of a channel. The two ends need not agree, except on the bootstrap and on
/// [`Notify::Poll`].
///
/// Impossible values are refused when the configuration is used.
///
/// ```
/// use immring::{Config, Wait};
///
/// let config = Config::new().ring_size(1 << 20).wait(Wait::Spin);
/// assert!(config.locked_bytes()? < 3 << 20);
/// # Ok::<(), immring::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    ring_size: usize,
    max_message: Option<usize>,
    receives: Option<u32>,
    send_depth: Option<u32>,
    signal_interval: Option<u32>,
    pub(crate) max_inline: Option<u32>,
    max_gather: u32,
    service: Service,
    wait: Option<Wait>,
    pub(crate) spin_before_sleep: Option<Duration>,
    pub(crate) connect_timeout: Duration,
    pub(crate) max_handshakes: usize,
    pub(crate) transfer_window: usize,
    filter: Option<Filter>,
    /// `None` leaves it to the environment.
    transport: Option<Transport>,
    pub(crate) settings: Settings,
    /// Set where handshakes share their thread with live channels.
    pub(crate) workers: Option<Workers>,
}

/// A panic in it reaches whoever was accepting, and leaves the listener as it was.
#[derive(Clone)]
struct Filter(Arc<AssertUnwindSafe<Box<Admits>>>);

type Admits = dyn Fn(SocketAddr) -> bool + Send + Sync;

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Filter")
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            ring_size: 512 << 10,
            max_message: None,
            receives: None,
            send_depth: None,
            signal_interval: None,
            max_inline: None,
            max_gather: 4,
            service: Service::Messages,
            wait: None,
            spin_before_sleep: None,
            connect_timeout: Duration::from_secs(10),
            max_handshakes: 32,
            transfer_window: Transfers::DEFAULT_WINDOW as usize,
            filter: None,
            transport: None,
            settings: Settings::default(),
            workers: None,
        }
    }

    /// For thousands of channels in a [`Hub`](crate::Hub), each of which then takes at most 32 KiB
    /// where pages have 4 KiB. Messages are at most 1 KiB, and a few are in flight at once.
    ///
    /// It sets the ring size to 2 KiB, 7 receives, a send depth of 4, an inline limit of 48 bytes and
    /// 256 handshakes at once. A peer with other settings gets this end's smaller ring.
    ///
    /// ```
    /// let config = immring::Config::for_many_channels();
    /// assert_eq!(immring::Channel::pair(&config)?.0.max_message(), 1024);
    /// # Ok::<(), immring::Error>(())
    /// ```
    pub fn for_many_channels() -> Self {
        // With these, the ring takes one page, the mirror two, and rxe's queues one each.
        let config = Self::new().ring_size(2048).max_message(1024).max_handshakes(256);
        config.receives(7).send_depth(4).max_inline(48)
    }

    /// The bytes in each direction's ring: a power of two from 256 to 1 GiB, by default 512 KiB.
    /// A channel uses the smaller of its two ends' sizes.
    pub fn ring_size(self, bytes: usize) -> Self {
        Self { ring_size: bytes, ..self }
    }

    /// The longest message: by default a quarter of the ring, up to 4 MiB. It can be at most 9
    /// bytes short of three quarters of the ring, and at most 32 bytes short of 8 MiB. A channel
    /// uses the smaller of its two ends' values.
    pub fn max_message(self, bytes: usize) -> Self {
        Self { max_message: Some(bytes), ..self }
    }

    /// The receives kept posted, which bound the peer's flushes in flight: 3 to 32,768. The
    /// default is one for every 512 bytes of ring, from 8 to 127.
    pub fn receives(self, count: u32) -> Self {
        Self { receives: Some(count), ..self }
    }

    /// The requests in flight: 2 to 32,768, or 1 with [`Notify::Imm`]. The default is that of
    /// [`receives`](Self::receives).
    pub fn send_depth(self, count: u32) -> Self {
        Self { send_depth: Some(count), ..self }
    }

    /// Asks for a completion for one request in this many. The default, half the send depth, is
    /// also the most.
    pub fn signal_interval(self, requests: u32) -> Self {
        Self { signal_interval: Some(requests), ..self }
    }

    /// Copies batches up to this long into the work request, as far as the device allows. Each
    /// message takes 8 bytes more than its length, rounded up to 8. The default is 92, and 204 on
    /// mlx5.
    pub fn max_inline(self, bytes: u32) -> Self {
        Self { max_inline: Some(bytes), ..self }
    }

    /// The gather lists that a [`driver::QueuePair`](crate::driver::QueuePair) asks its device for: by
    /// default of 4 spans, and at most 32. Channels ignore it.
    pub fn max_gather(self, spans: u32) -> Self {
        Self { max_gather: spans, ..self }
    }

    /// How data is announced. The default is [`Notify::Auto`].
    pub fn notify(mut self, notify: Notify) -> Self {
        self.settings.notify = notify;
        self
    }

    /// How blocking calls wait. The default is to sleep, except with [`Notify::Poll`], which
    /// can only spin.
    pub fn wait(self, wait: Wait) -> Self {
        Self { wait: Some(wait), ..self }
    }

    /// How long [`Wait::Sleep`] spins first. By default the spin follows the waits that it sees,
    /// between 20 µs and 2 ms. However long it is, the end of the peer cuts it short:
    ///
    /// ```
    /// use std::time::Duration;
    /// use immring::{Channel, Config, ErrorKind};
    ///
    /// let (peer, channel) = Channel::pair(&Config::new().spin_before_sleep(Duration::MAX))?;
    /// # channel.set_recv_timeout(Some(Duration::from_secs(5)));
    /// drop(peer);
    /// assert_eq!(channel.recv().unwrap_err().kind(), ErrorKind::Disconnected);
    /// # Ok::<(), immring::Error>(())
    /// ```
    pub fn spin_before_sleep(self, duration: Duration) -> Self {
        Self { spin_before_sleep: Some(duration), ..self }
    }

    /// What carries the channel. The default is [`Transport::RDMA`], so that nobody is silently
    /// slow, unless the environment variable `IMMRING_TRANSPORT` names another.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// The transport that it stands for, be that by [`transport`](Self::transport), the environment
    /// or default.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidConfig`], if the configuration is impossible or the variable names none.
    pub fn chosen_transport(&self) -> Result<Transport> {
        self.params()?;
        self.transport.map_or_else(Transport::from_environment, Ok)
    }

    /// The code that drives an RDMA device. The default is [`Provider::AUTO`].
    pub fn provider(mut self, provider: Provider) -> Self {
        self.settings.provider = provider;
        self
    }

    /// The only device to use, such as `mlx5_0`. By default the address decides.
    pub fn device(mut self, name: impl Into<String>) -> Self {
        self.settings.rdma.device = Some(name.into());
        self
    }

    /// How the two ends find each other. The default is rdma_cm.
    pub fn bootstrap(mut self, bootstrap: Bootstrap) -> Self {
        self.settings.rdma.bootstrap = bootstrap;
        self
    }

    /// The device's port, from 1, for [`Bootstrap::Tcp`].
    pub fn port(mut self, number: u8) -> Self {
        self.settings.rdma.port = Some(number);
        self
    }

    /// The entry of the port's GID table, for [`Bootstrap::Tcp`].
    pub fn gid_index(mut self, index: u32) -> Self {
        self.settings.rdma.gid_index = Some(index);
        self
    }

    /// A bound on the path MTU, for [`Bootstrap::Tcp`].
    pub fn mtu(mut self, mtu: Mtu) -> Self {
        self.settings.rdma.mtu = Some(mtu);
        self
    }

    /// The traffic class of this end's RDMA packets, by which a lossless RoCE network knows them.
    /// It is four times the DSCP, plus the ECN bits: 106 for DSCP 26.
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.settings.rdma.traffic_class = Some(class);
        self
    }

    /// InfiniBand's service level, up to 15, or on RoCE the Ethernet priority, up to 7. rdma_cm
    /// chooses its own, so with that bootstrap a path that has another is refused.
    pub fn service_level(mut self, level: u8) -> Self {
        self.settings.rdma.service_level = Some(level);
        self
    }

    /// The key of the InfiniBand partition to join, such as `0x8001`. By default it is the port's
    /// first. rdma_cm goes by the address, so with that bootstrap an address in another is refused.
    pub fn pkey(mut self, key: u16) -> Self {
        self.settings.rdma.pkey = Some(key);
        self
    }

    /// Whether the peer may be another user's process, on [`Transport::SHM`]. By default it may
    /// not. Each end checks for itself, so both have to allow it.
    pub fn allow_other_users(mut self, allowed: bool) -> Self {
        self.settings.other_users = allowed;
        self
    }

    /// How long a handshake may take, at either end. The default is 10 seconds.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: timeout, ..self }
    }

    /// How soon a waiting channel notices a crashed host or a cut link: at least 100 ms, and by
    /// default 10 seconds. The peer's device answers the probes, so a slow or paused application
    /// is never taken for dead.
    ///
    /// `None` sends no probes. RoCE and InfiniBand still give up on a request that stays
    /// unacknowledged: see [`retransmit_timeout`](Self::retransmit_timeout).
    pub fn peer_timeout(mut self, timeout: Option<Duration>) -> Self {
        self.settings.set_peer_timeout(timeout);
        self
    }

    /// How long RoCE and InfiniBand wait before each of their six retransmissions. The default
    /// is a seventh of the peer timeout. Less recovers sooner from a lost packet, and gives up
    /// sooner on a cut link.
    ///
    /// While there is a peer timeout, rxe instead retransmits until that has passed, by default
    /// every 67 ms.
    pub fn retransmit_timeout(mut self, timeout: Duration) -> Self {
        self.settings.rdma.ack_timeout = Some(timeout);
        self
    }

    /// How many handshakes a listener has in progress at once, by default 32. Strangers can make
    /// it lock at most this many times [`locked_bytes`](Self::locked_bytes).
    pub fn max_handshakes(self, count: usize) -> Self {
        Self { max_handshakes: count, ..self }
    }

    /// Has a listener or a hub refuse each peer whose address `filter` does not like, before any
    /// memory is locked or queue is made for it. That is reported as a failed handshake.
    pub fn accept_if(self, filter: impl Fn(SocketAddr) -> bool + Send + Sync + 'static) -> Self {
        Self { filter: Some(Filter(Arc::new(AssertUnwindSafe(Box::new(filter))))), ..self }
    }

    pub(crate) fn admits(&self, peer: SocketAddr) -> bool {
        // A listener on both IP versions sees an IPv4 peer under a mapped address.
        let peer = if peer.ip().to_canonical().is_ipv4() {
            (peer.ip().to_canonical(), peer.port()).into()
        } else {
            peer
        };
        self.filter.as_ref().is_none_or(|filter| (filter.0.0)(peer))
    }

    /// Puts the channels in `domain`, so that they share its memory. By default each has a domain
    /// of its own, which keeps their peers apart. Only the transport and the device that the domain
    /// was made for can then be used.
    pub fn domain(mut self, domain: &Domain) -> Self {
        self.settings.domain = Some(domain.keys.clone());
        self
    }

    /// How many bytes of transfers the device has at once, by default 4 MiB. It is the most that
    /// goes on moving while no call is made, and also the most that a message has to wait behind.
    /// Requests are at most 1 MiB, so the [send depth](Self::send_depth) bounds it too.
    pub fn transfer_window(self, bytes: usize) -> Self {
        Self { transfer_window: bytes, ..self }
    }

    /// The memory that one channel locks for its rings and buffers. The device's queues come on
    /// top.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidConfig`], if the configuration is impossible.
    pub fn locked_bytes(&self) -> Result<usize> {
        Ok(crate::connection::locked_bytes(&self.params()?))
    }

    /// Checks everything, and derives the sizes that were left open.
    pub(crate) fn params(&self) -> Result<Params> {
        let refuse = |reason| Err(Error::new(ErrorKind::InvalidConfig, reason));
        if self.settings.notify == Notify::Poll && self.wait == Some(Wait::Sleep) {
            return refuse(
                "polled data makes no completion, so nothing would wake a sleeper: spin, or use another notify mode",
            );
        }
        if self.settings.peer_timeout().is_some_and(|timeout| timeout < Duration::from_millis(100))
        {
            return refuse("the peer timeout must be at least 100 ms, or off");
        }
        if self.transfer_window == 0 {
            return refuse("the transfer window cannot be empty");
        }
        if self.max_handshakes == 0 {
            return refuse("a listener needs room for at least one handshake");
        }
        let narrow = |bytes: usize| u32::try_from(bytes).unwrap_or(u32::MAX);
        let defaults = Params::new(narrow(self.ring_size));
        let mut params = defaults.with_send_depth(self.send_depth.unwrap_or(defaults.send_depth));
        params.max_message = self.max_message.map_or(params.max_message, narrow);
        params.receives = self.receives.unwrap_or(params.receives);
        params.signal_interval = self.signal_interval.unwrap_or(params.signal_interval);
        params.max_inline = self.max_inline.unwrap_or(params.max_inline);
        params.notify = self.settings.notify;
        params.service = self.service;
        params.validate()?;
        Ok(params)
    }

    pub(crate) fn sleeps(&self) -> bool {
        self.settings.notify != Notify::Poll && self.wait != Some(Wait::Spin)
    }

    /// The same settings, with handshakes that leave their waits for hardware to other threads.
    pub(crate) fn with_workers(&self) -> Self {
        Self { workers: Some(Workers::default()), ..self.clone() }
    }

    /// The same settings, with what the channels of one hub share.
    pub(crate) fn for_hub(&self) -> Self {
        let mut config = self.with_workers();
        config.settings.shared_events = Some(Arc::default());
        config
    }

    /// The same settings for a queue pair with no channel, on which nobody probes the peer.
    pub(crate) fn for_driver(&self) -> Self {
        let mut config = self.clone().notify(Notify::Auto);
        (config.settings.max_gather, config.settings.rdma.probed) = (self.max_gather, false);
        config
    }

    /// For whatever learns of data through a descriptor.
    pub(crate) fn require_wakeups(&self) -> Result<()> {
        if self.settings.notify == Notify::Poll { Err(polled_cannot_wake()) } else { Ok(()) }
    }

    /// The same settings for a latest-value channel, with a ring of about 64 slots if the ring
    /// size allows, and at least 4. `None` takes the largest message as the value's size.
    pub(crate) fn for_values(&self, service: Service, size: Option<usize>) -> Result<Self> {
        let defaults = self.params()?;
        let size = size.unwrap_or(defaults.max_message as usize);
        let slots = |count: usize| {
            (size.min(1 << 24).next_multiple_of(8) + 16).saturating_mul(count).next_power_of_two()
        };
        let ring_size = self.ring_size.min(slots(64)).max(slots(4));
        let (receives, send_depth) = (Some(defaults.receives), Some(defaults.send_depth));
        Ok(Self {
            ring_size: ring_size.max(256),
            max_message: Some(size),
            receives,
            send_depth,
            service,
            ..self.clone()
        })
    }
}

pub(crate) fn polled_cannot_wake() -> Error {
    let reason = "polled data makes no completion, so it cannot wake an event loop, tokio or a hub: use another notify mode";
    Error::new(ErrorKind::Unsupported, reason)
}
