//! The part of an end that goes on working between the application's calls.

use core::mem;
use core::sync::atomic::Ordering::{Acquire, Release};

use immring_core::provider::Status;

use crate::GARBLED;
use crate::doorbell::{Doorbell, Sleeper};
use crate::keys::Keys;
use crate::outlet::Outlet;
use crate::requester::{Finished, Request, Requester};
use crate::responder::{Condition, Responder};
use crate::segment::Segment;

/// Why a connection has ended, as the peer is told.
mod ending {
    pub(super) const LEFT: u32 = 1;
    pub(super) const REFUSED_ACCESS: u32 = 2;
    pub(super) const REFUSED_LENGTH: u32 = 3;
}

/// Moves the bytes of requests that are not for a window, in both directions.
#[derive(Debug)]
pub struct Engine<K, D, S> {
    pub(crate) own: Segment,
    pub(crate) keys: K,
    pub(crate) doorbell: D,
    peer: Option<Segment>,
    requester: Requester<S>,
    responder: Responder,
    failure: Option<Status>,
}

/// How a [`Port`](crate::Port) gets at its engine. An engine that nothing else runs is its own.
///
/// # Safety
///
/// [`with`](Self::with) always lends the same engine, and lends it to no other port.
pub unsafe trait Lock {
    /// The engine's key table.
    type Keys: Keys + Clone;
    /// Its doorbell.
    type Doorbell: Doorbell + Clone;
    /// Its storage for requests.
    type Requests: AsMut<[Request]>;

    /// Lends the engine.
    fn with<R>(
        &mut self,
        call: impl FnOnce(&mut Engine<Self::Keys, Self::Doorbell, Self::Requests>) -> R,
    ) -> R;
}

// SAFETY: the port owns the engine.
unsafe impl<K: Keys + Clone, D: Doorbell + Clone, S: AsMut<[Request]>> Lock for Engine<K, D, S> {
    type Keys = K;
    type Doorbell = D;
    type Requests = S;

    #[inline]
    fn with<R>(&mut self, call: impl FnOnce(&mut Self) -> R) -> R {
        call(self)
    }
}

/// What the port learns from its engine.
pub(crate) struct Report {
    pub(crate) finished: Finished,
    /// Comes back once no request is unfinished.
    pub(crate) outlet: Option<Outlet>,
    pub(crate) failure: Option<Status>,
}

impl<K: Keys, D: Doorbell, S: AsMut<[Request]>> Engine<K, D, S> {
    /// The engine of the end that owns `segment`. The length of `requests` is the send depth.
    pub fn new(segment: Segment, keys: K, doorbell: D, requests: S) -> Self {
        Self {
            own: segment,
            keys,
            doorbell,
            peer: None,
            requester: Requester::new(requests, &segment),
            responder: Responder::new(&segment),
            failure: None,
        }
    }

    /// Does all that can be done now, which is at most a lane's worth of each kind of work. The
    /// peer rings [`Sleeper::PeerEngine`] as soon as there may be more. Returns whether the
    /// connection goes on.
    pub fn serve(&mut self) -> bool {
        self.own.signs().engine.raise();
        self.run();
        self.failure.is_none()
    }

    pub(crate) fn connect(&mut self, peer: Segment) {
        self.requester.connect(&peer);
        self.responder.connect(&peer);
        self.peer = Some(peer);
    }

    pub(crate) fn send_depth(&mut self) -> u32 {
        self.requester.depth().try_into().unwrap_or(u32::MAX)
    }

    pub(crate) fn post(&mut self, request: Request, outlet: Option<Outlet>) {
        if outlet.is_some() {
            self.requester.outlet = outlet;
        }
        self.requester.push(request);
    }

    pub(crate) fn report(&mut self) -> Report {
        let is_idle = self.requester.is_idle();
        Report {
            finished: mem::take(&mut self.requester.finished),
            outlet: self.requester.outlet.take_if(|_| is_idle),
            failure: self.failure,
        }
    }

    /// Sets what the port's oldest notice waits for.
    pub(crate) fn hold_notice(&mut self, condition: Condition) {
        self.responder.condition = Some(condition);
        // Even after a failure, so that a WRITE behind a refused one is not taken for placed.
        if let Err(status) = self.responder.requests.refresh() {
            self.fail(status);
        }
    }

    /// Returns whether that has happened.
    pub(crate) fn release_notice(&mut self) -> bool {
        self.failure != Some(GARBLED)
            && !self.responder.holds_notice()
            && self.responder.condition.take().is_some()
    }

    /// `has_announced` tells of notices that the port gave before it parted with the outlet.
    pub(crate) fn ring(&mut self, has_announced: bool) {
        if has_announced && let Some(peer) = &self.peer {
            peer.signs().port.wake(&self.doorbell, Sleeper::PeerPort);
        }
        self.run();
    }

    /// One round of work, and the wake-ups that it calls for.
    pub(crate) fn run(&mut self) {
        let (Some(peer), None) = (self.peer, self.failure) else { return };
        let (lanes, answers, notices) = self.positions();
        let (signalled, held) = (self.requester.finished.signalled, self.responder.holds_notice());
        if let Err(status) = self.work() {
            return self.fail(status);
        }
        let (new_lanes, new_answers, new_notices) = self.positions();
        // Room for answers matters to the peer only if it has more to give.
        let stirred =
            new_lanes != lanes || (new_answers != answers && self.requester.lanes.unanswered > 0);
        if stirred || new_notices != notices {
            peer.signs().port.wake(&self.doorbell, Sleeper::PeerPort);
        }
        if stirred {
            peer.signs().engine.wake(&self.doorbell, Sleeper::PeerEngine);
        }
        if self.requester.finished.signalled > signalled || (held && !self.responder.holds_notice())
        {
            self.own.signs().port.wake(&self.doorbell, Sleeper::Port);
        }
    }

    fn work(&mut self) -> Result<(), Status> {
        // Read first, so that all that the peer did before it ended is seen below.
        let ending = self.own.signs().ending.load(Acquire);
        self.requester.collect(&self.keys)?;
        self.responder.respond(&self.keys)?;
        match ending {
            0 => self.requester.issue(&self.keys),
            ending::LEFT => Err(Status::Flushed),
            ending::REFUSED_ACCESS => Err(Status::RemoteAccess),
            ending::REFUSED_LENGTH => Err(Status::RemoteInvalidRequest),
            _ => Err(GARBLED),
        }
    }

    /// All that this end moves: in the other three lanes, in its answers, and in notices.
    fn positions(&self) -> ([u32; 3], u32, Option<u32>) {
        let (ours, theirs) = (&self.requester.lanes, &self.responder);
        (
            [ours.requests.position(), theirs.requests.position(), theirs.answers.position()],
            ours.answers.position(),
            self.requester.outlet.as_ref().map(Outlet::position),
        )
    }

    /// Ends the connection, and tells both ports.
    pub(crate) fn fail(&mut self, status: Status) {
        if self.stop(status) {
            self.own.signs().ending.store(ending::LEFT, Release);
            self.own.signs().port.wake(&self.doorbell, Sleeper::Port);
        }
    }

    /// Ends all work for good, tells the peer why, and returns whether that was news.
    pub(crate) fn stop(&mut self, status: Status) -> bool {
        if self.failure.is_some() {
            return false;
        }
        self.failure = Some(status);
        if let Some(peer) = &self.peer {
            let ending = match status {
                Status::LocalAccess => ending::REFUSED_ACCESS,
                Status::LocalLength => ending::REFUSED_LENGTH,
                _ => ending::LEFT,
            };
            peer.signs().ending.store(ending, Release);
            peer.signs().port.wake(&self.doorbell, Sleeper::PeerPort);
        }
        true
    }
}
