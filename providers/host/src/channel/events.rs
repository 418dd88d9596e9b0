//! The one descriptor of a connection, and all that can make it readable.

#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Waker;

use bitflags::bitflags;
use immring_verbs::{AsyncFailure, Connection};

use crate::Result;
use crate::device::{AnyCq, AnyQp, Loopback};
use crate::os::{Bell, Deadline, Poller, Timer};

bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Sources: u64 {
        const COMPLETION = 1;
        const CONNECTION = 2;
        /// The device's asynchronous events. All its channels share that descriptor, so none
        /// watches it: Linux would then allow only 500 of them in an event loop. They look at
        /// each tick instead, and when a flush says that something has failed.
        const DEVICE = 4;
        const TIMER = 8;
        /// Another thread, the simulated device, or a hub's queue.
        const BELL = 16;
    }
}

#[derive(Debug)]
pub(crate) struct Events {
    /// Shared so that one half of a split channel can sleep without the lock.
    pub(crate) poller: Arc<Poller>,
    pub(crate) timer: Timer,
    pub(crate) bell: Arc<Bell>,
}

impl Events {
    pub(crate) fn new() -> Result<Self> {
        let events =
            Self { poller: Arc::new(Poller::new()?), timer: Timer::new()?, bell: Bell::new()? };
        events.watch(&events.timer, Sources::TIMER)?;
        events.watch(&events.bell, Sources::BELL)?;
        Ok(events)
    }

    pub(crate) fn watch(&self, fd: impl AsFd, source: Sources) -> Result<()> {
        self.poller.add(fd, source.bits())
    }

    /// A hub watches the descriptors that its channels share.
    pub(crate) fn watch_queues(&self, qp: &mut AnyQp, cq: &mut AnyCq) -> Result<()> {
        let waker = Waker::from(self.bell.clone());
        if let Some(qp) = qp.device() {
            qp.watch().set_waker(waker.clone());
        }
        if let Some(cq) = cq.device() {
            cq.watch().set_waker(waker);
            self.watch(cq.event_fd(), Sources::COMPLETION)?;
        }
        Ok(())
    }

    /// The sources that are readable, waiting for the first until `deadline`.
    pub(crate) fn wait(&self, deadline: Deadline) -> Result<Sources> {
        Ok(self.poller.wait::<4>(deadline)?.map(Sources::from_bits_truncate).collect())
    }

    /// Takes the events that come from the device, and returns its failure, if it reports one.
    /// [`Domain::dispatch_events`](crate::device::Domain::dispatch_events) comes first.
    pub(crate) fn take_from_device(
        &self,
        ready: Sources,
        qp: &mut AnyQp,
        cq: &mut AnyCq,
    ) -> Result<Option<AsyncFailure>> {
        if ready.contains(Sources::BELL) {
            self.bell.clear();
        }
        let mut failure = None;
        if let Some(cq) = cq.device().filter(|_| ready.contains(Sources::COMPLETION)) {
            cq.take_events()?;
        }
        if ready.intersects(Sources::DEVICE | Sources::BELL) {
            failure = qp
                .device()
                .and_then(|qp| qp.watch().failure())
                .or_else(|| cq.device()?.watch().failure());
        }
        Ok(failure)
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

/// The connection, apart from its queue pair.
#[derive(Debug)]
pub(crate) enum Peer {
    Remote(Connection),
    Sim(Loopback),
}

impl Peer {
    /// Whether the other end has disconnected.
    pub(crate) fn is_gone(&mut self, events: &Events) -> bool {
        match self {
            Self::Sim(loopback) => loopback.is_peer_gone(),
            Self::Remote(connection) => {
                let gone = connection.poll_disconnected().unwrap_or(true);
                if gone {
                    // A closed socket stays readable for ever.
                    events.poller.remove(connection);
                }
                gone
            }
        }
    }

    pub(crate) fn disconnect(&mut self) {
        match self {
            Self::Sim(loopback) => loopback.wake_peer(),
            Self::Remote(connection) => connection.disconnect(),
        }
    }

    /// The local and the remote address.
    pub(crate) fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        match self {
            Self::Sim(_) => None,
            Self::Remote(connection) => Some((connection.local_addr(), connection.peer_addr())),
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.disconnect();
    }
}
