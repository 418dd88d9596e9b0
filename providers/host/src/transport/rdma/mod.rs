//! RDMA devices, through rdma-core.

mod demands;
mod domain;
mod endpoint;
mod handover;
mod provider;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use immring_core::{Notify, SetupError};
use immring_verbs::{Connection, Context, Options, SharedEvents, Transport};

use self::domain::RdmaDomain;
use self::endpoint::RdmaEndpoint;
pub use self::provider::Provider;
use super::{Device, Domain, Endpoint, Listener, Network, News, Settings, foreign_domain};
use crate::Result;

pub(super) struct Rdma;

impl Network for Rdma {
    fn name(&self) -> &'static str {
        "rdma"
    }

    fn dial(&self, peer: SocketAddr, settings: &Settings) -> Result<Box<dyn Endpoint>> {
        Ok(RdmaEndpoint::boxed(Connection::dial(peer, &options(settings)?)?, settings))
    }

    fn listen(&self, address: SocketAddr, settings: &Settings) -> Result<Box<dyn Listener>> {
        let listener = immring_verbs::Listener::bind(address, &options(settings)?)?;
        if settings.notify == Notify::Imm && listener.device()?.is_some_and(|it| is_iwarp(&it)) {
            return Err(SetupError::NoImmediates.into());
        }
        Ok(Box::new(RdmaListener { listener, settings: settings.clone() }))
    }

    fn create_domain(&self, local: IpAddr, settings: &Settings) -> Result<Arc<dyn Domain>> {
        Ok(RdmaDomain::new(&settings.rdma.device_for(local)?)?)
    }
}

/// A shared domain settles the device.
fn options(settings: &Settings) -> Result<Options> {
    let mut options = settings.rdma.clone();
    if let Some(domain) = settings.domain::<RdmaDomain>()? {
        let name = &domain.protection.context().device().name;
        if options.device.replace(name.clone()).is_some_and(|named| named != *name) {
            return Err(foreign_domain());
        }
    }
    Ok(options)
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

    fn check_period(&self) -> Option<Duration> {
        self.listener.check_period()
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

    fn is_gone(&self) -> bool {
        self.check_present().is_err()
    }

    fn alarm(&self) -> Option<OwnedFd> {
        self.removal_alarm()
    }
}

impl News for Context {
    fn event_fd(&self) -> BorrowedFd<'_> {
        self.async_fd()
    }

    fn take_events(&self) -> Result<()> {
        Ok(self.dispatch_events()?)
    }
}

impl News for SharedEvents {
    fn event_fd(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }

    fn take_events(&self) -> Result<()> {
        Ok(self.dispatch()?)
    }
}
