//! What carries a channel, and the seam through which another crate can.
//!
//! A transport implements [`Network`], which yields an [`Endpoint`] for each connection. That
//! supplies queues, a [`Domain`] for memory, and news of the peer. Everything else in this crate
//! then works on it. The manual's page "Writing a provider" goes through an example.
//!
//! No method here waits for a peer. In a forked child none is called, but inherited values are dropped, which
//! must leave the parent's connections alone.

mod choice;
mod diagnosis;
mod domain;
mod endpoint;
mod queues;
pub(crate) mod rdma;
mod registration;
mod shm;
pub(crate) mod sim;
mod software;
mod tcp;
mod unpolled;

use std::any::Any;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::RefUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::time::Duration;

use immring_core::Notify;
use immring_verbs::Mapping;
pub use immring_verbs::Usage;
pub(crate) use immring_verbs::{Epoch, Generation, interface_addresses, page_size, threads};

pub(crate) use self::choice::Candidate;
pub use self::choice::Transport;
pub use self::domain::{Domain, Keys};
pub use self::endpoint::{Device, DeviceInfo, Endpoint, News, PeerState};
pub use self::queues::{AnyCq, AnyQp, Completions};
use self::rdma::Provider;
pub(crate) use self::registration::{Memory, Place, Registration};
use self::software::SoftwareDomain;
pub(crate) use self::unpolled::Unpolled;
use crate::{Error, ErrorKind, Result};

/// A way to reach peers by their socket addresses.
pub trait Network: Sync + RefUnwindSafe {
    /// The transport's name, as users see it.
    fn name(&self) -> &'static str;

    /// Starts to connect to a listener.
    ///
    /// # Errors
    ///
    /// Whatever rules the peer out at once.
    fn dial(&self, peer: SocketAddr, settings: &Settings) -> Result<Box<dyn Endpoint>>;

    /// Listens. Port 0 picks a free port.
    ///
    /// # Errors
    ///
    /// If the address is taken, or this transport cannot serve it.
    fn listen(&self, address: SocketAddr, settings: &Settings) -> Result<Box<dyn Listener>>;

    /// Makes a domain for many endpoints, which find it in [`Settings::domain`].
    ///
    /// # Errors
    ///
    /// If no device serves `local`. By default, always.
    fn create_domain(&self, local: IpAddr, settings: &Settings) -> Result<Arc<dyn Domain>> {
        let _ = (local, settings);
        Err(Error::new(ErrorKind::Unsupported, format!("{} cannot share a domain", self.name())))
    }
}

/// Takes connection requests. Its descriptor is readable while one waits.
pub trait Listener: AsFd + fmt::Debug + Send {
    /// The address that it listens on, with its port filled in.
    fn local_addr(&self) -> SocketAddr;

    /// Takes the next request, if one waits. Dropping the endpoint rejects it.
    ///
    /// # Errors
    ///
    /// The failure of one request, after which the listener goes on. After
    /// [`ErrorKind::NotListening`] it is dropped.
    fn accept(&mut self) -> Result<Option<Box<dyn Endpoint>>>;

    /// How often to call [`accept`](Self::accept) even without a request, if it can die and not
    /// become readable.
    fn check_period(&self) -> Option<Duration> {
        None
    }
}

/// How an endpoint or a completion queue gets the attention of whoever sleeps on it.
pub trait Watcher: fmt::Debug + Send + Sync + RefUnwindSafe {
    /// Asks for attention while `fd` is readable or, if `writable`, has room too. This replaces
    /// what any watcher of the same connection was told about `fd`.
    ///
    /// # Errors
    ///
    /// If the kernel cannot watch it.
    fn watch(&self, fd: BorrowedFd<'_>, writable: bool) -> Result<()>;

    /// Forgets `fd`. Do this before closing it, and once it will be readable for ever.
    fn unwatch(&self, fd: BorrowedFd<'_>);

    /// Asks for attention once, from any thread. It calls nothing of the transport's.
    fn wake(&self);
}

/// The part of a [`Config`](crate::Config) that concerns its transport.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) notify: Notify,
    pub(crate) provider: Provider,
    pub(crate) other_users: bool,
    /// The gather lists wished for. A channel has no use for any.
    pub(crate) max_gather: u32,
    pub(crate) domain: Option<Arc<dyn Domain>>,
    pub(crate) rdma: immring_verbs::Options,
    /// In a hub, where its channels' rdma_cm events come. The first to need it opens it.
    pub(crate) shared_events: Option<Arc<OnceLock<Arc<immring_verbs::SharedEvents>>>>,
}

impl Default for Settings {
    /// Those of [`Config::new`](crate::Config::new).
    fn default() -> Self {
        let mut settings = Self {
            notify: Notify::Auto,
            provider: Provider::AUTO,
            other_users: false,
            max_gather: 1,
            domain: None,
            rdma: Default::default(),
            shared_events: None,
        };
        settings.rdma.probed = true;
        settings
    }
}

impl Settings {
    /// See [`Config::peer_timeout`](crate::Config::peer_timeout).
    pub fn peer_timeout(&self) -> Option<Duration> {
        self.rdma.probed.then_some(self.rdma.peer_timeout)
    }

    pub(crate) fn set_peer_timeout(&mut self, timeout: Option<Duration>) {
        self.rdma.peer_timeout = timeout.unwrap_or(immring_verbs::Options::default().peer_timeout);
        self.rdma.probed = timeout.is_some();
    }

    /// The domain that the endpoint has to use, if one was [given](crate::Config::domain).
    ///
    /// # Errors
    ///
    /// If it is not a `D`, and so another transport's.
    pub fn domain<D: Domain>(&self) -> Result<Option<Arc<D>>> {
        let own = |domain: Arc<dyn Domain>| {
            (domain as Arc<dyn Any + Send + Sync>).downcast().map_err(|_| foreign_domain())
        };
        self.domain.clone().map(own).transpose()
    }

    /// See [`Config::device`](crate::Config::device).
    pub fn device(&self) -> Option<&str> {
        self.rdma.device.as_deref()
    }
}

pub(crate) fn software_domain() -> Arc<dyn Domain> {
    Arc::<SoftwareDomain>::default()
}

pub(crate) fn foreign_domain() -> Error {
    Error::new(ErrorKind::InvalidConfig, "the domain was made for another transport or device")
}

/// A waker that calls [`Watcher::wake`].
pub(crate) fn waker(watcher: Arc<dyn Watcher>) -> Waker {
    struct Forward(Arc<dyn Watcher>);
    impl Wake for Forward {
        fn wake(self: Arc<Self>) {
            self.0.wake();
        }
    }
    Arc::new(Forward(watcher)).into()
}
