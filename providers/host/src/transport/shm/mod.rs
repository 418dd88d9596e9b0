//! Two processes on one machine, through shared memory.
//!
//! They meet on an abstract Unix socket, and each passes the other a sealed memfd. From then on the
//! socket only wakes a sleeper, and tells when the peer has gone.

mod address;
mod endpoint;
mod greeting;
mod inherited;
mod mapping;
mod queues;
mod socket;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use immring_core::Role;
use rustix::process::geteuid;

use self::address::Claim;
use self::endpoint::ShmEndpoint;
use self::socket::Socket;
use super::software::SoftwareDomain;
use super::{Endpoint, Listener, Network, Settings};
use crate::{Error, ErrorKind, Result};

const NAME: &str = "shm";

pub(super) struct Shm;

impl Network for Shm {
    fn name(&self) -> &'static str {
        NAME
    }

    fn dial(&self, peer: SocketAddr, settings: &Settings) -> Result<Box<dyn Endpoint>> {
        let domain = settings.domain()?;
        let (socket, addresses) = address::dial(peer)?;
        admit(&socket, settings.other_users)?;
        Ok(ShmEndpoint::boxed(socket, Role::Connector, addresses, domain))
    }

    fn listen(&self, address: SocketAddr, settings: &Settings) -> Result<Box<dyn Listener>> {
        let (domain, claim) = (settings.domain()?, address::listen(address)?);
        Ok(Box::new(ShmListener { claim, other_users: settings.other_users, domain }))
    }

    fn create_domain(&self, _: IpAddr, _: &Settings) -> Result<Arc<dyn super::Domain>> {
        Ok(super::software_domain())
    }
}

#[derive(Debug)]
struct ShmListener {
    claim: Claim,
    other_users: bool,
    domain: Option<Arc<SoftwareDomain>>,
}

impl Listener for ShmListener {
    fn local_addr(&self) -> SocketAddr {
        self.claim.address
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Endpoint>>> {
        let accepted = self.claim.socket.accept().map_err(|errno| Error::os("accept", errno))?;
        let Some(socket) = accepted else { return Ok(None) };
        let addresses = admit(&socket, self.other_users)
            .and_then(|()| self.claim.addresses_of(&socket))
            .map_err(|error| error.fatal().during("accept a peer"))?;
        Ok(Some(ShmEndpoint::boxed(socket, Role::Acceptor, addresses, self.domain.clone())))
    }
}

impl AsFd for ShmListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.claim.socket.as_fd()
    }
}

/// An abstract name has no permissions: anyone can dial it, and anyone can have taken it.
fn admit(socket: &Socket, other_users: bool) -> Result<()> {
    let user = socket.peer_user().map_err(|cause| Error::os("identify the peer", cause))?;
    if other_users || user == geteuid().as_raw() {
        return Ok(());
    }
    let reason = format!("the peer belongs to user {user}: allow other users, at both ends");
    Err(Error::new(ErrorKind::ConnectionRefused, reason))
}
