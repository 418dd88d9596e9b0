//! One end of a connection, as its transport sees it.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use immring_core::{Error as LinkError, Memory, Params};

use super::{AnyCq, AnyQp, Domain, Watcher};
use crate::{Error, Result};

/// One end of a connection, from its first packet to its last.
///
/// Both ends are called in the order of the methods below. A poll that says "not yet" is repeated
/// when the endpoint's [`Watcher`] asks for attention, and perhaps sooner. An error is final.
///
/// # Safety
///
/// A channel trusts its completions to say when the device is done with memory. So each queue is
/// new, the queue pair honours the keys of [`DeviceInfo::domain`] and no others, and it reports to
/// the completion queue that it was created with. The endpoint itself neither posts nor polls.
pub unsafe trait Endpoint: fmt::Debug + Send {
    /// Advances until it is known which device carries the connection. `watcher` is the same in
    /// each call, and is the endpoint's for life.
    ///
    /// # Errors
    ///
    /// If no device reaches the peer, or the peer refuses.
    fn poll_device(&mut self, watcher: &Arc<dyn Watcher>) -> Result<Option<DeviceInfo>>;

    /// Creates a completion queue of at least `entries`. Once it is armed, the next completion
    /// gets the attention of `watcher`, whichever thread or call produces it.
    ///
    /// # Errors
    ///
    /// If the device lacks the resources.
    fn create_cq(&mut self, entries: u32, watcher: Arc<dyn Watcher>) -> Result<AnyCq>;

    /// Creates a queue pair with the depths in `params`, ready for receives to be posted. `cq` is
    /// this endpoint's, or that of another with the same [`DeviceInfo::device`].
    ///
    /// # Safety
    ///
    /// No two of the queue pair, `cq` and this endpoint are ever in use at once, so they can share
    /// state without a lock.
    ///
    /// # Errors
    ///
    /// If the device lacks the resources.
    unsafe fn create_qp(&mut self, cq: &mut AnyCq, params: &Params) -> Result<AnyQp>;

    /// The link's memory, if that cannot be just any. It has the sizes and keys that [`Memory`]
    /// states, reads as zeros in a forked child, and lives as long as the queue pair.
    fn memory(&self) -> Option<Memory> {
        None
    }

    /// Advances until both queue pairs can send. The receives have been posted.
    ///
    /// # Errors
    ///
    /// If the peer refuses, leaves or is a stranger.
    fn poll_established(&mut self, qp: &mut AnyQp) -> Result<bool>;

    /// Whether the calls above wait for hardware, and may be made on another thread. If so, the
    /// endpoint watches no descriptor until [`resume`](Self::resume), and the queue pair can be
    /// connected while its completion queue is in use. Hubs and tokio's listener ask before each step.
    fn pause(&mut self) -> bool {
        false
    }

    /// Ends a [`pause`](Self::pause).
    ///
    /// # Errors
    ///
    /// If a descriptor cannot be watched.
    fn resume(&mut self) -> Result<()> {
        Ok(())
    }

    /// What [`create_qp`](Self::create_qp) takes in place of `cq` during a pause, if `cq` can be in use
    /// meanwhile. It is never polled.
    fn stand_in(&mut self, cq: &mut AnyCq) -> Option<AnyCq> {
        let _ = cq;
        None
    }

    /// Whether the connection has ended. It is asked when the watcher wants attention, and at
    /// least once in three ticks. The completion queue is emptied afterwards, so nothing delivered is lost.
    fn is_over(&mut self) -> bool;

    /// What the transport knows of the peer. It is asked at each tick: eight times in each peer
    /// timeout.
    fn peer_state(&mut self) -> PeerState {
        PeerState::Unknown
    }

    /// Names the cause of a failure. `symptom` is `Disconnected` if [`is_over`](Self::is_over)
    /// came first, and `transferring` says whether a transfer was under way.
    fn explain(&mut self, symptom: LinkError, transferring: bool) -> Error {
        let _ = transferring;
        symptom.into()
    }

    /// Tells the peer that the connection is over. It may be repeated, and comes before a drop.
    fn disconnect(&mut self);

    /// This end's address and the peer's, at any stage.
    fn addresses(&self) -> Option<(SocketAddr, SocketAddr)>;
}

/// What a transport knows of a quiet peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerState {
    /// Nothing. The channel finds out with a READ, which the peer's device has to answer even
    /// while its application is stopped.
    Unknown,
    /// There is no reason to doubt it.
    Alive,
    /// Its host has been silent for too long.
    Dead,
}

/// The device that carries a connection, and its quirks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// For [`Channel::provider`](crate::Channel::provider).
    pub provider: &'static str,
    /// For [`Channel::device`](crate::Channel::device).
    pub name: String,
    /// Where the connection's keys hold.
    pub domain: Arc<dyn Domain>,
    /// Set if many queue pairs can report to one completion queue, as a hub then has them do.
    pub device: Option<Arc<dyn Device>>,
    /// Where news of the connection comes, if all of a hub's channels share that. The hub watches it.
    pub news: Option<Arc<dyn News>>,
    /// Either end may be siw, which needs a readable ring for probes, and more bytes behind the
    /// first message.
    pub iwarp: bool,
    /// A READ's destination needs remote write access, as on an iWARP NIC. It is then registered
    /// once more for each READ.
    pub reads_land_as_writes: bool,
    /// Dropping a dialling endpoint can block until the listener answers.
    pub slow_to_cancel: bool,
    /// The device is kernel threads, which may be waiting for a spinning thread's CPU.
    pub needs_cpu: bool,
    /// The inline limit that suits the device, in place of the usual default.
    pub(crate) max_inline: Option<u32>,
}

impl DeviceInfo {
    /// A device without quirks, named after its provider.
    pub fn new(provider: &'static str, domain: Arc<dyn Domain>) -> Self {
        Self {
            provider,
            name: provider.into(),
            domain,
            device: None,
            news: None,
            iwarp: false,
            reads_land_as_writes: false,
            slow_to_cancel: false,
            needs_cpu: false,
            max_inline: None,
        }
    }
}

/// A device that many connections share. Two are the same if their `Arc`s are.
pub trait Device: News {
    /// The most entries that a completion queue can have.
    fn max_completions(&self) -> u32;

    /// Whether it has failed or been removed, for good. A hub asks after each of its events, and
    /// when the watcher of one of its completion queues is woken.
    fn is_gone(&self) -> bool {
        false
    }

    /// A socket on which a datagram counts as one of its events. A hub asks once, and reads it.
    fn alarm(&self) -> Option<OwnedFd> {
        None
    }
}

/// Events that concern many connections, on one descriptor.
pub trait News: fmt::Debug + Send + Sync {
    /// Readable while [`take_events`](Self::take_events) has work.
    fn event_fd(&self) -> BorrowedFd<'_>;

    /// Passes the events on, and wakes the endpoints that they concern.
    ///
    /// # Errors
    ///
    /// If they cannot be read.
    fn take_events(&self) -> Result<()>;
}
