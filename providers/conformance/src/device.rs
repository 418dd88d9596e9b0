//! The harness for any [`Driver`], on the device that the environment names.

use std::env;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use immring_core::provider::{Access, Capabilities, CompletionQueue, QueuePair, Shapes};
use immring_verbs::{
    Bootstrap, Connection, Context, DeviceCq, Driver, DriverKind, Listener, Options, Plain,
    ProtectionDomain, QueueSizes, Transport, sys,
};
use rustix::event::{PollFd, PollFlags, poll};

use crate::{End, Expected, Harness, Keys, Shape};

const PATIENCE: Duration = Duration::from_secs(30);
/// The gather lists that are wished for. They fit the room of the suite's inline payloads.
const GATHER: u32 = 4;

/// Connects queue pairs of driver `D` to each other.
#[derive(Debug)]
pub struct DeviceHarness<D> {
    listener: Listener,
    options: Options,
    expected: Expected,
    driver_level: Option<Shapes>,
    driver: std::marker::PhantomData<D>,
}

impl<D: Driver> DeviceHarness<D> {
    /// Uses `IMMRING_TEST_DEVICE`, `IMMRING_TEST_ADDR` and `IMMRING_TEST_BOOTSTRAP`.
    #[allow(clippy::new_without_default, reason = "it needs the environment")]
    pub fn new() -> Self {
        let variable = |name| env::var(name).unwrap_or_else(|_| panic!("{name} is not set"));
        let bootstrap = match variable("IMMRING_TEST_BOOTSTRAP").as_str() {
            "cm" => Bootstrap::Cm,
            "tcp" => Bootstrap::Tcp,
            other => panic!("there is no bootstrap named {other}"),
        };
        Self::on(&variable("IMMRING_TEST_DEVICE"), &variable("IMMRING_TEST_ADDR"), bootstrap)
    }

    /// Uses `device`, and listens on the IP address `address`.
    pub fn on(device: &str, address: &str, bootstrap: Bootstrap) -> Self {
        let mut options = Options::default();
        options.device = Some(device.into());
        options.bootstrap = bootstrap;
        let address = SocketAddr::new(address.parse().expect("an IP address"), 0);
        let listener = Listener::bind(address, &options).unwrap();
        let context = Context::open(device).unwrap();
        let mut capabilities = Capabilities::empty();
        if context.device().transport == Transport::InfiniBand {
            capabilities = Capabilities::IMMEDIATE | Capabilities::ACKNOWLEDGED;
            capabilities.set(Capabilities::ATOMICS, context.device().limits.atomics);
        }
        let expected = Expected { capabilities, shares_completion_queues: true };
        let mut harness =
            Self { listener, options, expected, driver_level: None, driver: Default::default() };
        // Whether hardware places in order shows only on a connected queue pair.
        if !matches!(context.device().kind, DriverKind::Rxe | DriverKind::Siw) {
            let shape = Shape { send_depth: 1, recv_depth: 1, max_inline: 0 };
            let granted = harness.pair::<Plain, Plain>(shape, None).0.qp.limits().capabilities;
            harness.expected.capabilities |= granted & Capabilities::IN_ORDER_PLACEMENT;
        }
        harness
    }

    /// Also holds the driver to the [driver level](Harness::driver_level).
    #[must_use]
    pub fn with_driver_level(self) -> Self {
        let context = Context::open(self.options.device.as_deref().unwrap()).unwrap();
        let has_immediates = self.expected.capabilities.contains(Capabilities::IMMEDIATE);
        // iWARP NICs may have to do without lists.
        let has_lists = has_immediates || context.device().kind == DriverKind::Siw;
        let spans = if has_lists { GATHER.min(context.device().limits.max_gather) } else { 1 };
        Self { driver_level: Some(Shapes::new(spans, has_immediates)), ..self }
    }

    /// Connects an end of driver `A` to a listening end of driver `B`. The first reports to
    /// `shared`, if given.
    pub fn pair<A: Driver, B: Driver>(
        &mut self,
        shape: Shape,
        shared: Option<&A::Cq>,
    ) -> (DeviceEnd<A>, DeviceEnd<B>) {
        let deadline = Instant::now() + PATIENCE;
        let dialled = Connection::dial(self.listener.local_addr(), &self.options).unwrap();
        let mut first = Joining::<A>::Resolving(dialled);
        let mut second = None;
        loop {
            first = first.advance(shape, shared);
            second = second.or_else(|| self.listener.poll().unwrap().map(Joining::<B>::Resolving));
            second = second.map(|end| end.advance(shape, None));
            if let (Joining::Ready(_), Some(Joining::Ready(_))) = (&first, &second) {
                return (first.into_end(), second.unwrap().into_end());
            }
            let other = second.as_ref().map_or(self.listener.as_fd(), Joining::fd);
            let left = deadline.saturating_duration_since(Instant::now());
            assert!(readable(&[first.fd(), other], left), "connecting timed out");
        }
    }
}

impl<D: Driver> Harness for DeviceHarness<D> {
    type End = DeviceEnd<D>;

    fn expected(&self) -> Expected {
        self.expected
    }

    fn driver_level(&self) -> Option<Shapes> {
        self.driver_level
    }

    fn connect(&mut self, shape: Shape) -> [Self::End; 2] {
        self.pair(shape, None).into()
    }

    fn connect_beside(&mut self, host: &mut Self::End, shape: Shape) -> Option<[Self::End; 2]> {
        Some(self.pair(shape, host.cq.as_ref()).into())
    }
}

enum Joining<D: Driver> {
    Resolving(Connection),
    Connecting(DeviceEnd<D>),
    Ready(DeviceEnd<D>),
}

impl<D: Driver> Joining<D> {
    fn advance(self, shape: Shape, shared: Option<&D::Cq>) -> Self {
        let mut end = match self {
            Self::Resolving(mut connection) => match connection.poll_device().unwrap() {
                Some(context) => DeviceEnd::new(connection, &context, shape, shared),
                None => return Self::Resolving(connection),
            },
            Self::Connecting(end) | Self::Ready(end) => end,
        };
        let ready = end.connection.poll_established(&mut end.qp).unwrap();
        if ready { Self::Ready(end) } else { Self::Connecting(end) }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Resolving(connection) => connection.as_fd(),
            Self::Connecting(end) | Self::Ready(end) => end.connection.as_fd(),
        }
    }

    fn into_end(self) -> DeviceEnd<D> {
        let Self::Ready(end) = self else { panic!("the end is not connected") };
        end
    }
}

/// A connected queue pair. The fields are in the order of teardown.
#[derive(Debug)]
pub struct DeviceEnd<D: Driver> {
    /// The queue pair.
    pub qp: D::Qp,
    /// Its connection.
    pub connection: Connection,
    registrations: Vec<Registration>,
    /// Its completion queue, unless it reports to another end's.
    pub cq: Option<D::Cq>,
    /// Its protection domain.
    pub domain: Arc<ProtectionDomain>,
    wakeups: u32,
}

impl<D: Driver> DeviceEnd<D> {
    fn new(
        mut connection: Connection,
        context: &Arc<Context>,
        shape: Shape,
        shared: Option<&D::Cq>,
    ) -> Self {
        let domain = ProtectionDomain::new(context).unwrap();
        // Room for two queue pairs, whose depths a device may double.
        let entries = 4 * (shape.send_depth + shape.recv_depth);
        let cq = shared.is_none().then(|| D::create_cq(context, entries).unwrap());
        let sizes = QueueSizes::new(shape.send_depth, shape.recv_depth, shape.max_inline)
            .with_gather(GATHER.min(shape.max_inline / 16));
        let mut qp = D::create_qp(&domain, shared.or(cq.as_ref()).unwrap(), sizes).unwrap();
        connection.prepare(&mut qp).unwrap();
        Self { qp, connection, registrations: Vec::new(), cq, domain, wakeups: 0 }
    }
}

impl<D: Driver> End for DeviceEnd<D> {
    fn queue(&mut self) -> &mut dyn QueuePair {
        &mut self.qp
    }

    fn completions(&mut self) -> &mut dyn CompletionQueue {
        self.cq.as_mut().expect("a completion queue of its own")
    }

    unsafe fn register(&mut self, start: *mut u8, len: usize, access: Access) -> Keys {
        let register = self.domain.context().verbs().ibv_reg_mr;
        // SAFETY: the caller keeps the pages. `Access` has libibverbs' values.
        let mr = unsafe { register(self.domain.as_ptr(), start.cast(), len, access.bits().into()) };
        assert!(!mr.is_null(), "cannot register: {}", std::io::Error::last_os_error());
        // SAFETY: the registration was just made.
        let keys = unsafe { Keys { addr: start as u64, local: (*mr).lkey, remote: (*mr).rkey } };
        self.registrations.push(Registration { mr, keys });
        keys
    }

    fn deregister(&mut self, keys: Keys) {
        self.registrations.retain(|registration| registration.keys != keys);
    }

    fn wait(&mut self, timeout: Duration) -> bool {
        let cq = self.cq.as_mut().expect("a completion queue of its own");
        if self.wakeups == 0 && readable(&[cq.event_fd()], timeout) {
            self.wakeups = cq.take_events().unwrap();
        }
        self.wakeups.checked_sub(1).map(|left| self.wakeups = left).is_some()
    }
}

/// The suite owns its memory, which a `Region` cannot cover.
#[derive(Debug)]
struct Registration {
    mr: *mut sys::ibv_mr,
    keys: Keys,
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the registration is ours, and is ended once.
        assert_eq!(unsafe { (sys::ibverbs().unwrap().ibv_dereg_mr)(self.mr) }, 0);
    }
}

/// Whether any of the descriptors becomes readable in time.
pub fn readable(fds: &[BorrowedFd<'_>], timeout: Duration) -> bool {
    let mut fds: Vec<_> = fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    poll(&mut fds, timeout.try_into().ok().as_ref()).is_ok_and(|ready| ready > 0)
}
