//! Listening through rdma_cm, for as long as the address has a device.

#![forbid(unsafe_code)]

use std::mem;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rdma_core_sys as sys;
use socket2::{Domain, Socket, Type};

use super::channel::Channel;
use super::id::Id;
use super::{Endpoint, Role, address, canonical};
use crate::connect::{BACKLOG, Options, candidate_devices, fabric};
use crate::{Context, DriverKind, Error, Result};

const SIW_BUG: &str = "siw has closed its TCP port, as Linux does when a connection ends before \
    siw has taken it; ending this process may now crash the kernel. Keep health checks and port \
    scans away from siw, or use the tcp transport";

#[derive(Debug)]
pub(in crate::connect) struct Listener {
    /// It outlasts any one binding, so that the descriptor stays the same.
    channel: Arc<Channel>,
    address: SocketAddr,
    /// Or why there is none any more.
    binding: Result<Binding, String>,
}

#[derive(Debug)]
struct Binding {
    id: Id,
    /// A wildcard has none.
    device: Option<Arc<Context>>,
    /// Whether siw listens on the kernel's TCP for it.
    holds_tcp_port: bool,
}

impl Binding {
    fn new(channel: &Arc<Channel>, at: SocketAddr, options: &Options) -> Result<Self> {
        let mut id = Id::on(channel.clone())?;
        if options.device.is_some() {
            candidate_devices(options)?;
        }
        address::check_listenable(at.ip(), options)?;
        id.set_traffic_class(options)?;
        id.bind(at).map_err(|source| match source.raw_os_error() {
            Some(libc::ENODEV | libc::EADDRNOTAVAIL) => address::no_device(at.ip(), options),
            _ => Error::os("bind the listener's address", source),
        })?;
        let open = |name: String| {
            address::check_device(&name, at.ip(), options)?;
            let context = Context::open(&name)?;
            fabric::check_device(context.device(), options).map(|()| context)
        };
        let device = id.device_name().map(open).transpose()?;
        id.listen(BACKLOG).map_err(|source| Error::os("listen", source))?;
        let on_siw = device.as_ref().is_some_and(|it| it.device().kind == DriverKind::Siw);
        let holds_tcp_port = on_siw && id.local_addr().is_some_and(|it| !is_free(it));
        Ok(Self { id, device, holds_tcp_port })
    }
}

impl Listener {
    pub(in crate::connect) fn bind(
        at: SocketAddr,
        options: &Options,
    ) -> Result<(Self, SocketAddr)> {
        let (at, channel) = (canonical(at), Channel::new()?);
        let binding = Binding::new(&channel, at, options)?;
        let address = binding.id.local_addr().unwrap_or(at);
        Ok((Self { channel, address, binding: Ok(binding) }, address))
    }

    pub(in crate::connect) fn device(&self) -> Option<&Arc<Context>> {
        self.binding.as_ref().ok()?.device.as_ref()
    }

    pub(in crate::connect) fn can_die_silently(&self) -> bool {
        self.binding.as_ref().is_ok_and(|binding| binding.holds_tcp_port)
    }

    pub(in crate::connect) fn poll(&mut self, options: &Options) -> Result<Option<Endpoint>> {
        let (address, mut lost_port) = (self.address, false);
        loop {
            let over =
                |reason: &mut String| Error::NotListening { address, reason: reason.clone() };
            let binding = self.binding.as_mut().map_err(over)?;
            let Some(event) = binding.id.next_event()? else {
                if lost_port {
                    // Destroying the identifier is what crashes the kernel.
                    mem::forget(mem::replace(&mut self.binding, Err(SIW_BUG.into())));
                    continue;
                }
                // A removal closes the port too, but its event comes first: so look once more.
                lost_port = binding.holds_tcp_port && is_free(address);
                if lost_port { continue } else { return Ok(None) }
            };
            match (event.kind, event.request) {
                (sys::RDMA_CM_EVENT_DEVICE_REMOVAL, _) => {
                    self.binding = Err(binding.id.removed(binding.device.as_deref()).to_string());
                }
                // A bond has failed over, perhaps to another device. The old binding holds the port.
                (sys::RDMA_CM_EVENT_ADDR_CHANGE, _) => {
                    self.binding = Err(String::new());
                    self.binding = Binding::new(&self.channel, address, options)
                        .map_err(|error| format!("its bond has failed over, and {error}"));
                }
                (_, Some(mut id)) => {
                    // A wildcard listener hears every device.
                    let allowed = options.device.is_none() || options.device == id.device_name();
                    if let Some(peer) = id.peer_addr().filter(|_| allowed) {
                        let endpoint = Endpoint::new(id, Role::Requested, peer, options);
                        return Ok(Some(Endpoint { offered: event.read_depths, ..endpoint }));
                    }
                    tracing::debug!(
                        device = id.device_name(),
                        "rejected a request on another device"
                    );
                    let _ = id.reject();
                }
                (_, None) => {}
            }
        }
    }
}

/// Whether no TCP socket listens there. Only one that does refuses to share its address.
fn is_free(address: SocketAddr) -> bool {
    Socket::new(Domain::for_address(address), Type::STREAM, None)
        .and_then(|socket| socket.set_reuse_address(true).and(socket.bind(&address.into())))
        .is_ok()
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}
