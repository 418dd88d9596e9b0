//! A link together with all the memory that its device may touch.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::{self, ManuallyDrop};
use std::ops::Deref;

use immring_core::Link;
use immring_core::transfer::Transfers;
use immring_verbs::Generation;

use crate::device::{AnyCq, AnyQp, LinkMemory};
use crate::transfer::InFlight;

pub(crate) type AnyLink = Link<AnyQp, AnyCq, Transfers>;

#[derive(Debug)]
pub(crate) struct OwnedLink {
    link: ManuallyDrop<AnyLink>,
    memory: ManuallyDrop<LinkMemory>,
    /// The buffers of unreported transfers, oldest first.
    pub(crate) in_flight: RefCell<VecDeque<InFlight>>,
    pub(crate) generation: Generation,
}

impl OwnedLink {
    /// `memory` is what `link` was set up with, in the process `generation`.
    pub(crate) fn new(
        link: Link<AnyQp, AnyCq>,
        memory: LinkMemory,
        generation: Generation,
    ) -> Self {
        Self {
            link: ManuallyDrop::new(link.with_transfers(Transfers::default())),
            memory: ManuallyDrop::new(memory),
            in_flight: RefCell::default(),
            generation,
        }
    }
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
        let may_free = if self.generation.is_current() {
            self.link
                .stop()
                .inspect_err(|error| tracing::warn!(%error, "leaking a channel's memory"))
                .is_ok()
        } else {
            // A forked child only closes its copies of the descriptors. The simulated device has
            // none, and a thread that no longer exists may hold its lock.
            // SAFETY: this only looks at which provider it is.
            unsafe { self.link.with_queues(|qp, _| qp.device().is_some()) }
        };
        if may_free {
            // SAFETY: neither is used again. The queues go before the memory that they name.
            unsafe {
                ManuallyDrop::drop(&mut self.link);
                ManuallyDrop::drop(&mut self.memory);
            }
        } else {
            mem::forget(self.in_flight.take());
        }
    }
}
