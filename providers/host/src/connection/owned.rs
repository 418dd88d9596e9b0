//! The parts of a connection, each with the teardown that it needs.

use std::cell::RefCell;
use std::mem::{self, ManuallyDrop};
use std::net::SocketAddr;
use std::ops::Deref;

use immring_core::transfer::Transfers;
use immring_core::{Link, Setup};

use super::transfer::Started;
use crate::transport::{AnyCq, AnyQp, Endpoint, Generation, Registration};

pub(super) type AnyLink = Link<AnyQp, AnyCq, Transfers>;

/// A link together with all the memory that its device may touch.
#[derive(Debug)]
pub(super) struct OwnedLink {
    link: ManuallyDrop<AnyLink>,
    memory: Vec<Registration>,
    pub(super) transfers: RefCell<Started>,
    pub(super) generation: Generation,
}

impl Deref for OwnedLink {
    type Target = AnyLink;

    #[inline(always)]
    fn deref(&self) -> &AnyLink {
        &self.link
    }
}

impl Drop for OwnedLink {
    fn drop(&mut self) {
        // A forked child only closes its copies of the descriptors.
        if self.generation.is_current()
            && let Err(error) = self.link.stop()
        {
            tracing::warn!(%error, "leaking a channel's memory");
            return mem::forget((mem::take(&mut self.memory), self.transfers.take()));
        }
        // SAFETY: it is not used again. The queues go before the memory that they name.
        unsafe { ManuallyDrop::drop(&mut self.link) };
    }
}

/// A link that is exchanging HELLOs. Dropping it tears down as an [`OwnedLink`] does.
#[derive(Debug)]
pub(super) struct OwnedSetup {
    /// `None` only once it has been finished.
    setup: Option<Setup<AnyQp, AnyCq>>,
    memory: Vec<Registration>,
    generation: Generation,
}

impl OwnedSetup {
    /// `memory` is what `setup` was made with.
    pub(super) fn new(setup: Setup<AnyQp, AnyCq>, memory: Vec<Registration>) -> Self {
        Self { setup: Some(setup), memory, generation: Generation::current() }
    }

    pub(super) fn get(&mut self) -> &mut Setup<AnyQp, AnyCq> {
        self.setup.as_mut().expect("a finished set-up is only dropped")
    }

    pub(super) fn finish(&mut self, window: u64) -> Option<OwnedLink> {
        Some(OwnedLink {
            link: ManuallyDrop::new(
                self.setup.take()?.finish().with_transfers(Transfers::with_window(window)),
            ),
            memory: mem::take(&mut self.memory),
            transfers: RefCell::default(),
            generation: self.generation,
        })
    }
}

impl Drop for OwnedSetup {
    fn drop(&mut self) {
        drop(self.finish(0));
    }
}

/// An endpoint that is disconnected before it is dropped, except in a forked child.
#[derive(Debug)]
pub(super) struct OwnedEndpoint {
    pub(super) inner: Box<dyn Endpoint>,
    /// A copy, which a forked child may read too.
    pub(super) addresses: Option<(SocketAddr, SocketAddr)>,
    generation: Generation,
}

impl OwnedEndpoint {
    pub(super) fn new(inner: Box<dyn Endpoint>) -> Self {
        Self { addresses: inner.addresses(), inner, generation: Generation::current() }
    }
}

impl Drop for OwnedEndpoint {
    fn drop(&mut self) {
        if self.generation.is_current() {
            self.inner.disconnect();
        }
    }
}
