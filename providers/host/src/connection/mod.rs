//! One link, from its handshake to its close. No other floor names the link.
//!
//! Nothing here waits. A front repeats an [operation](operations) until it has no obstacle, and in
//! between follows one rule: **sleep only after an attempt that was made while the completion queue
//! was [armed](Connection::arm).** That attempt saw every earlier completion, and every later one
//! makes the descriptor readable.

mod acceptor;
pub(crate) mod driver;
mod events;
mod failure;
mod handover;
mod handshake;
pub(crate) mod latest;
mod liveness;
mod memory;
mod opening;
mod operations;
mod owned;
mod progress;
pub(crate) mod transfer;

use std::cell::{Cell, OnceCell, RefCell};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub(crate) use immring_core::Error as Obstacle;
use immring_core::{Mode, Stats};

pub(crate) use self::acceptor::Acceptor;
pub(crate) use self::handshake::{Handshake, simulated_pair};
use self::liveness::Liveness;
pub(crate) use self::memory::locked_bytes;
pub(crate) use self::operations::Call;
pub use self::operations::Interest;
use self::owned::{OwnedEndpoint, OwnedLink};
use crate::reactor::{Reactor, Reminder, Subscription};
use crate::transport::{DeviceInfo, Generation};
use crate::{Error, Result};

/// The outcome of one try at an operation.
pub(crate) type Attempt<T> = Result<T, Obstacle>;

#[derive(Debug)]
pub(crate) struct Connection {
    // The queue pair stops before the peer is told of the disconnection.
    link: OwnedLink,
    endpoint: RefCell<OwnedEndpoint>,
    pub(crate) subscription: Subscription,
    pub(crate) device: DeviceInfo,
    /// Its place in the hub that does the waiting for it.
    pub(crate) inbox: Option<usize>,
    state: State,
}

/// What a connection remembers between calls.
#[derive(Debug, Default)]
struct State {
    /// Whether the next completion will make the descriptor readable, or one already has.
    armed: Cell<bool>,
    /// `None` while the timer is off.
    liveness: Cell<Option<Liveness>>,
    reminder: Reminder,
    /// The coarse time at which the peer was last checked on.
    checked_at: Cell<i64>,
    /// How many more times an event loop may be answered without taking events.
    light_looks: Cell<u8>,
    /// The failure, once the peer has been told of it.
    ended_by: OnceCell<Error>,
    refused_len: Cell<usize>,
    closing: Cell<bool>,
    /// Set by any thread that wants the channel cut.
    abort: OnceCell<Arc<AtomicBool>>,
    /// Whether a drop waits until the peer's device has every message.
    delivers_on_drop: Cell<bool>,
}

impl Connection {
    /// The process that made it. A forked child has neither the rings nor the right to touch the
    /// queues.
    #[inline(always)]
    pub(crate) fn generation(&self) -> Generation {
        self.link.generation
    }

    #[inline(always)]
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.generation().is_current() { Ok(()) } else { Err(Error::forked()) }
    }

    pub(crate) fn reactor(&self) -> &Arc<Reactor> {
        &self.subscription.reactor
    }

    #[inline]
    pub(crate) fn max_message(&self) -> usize {
        self.link.max_message()
    }

    pub(crate) fn ring_size(&self) -> usize {
        self.link.ring_size()
    }

    /// How data is announced: to the peer, and by it.
    pub(crate) fn modes(&self) -> (Mode, Mode) {
        (self.link.send_mode(), self.link.recv_mode())
    }

    /// This end's and the peer's.
    pub(crate) fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        self.endpoint.borrow().addresses
    }

    fn vendor_syndrome(&self) -> Option<u32> {
        // SAFETY: this reads a number.
        unsafe { self.link.with_queues(|qp, _| qp.vendor_syndrome()) }
    }

    pub(crate) fn stats(&self) -> Stats {
        self.link.stats()
    }
}
