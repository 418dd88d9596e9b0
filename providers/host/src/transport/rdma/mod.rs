//! RDMA devices, through rdma-core.

mod diagnosis;
mod endpoint;
mod handover;
mod provider;

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use immring_core::provider::Access;
use immring_core::{Notify, SetupError};
use immring_verbs::{Connection, Context, ProtectionDomain, Region, Transport};
use rustc_hash::FxHashMap;

use self::endpoint::RdmaEndpoint;
pub use self::provider::Provider;
use super::{Device, Domain, Endpoint, Keys, Listener, Network, Settings};
use crate::{Result, lock};

pub(super) struct Rdma;

impl Network for Rdma {
    fn name(&self) -> &'static str {
        "rdma"
    }

    fn dial(&self, peer: SocketAddr, settings: &Settings) -> Result<Box<dyn Endpoint>> {
        Ok(RdmaEndpoint::boxed(Connection::dial(peer, &settings.rdma)?, settings))
    }

    fn listen(&self, address: SocketAddr, settings: &Settings) -> Result<Box<dyn Listener>> {
        let listener = immring_verbs::Listener::bind(address, &settings.rdma)?;
        if settings.notify == Notify::Imm && listener.device()?.is_some_and(|it| is_iwarp(&it)) {
            return Err(SetupError::NoImmediates.into());
        }
        Ok(Box::new(RdmaListener { listener, settings: settings.clone() }))
    }
}

fn is_iwarp(context: &Context) -> bool {
    context.device().transport == Transport::Iwarp
}

#[derive(Debug)]
struct RdmaListener {
    listener: immring_verbs::Listener,
    settings: Settings,
}

impl Listener for RdmaListener {
    fn local_addr(&self) -> SocketAddr {
        self.listener.local_addr()
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Endpoint>>> {
        Ok(self.listener.poll()?.map(|request| RdmaEndpoint::boxed(request, &self.settings)))
    }
}

impl AsFd for RdmaListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Device for Context {
    fn max_completions(&self) -> u32 {
        self.device().limits.max_cqe
    }

    fn event_fd(&self) -> BorrowedFd<'_> {
        self.async_fd()
    }

    fn take_events(&self) -> Result<()> {
        Ok(self.dispatch_events()?)
    }
}

#[derive(Debug)]
struct RdmaDomain {
    /// By local key.
    regions: Mutex<FxHashMap<u32, Region>>,
    protection: Arc<ProtectionDomain>,
}

// SAFETY: the device enforces the access, and the kernel ends it on deregistration.
unsafe impl Domain for RdmaDomain {
    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> Result<Keys> {
        // SAFETY: passed on to the caller.
        let region = unsafe { Region::register_raw(&self.protection, memory, access) }?;
        let remote = region.remote();
        let keys = Keys { addr: remote.addr, local: region.local_key(), remote: remote.key };
        lock(&self.regions).insert(keys.local, region);
        Ok(keys)
    }

    fn deregister(&self, keys: Keys) -> Result<()> {
        let region = lock(&self.regions).remove(&keys.local);
        Ok(region.map_or(Ok(()), Region::deregister)?)
    }

    fn has_atomics(&self) -> bool {
        self.protection.context().device().limits.atomics
    }
}
