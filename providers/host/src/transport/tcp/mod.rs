//! iWARP on a plain TCP socket.

mod endpoint;
mod failure;
mod liveness;
mod nic;
mod stream;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use immring_core::Role;
use socket2::{Domain, Socket, Type};

use self::endpoint::TcpEndpoint;
use super::software::SoftwareDomain;
use super::{Endpoint, Listener, Network, Settings};
use crate::{Error, ErrorKind, Result};

pub(super) struct Tcp;

impl Network for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn dial(&self, peer: SocketAddr, settings: &Settings) -> Result<Box<dyn Endpoint>> {
        let domain = settings.domain()?;
        Socket::new(Domain::for_address(peer), Type::STREAM, None)
            .and_then(|it| {
                TcpEndpoint::boxed(it, peer, Role::Connector, settings.peer_timeout(), domain)
            })
            .map_err(|cause| Error::os("create a socket", cause))
    }

    fn listen(&self, address: SocketAddr, settings: &Settings) -> Result<Box<dyn Listener>> {
        let domain = settings.domain()?;
        let listen = || {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.set_nonblocking(true)?;
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
            // The kernel lowers this to its own limit.
            socket.listen(i32::MAX)?;
            let socket = std::net::TcpListener::from(socket);
            let (address, peer_timeout) = (socket.local_addr()?, settings.peer_timeout());
            Ok(Box::new(TcpListener { socket, address, peer_timeout, domain }) as _)
        };
        listen().map_err(|cause: io::Error| Error::new(ErrorKind::Os, cause))
    }

    fn create_domain(&self, _: IpAddr, _: &Settings) -> Result<Arc<dyn super::Domain>> {
        Ok(super::software_domain())
    }
}

#[derive(Debug)]
struct TcpListener {
    socket: std::net::TcpListener,
    address: SocketAddr,
    peer_timeout: Option<Duration>,
    domain: Option<Arc<SoftwareDomain>>,
}

impl Listener for TcpListener {
    fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Endpoint>>> {
        let accepted = self.socket.accept().and_then(|(stream, peer)| {
            TcpEndpoint::boxed(
                stream.into(),
                peer,
                Role::Acceptor,
                self.peer_timeout,
                self.domain.clone(),
            )
        });
        match accepted {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(None),
            result => result.map(Some).map_err(|it| Error::os("take a connection request", it)),
        }
    }
}

impl AsFd for TcpListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
