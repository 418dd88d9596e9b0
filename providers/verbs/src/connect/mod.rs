//! Connection set-up, as state machines that never wait for the peer.

mod cm;
mod fabric;
mod options;
mod tcp;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

pub use cm::SharedEvents;
pub(crate) use cm::close_removed_devices;
pub use options::{Bootstrap, Options};
pub(crate) use tcp::frame;

use crate::interfaces::Interfaces;
use crate::limits::unless_exhausted;
use crate::{Context, DeviceQp, Error, Generation, Limit, Result};

/// One end of a connection, from the first packet to the last.
///
/// Both ends take the same steps, whichever the bootstrap:
///
/// 1. [`poll_device`](Self::poll_device) until it names the device, and create a queue pair there;
/// 2. [`prepare`](Self::prepare) the queue pair, and post its receives;
/// 3. [`poll_established`](Self::poll_established) until it says so;
/// 4. [`poll_disconnected`](Self::poll_disconnected) from then on.
///
/// When a poll says "not yet", and only then, wait for the descriptor to become readable. It stays
/// the same, unless it is [shared](Self::share_events). Timeouts are the caller's. An error is final.
///
/// Dropping rejects a request or ends a connection. Stop the queue pair first: a disconnection
/// does not stop a RoCE or InfiniBand device. On siw, dropping either waits up to 10 seconds if the
/// listener has yet to answer.
///
/// ```no_run
/// use immring_verbs::{Connection, Driver, Options, Plain, ProtectionDomain, QueueSizes};
/// # fn wait_until_readable(_: &Connection) {}
///
/// let mut connection = Connection::dial("192.0.2.1:7471".parse()?, &Options::default())?;
/// let context = loop {
///     match connection.poll_device()? {
///         Some(context) => break context,
///         None => wait_until_readable(&connection),
///     }
/// };
/// let cq = Plain::create_cq(&context, 32)?;
/// let domain = ProtectionDomain::new(&context)?;
/// let mut qp = Plain::create_qp(&domain, &cq, QueueSizes::new(16, 16, 64))?;
/// connection.prepare(&mut qp)?;
/// // Post receives here.
/// while !connection.poll_established(&mut qp)? {
///     wait_until_readable(&connection);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Connection {
    handshake: Box<dyn Handshake>,
    phase: Phase,
    generation: Generation,
}

#[derive(Debug)]
enum Phase {
    Resolving,
    Resolved(Arc<Context>),
    Prepared(Arc<Context>),
    Connecting(Arc<Context>),
    Established,
    Disconnected,
    Failed,
}

/// What a bootstrap does at each of [`Connection`]'s steps, which come in order.
trait Handshake: AsFd + std::fmt::Debug + Send {
    fn poll_device(&mut self) -> Result<Option<Arc<Context>>>;
    fn prepare(&mut self, context: &Context, qp: &mut dyn DeviceQp) -> Result<()>;
    /// Sends the request, or accepts it.
    fn start(&mut self, context: &Context, qp: &mut dyn DeviceQp) -> Result<()>;
    fn poll_established(&mut self, context: &Context, qp: &mut dyn DeviceQp) -> Result<bool>;
    fn share_events(&mut self, _: &Arc<SharedEvents>, _: Waker) -> Result<()> {
        Err(Error::InvalidOption("only the cm bootstrap can share an event channel"))
    }
    fn poll_disconnected(&mut self) -> Result<bool>;
    /// Ends whatever has begun. It may be repeated.
    fn close(&mut self);
    fn local_addr(&self) -> SocketAddr;
    fn peer_addr(&self) -> SocketAddr;
}

impl Connection {
    /// Starts to connect to a [`Listener`].
    ///
    /// With rdma_cm, a loopback or wildcard address stands for a local device's own.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidOption`], or why the address cannot be dialled from this machine.
    pub fn dial(peer: SocketAddr, options: &Options) -> Result<Self> {
        options.check()?;
        match options.bootstrap {
            Bootstrap::Cm => cm::Endpoint::dial(peer, options).map(Self::new),
            Bootstrap::Tcp => tcp::Endpoint::dial(peer, options).map(Self::new),
        }
        .map_err(unless_exhausted)
    }

    fn new(handshake: impl Handshake + 'static) -> Self {
        let generation = Generation::current();
        Self { handshake: Box::new(handshake), phase: Phase::Resolving, generation }
    }

    /// Advances until the device is known.
    ///
    /// # Errors
    ///
    /// Why the peer cannot be reached, or no device leads to it. [`Error::OutOfOrder`] at another
    /// stage, or after a failure.
    pub fn poll_device(&mut self) -> Result<Option<Arc<Context>>> {
        let context = match self.begin()? {
            Phase::Resolving => self.handshake.poll_device().map_err(unless_exhausted)?,
            Phase::Resolved(context) => Some(context),
            _ => return Err(Error::OutOfOrder("poll_device")),
        };
        self.phase = context.clone().map_or(Phase::Resolving, Phase::Resolved);
        Ok(context)
    }

    /// Readies a new queue pair of that device for receives to be posted.
    ///
    /// # Errors
    ///
    /// Why the queue pair cannot be readied. [`Error::OutOfOrder`] at another stage, or after a
    /// failure.
    pub fn prepare(&mut self, qp: &mut dyn DeviceQp) -> Result<()> {
        let Phase::Resolved(context) = self.begin()? else {
            return Err(Error::OutOfOrder("prepare"));
        };
        self.handshake.prepare(&context, qp)?;
        self.phase = Phase::Prepared(context);
        Ok(())
    }

    /// Advances until both queue pairs can send. The first call sends or accepts the request.
    ///
    /// On siw, that call of the dialling end waits in the kernel for TCP to connect.
    ///
    /// # Errors
    ///
    /// Why the connection was not made, such as [`Error::NobodyListening`] or [`Error::Rejected`].
    /// [`Error::OutOfOrder`] at another stage, or after a failure.
    pub fn poll_established(&mut self, qp: &mut dyn DeviceQp) -> Result<bool> {
        let context = match self.begin()? {
            Phase::Prepared(context) => self.handshake.start(&context, qp).map(|()| context)?,
            Phase::Connecting(context) => context,
            later @ (Phase::Established | Phase::Disconnected) => {
                self.phase = later;
                return Ok(true);
            }
            _ => return Err(Error::OutOfOrder("poll_established")),
        };
        if !self.handshake.poll_established(&context, qp)? {
            self.phase = Phase::Connecting(context);
            return Ok(false);
        }
        qp.established();
        tracing::debug!(peer = %self.peer_addr(), device = context.device().name, "connected");
        self.phase = Phase::Established;
        Ok(true)
    }

    /// Closes an established connection's descriptor, and has `shared` stand for it. When
    /// [`SharedEvents::dispatch`] learns of its end, `waker` is woken and
    /// [`poll_disconnected`](Self::poll_disconnected) says so.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidOption`] with the TCP bootstrap, whose socket has to stay.
    /// [`Error::OutOfOrder`] at another stage, or a second time.
    pub fn share_events(&mut self, shared: &Arc<SharedEvents>, waker: Waker) -> Result<()> {
        self.generation.check()?;
        match self.phase {
            Phase::Established => self.handshake.share_events(shared, waker),
            _ => Err(Error::OutOfOrder("share_events")),
        }
    }

    /// Whether either end has disconnected, the peer's process has ended, or rdma_cm has announced
    /// the device's removal. Then stop waiting on the descriptor. A cut link or a crashed host does
    /// not show here.
    ///
    /// # Errors
    ///
    /// [`Error::Os`] if the connection's events cannot be read. [`Error::OutOfOrder`] at another
    /// stage, or after a failure.
    pub fn poll_disconnected(&mut self) -> Result<bool> {
        let over = match self.begin()? {
            Phase::Established => self.handshake.poll_disconnected()?,
            Phase::Disconnected => true,
            _ => return Err(Error::OutOfOrder("poll_disconnected")),
        };
        self.phase = if over { Phase::Disconnected } else { Phase::Established };
        Ok(over)
    }

    /// Tells the peer that the connection is over, or rejects its request.
    pub fn disconnect(&mut self) {
        if self.generation.is_current() {
            self.handshake.close();
            self.phase = match self.phase {
                Phase::Established | Phase::Disconnected => Phase::Disconnected,
                _ => Phase::Failed,
            };
        }
    }

    /// This end's address, which is settled once the device is known.
    pub fn local_addr(&self) -> SocketAddr {
        self.handshake.local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.handshake.peer_addr()
    }

    /// Takes the phase, so that a step that returns early leaves the connection failed.
    fn begin(&mut self) -> Result<Phase> {
        self.generation.check()?;
        Ok(std::mem::replace(&mut self.phase, Phase::Failed))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handshake.as_fd()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.disconnect();
    }
}

/// Takes connection requests. Its descriptor is readable while one waits.
#[derive(Debug)]
pub struct Listener {
    socket: Socket,
    address: SocketAddr,
    options: Options,
    /// Devices that are kept open, or each request could cost a reopening.
    kept: Vec<Arc<Context>>,
    generation: Generation,
}

#[derive(Debug)]
enum Socket {
    Cm(cm::Listener),
    Tcp(tcp::Listener),
}

impl Listener {
    /// Listens on `address`. Port 0 picks a free port, and a wildcard covers every device.
    ///
    /// With rdma_cm, a loopback address is refused unless a device is attached to it.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidOption`], [`Error::NoDeviceForAddress`], or [`Error::Os`], as for an address
    /// in use.
    pub fn bind(address: SocketAddr, options: &Options) -> Result<Self> {
        options.check()?;
        let (socket, address) = match options.bootstrap {
            Bootstrap::Cm => {
                cm::Listener::bind(address, options).map(|(s, at)| (Socket::Cm(s), at))
            }
            Bootstrap::Tcp => {
                tcp::Listener::bind(address, options).map(|(s, at)| (Socket::Tcp(s), at))
            }
        }
        .map_err(unless_exhausted)?;
        let mut kept = match &socket {
            Socket::Cm(socket) if socket.device().is_some() => Vec::new(),
            _ => candidate_devices(options)?,
        };
        // Nothing would tell this listener to let go.
        kept.retain(|context| !context.may_hold_up_removal());
        let (options, generation) = (options.clone(), Generation::current());
        Ok(Self { socket, address, options, kept, generation })
    }

    /// Takes the next request, if one waits. It has a descriptor of its own, and outlives the
    /// listener.
    ///
    /// # Errors
    ///
    /// [`Error::NotListening`] for good, once the address has lost its device. [`Error::Os`] if the
    /// kernel refuses, or [`Error::Forked`] in a forked child.
    pub fn poll(&mut self) -> Result<Option<Connection>> {
        self.generation.check()?;
        self.kept.retain(|context| context.check_present().is_ok());
        Ok(match &mut self.socket {
            Socket::Cm(socket) => socket.poll(&self.options)?.map(Connection::new),
            Socket::Tcp(socket) => socket.poll(&self.options)?.map(Connection::new),
        })
    }

    /// How often to [`poll`](Self::poll) even without a request, if it can die and not say so.
    pub fn check_period(&self) -> Option<Duration> {
        matches!(&self.socket, Socket::Cm(socket) if socket.can_die_silently())
            .then_some(Duration::from_secs(2))
    }

    /// The device of every request, if the address or the options settle that.
    ///
    /// # Errors
    ///
    /// Those of [`Context::open`].
    pub fn device(&self) -> Result<Option<Arc<Context>>> {
        match &self.socket {
            Socket::Cm(socket) if socket.device().is_some() => Ok(socket.device().cloned()),
            _ => self.options.device.as_deref().map(Context::open).transpose(),
        }
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.socket {
            Socket::Cm(socket) => socket.as_fd(),
            Socket::Tcp(socket) => socket.as_fd(),
        }
    }
}

/// How many requests may wait for a listener. rdma_cm allows no more by default.
const BACKLOG: i32 = 1024;

/// Names the cause of a failure to reach `peer`.
fn dial_error(action: &'static str, peer: SocketAddr, source: io::Error) -> Error {
    match source.raw_os_error() {
        Some(libc::ECONNREFUSED) => Error::NobodyListening { peer },
        Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ETIMEDOUT) => {
            Error::Unreachable { peer, source }
        }
        _ => Error::os(action, source),
    }
}

/// The named device, or else every device that opens and can connect. There is at least one.
fn candidate_devices(options: &Options) -> Result<Vec<Arc<Context>>> {
    let open = |name: &str| {
        let context = Context::open(name)?;
        options::read_depth(context.device()).map(|_| context)
    };
    if let Some(name) = &options.device {
        return Ok(vec![open(name)?]);
    }
    let (mut contexts, mut failure) = (Vec::new(), Error::NoDevice);
    for name in crate::device_names()? {
        match open(&name) {
            Ok(context) => contexts.push(context),
            // That says nothing about the device, and the choice must not depend on it.
            Err(error) if error.limit().is_some_and(|it| it != Limit::DeviceAccess) => {
                return Err(error);
            }
            Err(error) => failure = error,
        }
    }
    if contexts.is_empty() { Err(failure) } else { Ok(contexts) }
}

/// The addresses of a network interface, apart from link-local ones.
///
/// # Errors
///
/// [`Error::Os`] if the interfaces cannot be listed.
pub fn interface_addresses(interface: &str) -> Result<Vec<IpAddr>> {
    Ok(Interfaces::list()?.addresses(|name| name == interface))
}
