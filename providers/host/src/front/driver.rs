//! A connected queue pair with no channel on it, for a protocol of your own.
//!
//! Nothing here is `unsafe`, and nothing here controls the flow: a SEND or an immediate that finds
//! no receive ends the connection. So each end posts its first receives on an [`Opening`], before it
//! is connected. The manual's page "The driver level" has the rules.
//!
//! ```
//! use immring::Config;
//! use immring::driver::{Completion, Opening, Payload, Request};
//! use immring::transfer::Rights;
//!
//! let (a, mut b) = Opening::pair(Default::default(), &Config::new())?;
//! let inbox = b.memory(64, Rights::empty())?;
//! b.post_recv(1, inbox.span(0..64))?;
//! let b = std::thread::spawn(|| b.establish());
//! let (mut a, mut b) = (a.establish()?, b.join().unwrap()?);
//!
//! let words = a.memory(64, Rights::empty())?;
//! words.copy_from(0, b"world hello");
//! let spans = [words.span(6..11), words.span(5..6), words.span(0..5)];
//! a.post(2, Request::send(Payload::Gather(&spans), Some(7)))?;
//! assert_eq!(a.wait(None)?, Completion::Finished { tag: 2 });
//!
//! assert_eq!(b.wait(None)?, Completion::Received { tag: 1, len: 11, imm: Some(7) });
//! let mut text = [0; 11];
//! inbox.copy_to(0, &mut text);
//! assert_eq!(&text, b"hello world");
//! # Ok::<(), immring::Error>(())
//! ```

#![forbid(unsafe_code)]

mod opening;

use std::net::SocketAddr;
use std::time::Duration;

pub use immring_core::provider::{Atomic, Capabilities, Limits, ShapeError, Shapes, Status};

pub use self::opening::{Listener, Opening};
use super::descriptor;
use crate::connection::driver::Bare;
pub use crate::connection::driver::{Completion, Failure, Memory, Payload, Request, Span};
use crate::reactor::Deadline;
use crate::transfer::Rights;
use crate::{Error, ErrorKind, Result};

/// One end of a reliable connection, and its completions. Dropping it disconnects at once.
///
/// Once a call has returned a [fatal](Error::is_fatal) error, [`poll`](Self::poll) still yields what
/// had succeeded, and everything else repeats that error.
#[derive(Debug)]
pub struct QueuePair(Bare);

impl QueuePair {
    /// How much may be posted at once, and what the device can do.
    pub fn limits(&self) -> Limits {
        self.0.limits()
    }

    /// How long a gather list may be, and whether a SEND can carry an immediate.
    pub fn shapes(&self) -> Shapes {
        self.0.shapes()
    }

    /// The name of the code that drives the device.
    pub fn provider(&self) -> &'static str {
        self.0.device.provider
    }

    /// The peer's address. The simulated device has none.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.0.addresses().map(|(_, peer)| peer)
    }

    /// Registers `len` bytes, to which the peer has `rights`. With any, the kernel counts them as locked
    /// twice.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::LockedMemory`], or [`ErrorKind::Refused`] for atomics that the device lacks.
    pub fn memory(&self, len: usize, rights: Rights) -> Result<Memory> {
        self.0.memory(len, rights)
    }

    /// Queues a request, which starts at the next [`ring`](Self::ring) or [`wait`](Self::wait) at the
    /// latest. `tag` comes back in its completion.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::WouldBlock`] while the send queue is full. [`ErrorKind::Refused`], with a
    /// [`ShapeError`] for what the device cannot do, or a [`Refusal`](crate::transfer::Refusal) for a
    /// bad span or token. Nothing has then been posted.
    pub fn post(&mut self, tag: u64, request: Request<'_>) -> Result<()> {
        self.0.post(tag, request)
    }

    /// Posts a receive, which takes effect at once. Receives are used in the order posted.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::WouldBlock`] while the receive queue is full, or [`ErrorKind::Refused`] for a span
    /// that is bad or empty.
    pub fn post_recv(&mut self, tag: u64, into: Span<'_>) -> Result<()> {
        self.0.post_recv(tag, into)
    }

    /// Hands the posted requests to the device, with one doorbell.
    ///
    /// # Errors
    ///
    /// If the connection has ended.
    pub fn ring(&mut self) -> Result<()> {
        self.0.ring()
    }

    /// Takes the next completion, if there is one. It neither rings nor waits.
    ///
    /// # Errors
    ///
    /// Why the connection has ended. [`failure`](Self::failure) may then say more.
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        let completion = self.0.poll()?;
        if completion.is_none() {
            self.0.check_on_peer()?;
        }
        Ok(completion)
    }

    /// Rings, and sleeps until the next completion.
    ///
    /// An event loop passes a timeout of zero. After [`ErrorKind::TimedOut`], and until the next call
    /// of this or of `poll`, the descriptor becomes readable when there is a reason to call again.
    ///
    /// # Errors
    ///
    /// That, or those of [`poll`](Self::poll).
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Completion> {
        let deadline = Deadline::after(timeout);
        // The poll reports a failure, after whatever has succeeded.
        _ = self.0.ring();
        let mut is_last_look = false;
        loop {
            if let Some(completion) = self.0.poll()? {
                return Ok(completion);
            } else if self.0.arm()? {
                continue;
            } else if is_last_look {
                return Err(Error::new(ErrorKind::TimedOut, "no completion came in time"));
            }
            is_last_look = deadline.has_passed();
            self.0.take_events(deadline)?;
        }
    }

    /// Which request or receive failed, and how, once a poll has met that. Of the other requests that
    /// were not reported as finished, only earlier ones can have taken effect.
    pub fn failure(&self) -> Option<Failure> {
        self.0.failure()
    }
}

descriptor!(QueuePair, |pair| pair.0.subscription.reactor);
