//! One connection: passing memory, and news of the peer.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use immring_core::provider::Status;
use immring_core::{Error as LinkError, Memory, Params, Role};
use immring_shm::Handle;

use super::address::Addresses;
use super::mapping::{Shape, SharedMapping};
use super::queues::{Bells, Cq, Device, PortCell};
use super::socket::Socket;
use super::{NAME, greeting};
use crate::transport::software::{Cover, SoftwareDomain};
use crate::transport::{AnyCq, AnyQp, DeviceInfo, Endpoint, PeerState, Watcher};
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub(super) struct ShmEndpoint {
    socket: Arc<Socket>,
    role: Role,
    addresses: Addresses,
    domain: Arc<SoftwareDomain>,
    watcher: Option<Arc<dyn Watcher>>,
    /// From when the queues are created until the connection is established.
    opening: Option<Opening>,
    device: Option<Arc<Device>>,
    cover: Option<Cover>,
}

#[derive(Debug)]
struct Opening {
    port: PortCell,
    /// This end's memory, until it has been passed.
    file: Option<OwnedFd>,
}

impl ShmEndpoint {
    pub(super) fn boxed(
        socket: Socket,
        role: Role,
        addresses: Addresses,
        domain: Option<Arc<SoftwareDomain>>,
    ) -> Box<dyn Endpoint> {
        Box::new(Self {
            socket: socket.into(),
            role,
            addresses,
            domain: domain.unwrap_or_default(),
            watcher: None,
            opening: None,
            device: None,
            cover: None,
        })
    }

    /// Yields the peer's memory once both ends have passed theirs. The acceptor goes first, so
    /// that no descriptor waits in a listener's backlog.
    fn exchange(
        &self,
        device: &Device,
        file: &mut Option<OwnedFd>,
    ) -> Result<Option<SharedMapping>> {
        let (socket, shape) = (&self.socket, device.own.shape);
        if let Some(file) = file.take_if(|_| self.role == Role::Acceptor) {
            let (own, other) =
                Socket::pair().map_err(|errno| Error::os("create a socket", errno))?;
            _ = device.bells.engines.set(own);
            greeting::send(socket, shape, &[file.as_fd(), other.as_fd()])?;
        }
        let Some((peer, engines)) = greeting::receive(socket, self.role == Role::Connector)? else {
            return Ok(None);
        };
        if let Some((file, engines)) = file.take().zip(engines) {
            _ = device.bells.engines.set(engines);
            greeting::send(socket, shape, &[file.as_fd()])?;
        }
        Ok(Some(peer))
    }
}

// SAFETY: both queues are one new port. Its only keys beside the domain's are those of `memory`.
unsafe impl Endpoint for ShmEndpoint {
    fn poll_device(&mut self, watcher: &Arc<dyn Watcher>) -> Result<Option<DeviceInfo>> {
        watcher.watch(self.socket.as_fd(), false)?;
        self.watcher = Some(watcher.clone());
        Ok(Some(DeviceInfo::new(NAME, self.domain.clone())))
    }

    fn create_cq(&mut self, _: u32, watcher: Arc<dyn Watcher>) -> Result<AnyCq> {
        let bells = Arc::new(Bells {
            ports: self.socket.clone(),
            engines: Default::default(),
            is_live: false.into(),
            watcher,
            connection: self.watcher.clone().expect("the device is polled for first"),
        });
        Ok(AnyCq::new(Cq { port: None, bells }))
    }

    unsafe fn create_qp(&mut self, cq: &mut AnyCq, params: &Params) -> Result<AnyQp> {
        let cq: &mut Cq = cq.downcast_mut().expect("the completion queue is this endpoint's");
        params.validate()?;
        let shape = Shape::new(params.receives, params.exposed_bytes() as u32);
        let (own, file) = SharedMapping::create(shape.expect("valid parameters have a shape"))?;
        let (device, port) = Device::open(own, params, self.domain.clone(), cq.bells.clone())?;
        cq.port = Some(Handle(port.clone()));
        self.opening = Some(Opening { port: port.clone(), file: Some(file) });
        self.device = Some(device);
        Ok(AnyQp::new(Handle(port)))
    }

    fn memory(&self) -> Option<Memory> {
        self.device.as_deref().map(Device::memory)
    }

    fn poll_established(&mut self, _: &mut AnyQp) -> Result<bool> {
        let Some((mut opening, device)) = self.opening.take().zip(self.device.clone()) else {
            return Ok(self.cover.is_some());
        };
        let Some(peer) = self.exchange(&device, &mut opening.file)? else {
            self.opening = Some(opening);
            return Ok(false);
        };
        // SAFETY: the two were made together. `create_qp` is promised that its queues are not in
        // use during this call.
        unsafe { device.connect(&opening.port, peer) };
        device.bells.is_live.store(true, Relaxed);
        device.bells.watcher.watch(self.socket.as_fd(), false)?;
        self.cover = Some(Cover::new(device)?);
        Ok(true)
    }

    fn is_over(&mut self) -> bool {
        self.socket.has_hung_up()
    }

    /// The kernel closes the socket of a process that ends, so one that is open is proof enough.
    fn peer_state(&mut self) -> PeerState {
        PeerState::Alive
    }

    fn explain(&mut self, symptom: LinkError, _: bool) -> Error {
        match symptom {
            LinkError::Device(Status::BadResponse) => {
                Error::new(ErrorKind::Protocol, "the peer has garbled the memory that it shares")
            }
            _ => symptom.into(),
        }
    }

    fn disconnect(&mut self) {
        if let Some(watcher) = &self.watcher {
            watcher.unwatch(self.socket.as_fd());
        }
        self.socket.hang_up();
    }

    fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        Some(self.addresses)
    }
}
