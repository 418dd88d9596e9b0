//! Which transport to use, and what `auto` tries.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use super::rdma::Rdma;
use super::shm::Shm;
use super::tcp::Tcp;
use super::{Domain, Listener, Network, Settings};
use crate::{Error, ErrorKind, Result};

const VARIABLE: &str = "IMMRING_TRANSPORT";
/// RDMA cannot tell a peer that has none from one that is slow to accept.
const RDMA_PATIENCE: Duration = Duration::from_secs(1);

/// What carries a channel. See [`Config::transport`](crate::Config::transport).
///
/// It parses from `rdma`, `tcp`, `shm` and `auto`.
#[derive(Clone, Copy)]
pub struct Transport(Option<&'static dyn Network>);

/// A transport to dial, and how long it gets before the next has its turn.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub(crate) transport: Transport,
    pub(crate) patience: Option<Duration>,
}

impl Transport {
    /// An RDMA device, driven by a [`Provider`](crate::Provider).
    pub const RDMA: Self = Self::new(&Rdma);

    /// iWARP on a plain TCP socket. It needs no device, and its peer may be an iWARP one.
    pub const TCP: Self = Self::new(&Tcp);

    /// Shared memory, for two processes on one machine. It needs no device. By default both must
    /// be the same user's: see [`Config::allow_other_users`](crate::Config::allow_other_users).
    pub const SHM: Self = Self::new(&Shm);

    /// A listener takes all three that it can, on one port. A dialler tries shm, rdma and tcp in
    /// that order. It gives rdma a second to answer, and comes back to it if tcp fails too.
    pub const AUTO: Self = Self(None);

    /// A transport from another crate.
    pub const fn new(network: &'static dyn Network) -> Self {
        Self(Some(network))
    }

    /// Its implementation, to be tested or wrapped. [`AUTO`](Self::AUTO) has that of tcp, its last
    /// resort.
    pub fn network(self) -> &'static dyn Network {
        self.0.unwrap_or(&Tcp)
    }

    pub(crate) fn from_environment() -> Result<Self> {
        let name = env::var_os(VARIABLE).filter(|name| !name.is_empty());
        let named = name.map_or(Ok(Self::RDMA), |name| name.to_string_lossy().parse());
        named.map_err(|error| error.during(format!("use {VARIABLE}")))
    }

    pub(crate) fn candidates(self) -> VecDeque<Candidate> {
        let auto = [(Self::SHM, None), (Self::RDMA, Some(RDMA_PATIENCE)), (Self::TCP, None)];
        let all = if self.0.is_none() { &auto[..] } else { &[(self, None)] };
        all.iter().map(|&(transport, patience)| Candidate { transport, patience }).collect()
    }

    pub(crate) fn listen(
        self,
        mut address: SocketAddr,
        settings: &Settings,
    ) -> Result<Vec<Box<dyn Listener>>> {
        if let Some(network) = self.0 {
            return Ok(vec![network.listen(address, settings)?]);
        }
        // TCP's ports are the likeliest to be taken. If that one is, the address is another server's.
        let probe = TcpListener::bind(address).and_then(|it| it.local_addr());
        address.set_port(probe.map_err(|cause| Error::new(ErrorKind::Os, cause))?.port());
        let (mut listeners, mut failure) = (Vec::new(), None);
        // A siw listener, or the TCP bootstrap, takes the TCP port itself.
        for network in [&Rdma as &dyn Network, &Tcp, &Shm] {
            match network.listen(address, settings) {
                Ok(listener) => listeners.push(listener),
                Err(error) if error.is_address_in_use() && network.name() != Tcp.name() => {
                    return Err(error);
                }
                Err(error) => {
                    tracing::debug!(transport = network.name(), %error, "not listening");
                    failure.get_or_insert(error);
                }
            }
        }
        failure.filter(|_| listeners.is_empty()).map_or(Ok(listeners), Err)
    }

    pub(crate) fn create_domain(
        self,
        local: IpAddr,
        settings: &Settings,
    ) -> Result<Arc<dyn Domain>> {
        match self.0 {
            Some(network) => network.create_domain(local, settings),
            None => {
                Rdma.create_domain(local, settings).or_else(|_| Tcp.create_domain(local, settings))
            }
        }
    }
}

/// By name.
impl PartialEq for Transport {
    fn eq(&self, other: &Self) -> bool {
        self.0.map(Network::name) == other.0.map(Network::name)
    }
}

impl Eq for Transport {}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let is_named = |it: &Self| it.to_string().eq_ignore_ascii_case(name.trim());
        [Self::RDMA, Self::TCP, Self::SHM, Self::AUTO].into_iter().find(is_named).ok_or_else(|| {
            let reason =
                format!("there is no transport named {name:?}: choose rdma, tcp, shm or auto");
            Error::new(ErrorKind::InvalidConfig, reason)
        })
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0.map_or("auto", Network::name))
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
