//! Connecting through rdma_cm.
//!
//! librdmacm never sees the queue pair, which may not be libibverbs' own. It is given the number,
//! and this module makes the state changes.

mod address;
mod channel;
mod id;
mod listener;
mod mtu;
mod shared;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::task::Waker;

use rdma_core_sys as sys;

pub(crate) use self::channel::close_removed_devices;
use self::id::{Ending, Event, Id, Offer};
pub(super) use self::listener::Listener;
pub use self::shared::SharedEvents;
use super::options::{RETRIES, RNR_TIMER, read_depth, remote_access};
use super::{Handshake, Options, dial_error, fabric};
use crate::{Context, DeviceQp, DriverKind, Error, Mtu, Port, PortState, Result, Transport, os};

/// InfiniBand's reasons for a rejection.
const INVALID_SERVICE_ID: i32 = 8;
const STALE_CONNECTION: i32 = 10;
const CONSUMER_REJECT: i32 = 28;

#[derive(Debug)]
pub(super) struct Endpoint {
    id: Id,
    role: Role,
    peer: SocketAddr,
    options: Options,
    device: Weak<Context>,
    /// The two READ depths in a request.
    offered: [u8; 2],
    /// The most that both ends allow, as far as is known.
    read_depth: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Dialling,
    Requested,
    Accepted,
    Connected,
    Closed,
}

impl Endpoint {
    fn new(id: Id, role: Role, peer: SocketAddr, options: &Options) -> Self {
        let (options, device) = (options.clone(), Weak::new());
        Self { id, role, peer, options, device, offered: [u8::MAX; 2], read_depth: u8::MAX }
    }

    pub(super) fn dial(peer: SocketAddr, options: &Options) -> Result<Self> {
        let mut id = Id::new()?;
        id.set_traffic_class(options)?;
        let peer = address::destination(canonical(peer), options)?;
        let source = address::source(peer, options)?;
        let mut endpoint = Self::new(id, Role::Dialling, peer, options);
        endpoint.id.resolve_address(source, peer).map_err(|error| endpoint.unresolved(error))?;
        Ok(endpoint)
    }

    fn unresolved(&self, source: io::Error) -> Error {
        match source.raw_os_error() {
            Some(libc::ENODEV | libc::EADDRNOTAVAIL) => {
                address::no_device(self.peer.ip(), &self.options)
            }
            Some(libc::EACCES) => os::command_failed("resolve the address", source),
            _ => dial_error("resolve the address", self.peer, source),
        }
    }

    /// The next event that matters to a handshake.
    fn next_event(&mut self) -> Result<Option<Event>> {
        loop {
            match self.id.next_event()? {
                Some(event) if event.kind == sys::RDMA_CM_EVENT_ADDR_CHANGE => {}
                other => return Ok(other),
            }
        }
    }

    /// Names the cause of an event that ends the handshake.
    fn failure(&self, event: &Event) -> Error {
        let peer = self.peer;
        let source = match event.status {
            ..0 => io::Error::from_raw_os_error(event.status.saturating_neg()),
            status => io::Error::other(format!("InfiniBand connection manager status {status}")),
        };
        let refused = event.status == -libc::ECONNREFUSED && event.private_data.is_none();
        match event.kind {
            sys::RDMA_CM_EVENT_DEVICE_REMOVAL => self.id.removed(self.device.upgrade().as_deref()),
            sys::RDMA_CM_EVENT_ADDR_ERROR => self.unresolved(source),
            sys::RDMA_CM_EVENT_ROUTE_ERROR | sys::RDMA_CM_EVENT_UNREACHABLE => {
                Error::Unreachable { peer, source }
            }
            sys::RDMA_CM_EVENT_DISCONNECTED => Error::Abandoned { peer },
            sys::RDMA_CM_EVENT_REJECTED if self.role != Role::Dialling => Error::Abandoned { peer },
            sys::RDMA_CM_EVENT_REJECTED if event.status == INVALID_SERVICE_ID || refused => {
                Error::NobodyListening { peer }
            }
            sys::RDMA_CM_EVENT_REJECTED if event.status == STALE_CONNECTION => {
                Error::Stale { peer }
            }
            sys::RDMA_CM_EVENT_REJECTED if matches!(event.status, CONSUMER_REJECT | ..0) => {
                Error::Rejected { peer }
            }
            _ => Error::ConnectionManager { peer, event: self.id.event_name(event), source },
        }
    }

    /// Once the peer has given up, the kernel refuses each step, before any event says why.
    fn step_failed(&self, action: &'static str, source: io::Error) -> Error {
        match source.raw_os_error() {
            Some(libc::EINVAL | libc::ECONNRESET | libc::EPIPE) => {
                Error::Abandoned { peer: self.peer }
            }
            _ => os::command_failed(action, source),
        }
    }

    fn attributes(&self, state: sys::ibv_qp_state) -> Result<(sys::ibv_qp_attr, u32)> {
        self.id.attributes(state).map_err(|source| self.step_failed("ask for the path", source))
    }

    /// A request from a port that is down would only time out. On iWARP, TCP gives its own reason.
    fn check_port(&self, context: &Context) -> Result<()> {
        let device = context.device();
        if self.role != Role::Dialling || device.transport == Transport::Iwarp {
            return Ok(());
        }
        let Port { number, state, .. } = context.port_without_gids(self.id.port())?;
        if state == PortState::Active {
            return Ok(());
        }
        let reason = format!("port {number} of {} is {state}: bring its link up", device.name);
        let source = io::Error::new(io::ErrorKind::NetworkDown, reason);
        Err(Error::Unreachable { peer: self.peer, source })
    }

    fn limit_reads(&mut self, depths: impl IntoIterator<Item = u8>) -> Result<()> {
        self.read_depth = depths.into_iter().fold(self.read_depth, u8::min);
        if self.read_depth == 0 {
            let reason = "its initiator depth and responder resources must not be zero".into();
            return Err(Error::Incompatible { peer: self.peer, reason });
        }
        Ok(())
    }

    fn initialise(&self, context: &Context, qp: &mut dyn DeviceQp) -> Result<()> {
        let (mut attr, mask) = self.attributes(sys::IBV_QPS_INIT)?;
        fabric::check_partition(context, &attr, &self.options)?;
        attr.qp_access_flags = remote_access(context.device());
        qp.modify(&attr, mask)
    }

    /// Moves an InfiniBand or RoCE queue pair to RTS. Each end's own options govern its requests.
    fn activate(
        &self,
        context: &Context,
        qp: &mut dyn DeviceQp,
        lower_mtu: Option<Mtu>,
    ) -> Result<()> {
        let (mut attr, mask) = self.attributes(sys::IBV_QPS_RTR)?;
        fabric::settle_path(context, &mut attr.ah_attr, &self.options)?;
        attr.path_mtu = lower_mtu.map_or(attr.path_mtu, |mtu| mtu.to_verbs().min(attr.path_mtu));
        attr.max_dest_rd_atomic = self.read_depth;
        attr.min_rnr_timer = RNR_TIMER;
        qp.modify(&attr, mask)?;
        let (mut attr, mask) = self.attributes(sys::IBV_QPS_RTS)?;
        attr.max_rd_atomic = self.read_depth;
        self.options.set_retries(context.device().kind, &mut attr);
        qp.modify(&attr, mask)
    }

    fn accept(&mut self, context: &Context, qp: &mut dyn DeviceQp, offer: Offer) -> Result<()> {
        let mut lower_mtu = None;
        // An iWARP queue pair is moved by the kernel.
        if context.device().transport != Transport::Iwarp {
            let (path, _) = self.attributes(sys::IBV_QPS_RTR)?;
            let ours = context.port_without_gids(path.ah_attr.port_num)?.mtu;
            lower_mtu = (ours < Mtu::from_verbs(path.path_mtu)).then_some(ours);
            self.activate(context, qp, lower_mtu)?;
        }
        self.role = Role::Accepted;
        self.id
            .accept(offer, lower_mtu.map(mtu::encode))
            .map_err(|source| self.step_failed("accept the connection", source))
    }

    fn confirm(&mut self, context: &Context, qp: &mut dyn DeviceQp, reply: &Event) -> Result<()> {
        // Only now has the connection manager settled the partition.
        self.initialise(context, qp)?;
        self.activate(context, qp, reply.private_data.and_then(mtu::decode))?;
        self.id.establish().map_err(|source| self.step_failed("confirm the connection", source))
    }
}

impl Handshake for Endpoint {
    fn poll_device(&mut self) -> Result<Option<Arc<Context>>> {
        while self.role == Role::Dialling {
            let Some(event) = self.next_event()? else { return Ok(None) };
            match event.kind {
                sys::RDMA_CM_EVENT_ADDR_RESOLVED => {
                    self.id.resolve_route().map_err(|error| self.unresolved(error))?;
                }
                sys::RDMA_CM_EVENT_ROUTE_RESOLVED => break,
                _ => return Err(self.failure(&event)),
            }
        }
        let name = self.id.device_name().ok_or(Error::NoDevice)?;
        address::check_device(&name, self.peer.ip(), &self.options)?;
        let context = Context::open(&name)?;
        let device = context.device();
        fabric::check_device(device, &self.options)?;
        self.check_port(&context)?;
        // irdma passes only one of a request's depths on, and leaves the other at zero.
        let is_known = |&depth: &u8| depth != 0 || device.transport != Transport::Iwarp;
        self.limit_reads(self.offered.into_iter().filter(is_known).chain([read_depth(device)?]))?;
        self.device = Arc::downgrade(&context);
        Ok(Some(context))
    }

    fn prepare(&mut self, context: &Context, qp: &mut dyn DeviceQp) -> Result<()> {
        // siw creates its queue pairs ready.
        if context.device().kind == DriverKind::Siw {
            return Ok(());
        }
        self.initialise(context, qp)
    }

    fn start(&mut self, context: &Context, qp: &mut dyn DeviceQp) -> Result<()> {
        let offer = Offer {
            qp_number: qp.id(),
            read_depth: self.read_depth,
            retries: RETRIES,
            rnr_retries: self.options.rnr_retry,
        };
        match self.role {
            Role::Dialling => {
                let sent = match context.device().kind {
                    DriverKind::Siw => self.id.connect_without_signals(offer),
                    _ => self.id.connect(offer),
                };
                sent.map_err(|source| dial_error("connect", self.peer, source))
            }
            _ => self.accept(context, qp, offer),
        }
    }

    fn poll_established(&mut self, context: &Context, qp: &mut dyn DeviceQp) -> Result<bool> {
        let Some(event) = self.next_event()? else { return Ok(false) };
        match event.kind {
            sys::RDMA_CM_EVENT_ESTABLISHED => {}
            sys::RDMA_CM_EVENT_CONNECT_RESPONSE => {
                self.limit_reads(event.read_depths)?;
                self.confirm(context, qp, &event)?;
            }
            _ => return Err(self.failure(&event)),
        }
        self.role = Role::Connected;
        Ok(true)
    }

    fn share_events(&mut self, shared: &Arc<SharedEvents>, waker: Waker) -> Result<()> {
        match self.id.share {
            Some(_) => Err(Error::OutOfOrder("share_events")),
            None => self.id.join(shared, waker),
        }
    }

    fn poll_disconnected(&mut self) -> Result<bool> {
        let Some(ending) = self.id.ending()? else { return Ok(false) };
        if ending == Ending::Removal {
            self.id.removed(self.device.upgrade().as_deref());
        }
        self.close();
        Ok(true)
    }

    fn close(&mut self) {
        // Either call fails if the peer was first, which is as good.
        let _ = match std::mem::replace(&mut self.role, Role::Closed) {
            Role::Requested => self.id.reject(),
            Role::Accepted | Role::Connected => self.id.disconnect(),
            Role::Dialling | Role::Closed => Ok(()),
        };
    }

    fn local_addr(&self) -> SocketAddr {
        self.id.local_addr().unwrap_or(([0; 4], 0).into())
    }

    fn peer_addr(&self) -> SocketAddr {
        self.peer
    }
}

impl AsFd for Endpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

/// rdma_cm does not know IPv4-mapped addresses.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}
