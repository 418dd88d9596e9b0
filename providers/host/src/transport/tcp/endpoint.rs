//! One socket, from connecting to closing.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use immring_core::provider::Status;
use immring_core::{Error as LinkError, Params, Role};
use immring_iwarp::{Device, Failure, Options, Slot};
use rustix::io::Errno;
use socket2::Socket;

use super::failure;
use super::liveness::{Liveness, Verdict};
use super::nic::{Connection, Nic, TcpCompletions};
use crate::transport::software::SoftwareDomain;
use crate::transport::{AnyCq, AnyQp, DeviceInfo, Endpoint, PeerState, Watcher};
use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct TcpEndpoint {
    socket: Arc<Socket>,
    peer: SocketAddr,
    role: Role,
    domain: Arc<SoftwareDomain>,
    watcher: Option<Arc<dyn Watcher>>,
    /// It is created with the queue pair.
    nic: Option<Nic>,
    liveness: Option<Liveness>,
}

impl TcpEndpoint {
    /// A connector's socket is not connected yet.
    pub(super) fn boxed(
        socket: Socket,
        peer: SocketAddr,
        role: Role,
        peer_timeout: Option<Duration>,
        domain: Option<Arc<SoftwareDomain>>,
    ) -> io::Result<Box<dyn Endpoint>> {
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        // rdma_cm picks ports without asking TCP, and siw could not bind one that lingers from here.
        socket.set_reuse_address(true)?;
        let liveness = peer_timeout.map(|timeout| Liveness::new(timeout, &socket)).transpose()?;
        Ok(Box::new(Self {
            socket: socket.into(),
            peer,
            role,
            domain: domain.unwrap_or_default(),
            watcher: None,
            nic: None,
            liveness,
        }))
    }

    /// Within one host there is no link to congest, and a default such as BBR would only hold
    /// segments back. Every kernel has Reno, and lets anyone choose it.
    fn stop_pacing_if_local(&self) {
        let is_local = |(own, peer): (SocketAddr, SocketAddr)| {
            own.ip() == peer.ip() || peer.ip().to_canonical().is_loopback()
        };
        if self.addresses().is_some_and(is_local) {
            _ = self.socket.set_tcp_congestion(b"reno");
        }
    }

    /// This comes last, so that MPA's request follows at once: a siw listener copes badly with a
    /// connection that closes without one. How it went shows in the first read or write.
    fn connect(&self) -> Result<()> {
        match rustix::net::connect(&self.socket, &self.peer) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(()),
            Err(errno) => Err(failure::of_opening(Failure::Closed, Some(errno), self.role)),
        }
    }
}

// SAFETY: each endpoint makes one connection, with both its queues, on its own domain.
unsafe impl Endpoint for TcpEndpoint {
    fn poll_device(&mut self, watcher: &Arc<dyn Watcher>) -> Result<Option<DeviceInfo>> {
        self.watcher = Some(watcher.clone());
        Ok(Some(DeviceInfo { iwarp: true, ..DeviceInfo::new("tcp", self.domain.clone()) }))
    }

    fn create_cq(&mut self, _: u32, watcher: Arc<dyn Watcher>) -> Result<AnyCq> {
        Ok(AnyCq::new(TcpCompletions::Waiting(watcher)))
    }

    unsafe fn create_qp(&mut self, cq: &mut AnyCq, params: &Params) -> Result<AnyQp> {
        let cq = cq.downcast_mut().expect("the completion queue is this endpoint's");
        let (TcpCompletions::Waiting(watcher), Some(handshake)) = (&*cq, self.watcher.take())
        else {
            panic!("an endpoint creates one queue pair, once it has a device");
        };
        let watchers = [watcher.clone(), handshake];
        let depth = params.send_depth.max(params.receives).next_power_of_two();
        let mut options = Options::default();
        options.private_data = self.liveness.as_ref().map(Liveness::promise);
        let connection =
            Connection::new(self.role, vec![Slot::EMPTY; depth as usize].into(), options);
        let nic = Nic::new(self.socket.clone(), self.domain.clone(), connection, watchers);
        let (qp, completions) = immring_iwarp::open(nic.clone());
        *cq = TcpCompletions::Joined(completions, nic.clone());
        self.nic = Some(nic);
        Ok(AnyQp::new(qp))
    }

    fn poll_established(&mut self, _: &mut AnyQp) -> Result<bool> {
        let Some(nic) = &self.nic else { return Ok(false) };
        if !nic.is_started() {
            if self.role == Role::Connector {
                self.connect()?;
            }
            nic.start()?;
        }
        nic.with_io(Connection::serve);
        match nic.with(|connection| (connection.is_open(), connection.failure())) {
            (false, None) => Ok(false),
            (false, Some(failure)) => Err(failure::of_opening(failure, nic.errno(), self.role)),
            (true, _) => {
                self.stop_pacing_if_local();
                if let Some(liveness) = &mut self.liveness {
                    liveness.begin(&self.socket, nic.with(|it| it.peer_private_data()));
                }
                Ok(true)
            }
        }
    }

    fn is_over(&mut self) -> bool {
        self.nic.as_ref().is_some_and(|nic| nic.with(|connection| connection.failure().is_some()))
    }

    fn peer_state(&mut self) -> PeerState {
        let (Some(liveness), Some(nic)) = (&mut self.liveness, &self.nic) else {
            return PeerState::Unknown;
        };
        match liveness.tick(&self.socket) {
            Verdict::Alive => PeerState::Alive,
            Verdict::Quiet => {
                nic.with_io(Connection::heartbeat);
                PeerState::Alive
            }
            Verdict::Dead => PeerState::Dead,
            Verdict::Unknown => PeerState::Unknown,
        }
    }

    fn explain(&mut self, symptom: LinkError, transferring: bool) -> Error {
        let Some(nic) = &self.nic else { return symptom.into() };
        match (symptom, nic.with(|connection| connection.failure())) {
            (LinkError::Device(_) | LinkError::Disconnected, Some(failure)) => {
                // Without a transfer, the only key in use is that of the peer's ring. A kernel may
                // remove it before it announces the disconnection.
                if failure.status() == Status::RemoteAccess && !transferring {
                    return LinkError::Disconnected.into();
                }
                failure::of_channel(failure, nic.errno())
            }
            _ => symptom.into(),
        }
    }

    fn disconnect(&mut self) {
        self.nic.as_ref().inspect(|nic| nic.with_io(Connection::stop));
    }

    fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        Some((self.socket.local_addr().ok()?.as_socket()?, self.peer))
    }
}
