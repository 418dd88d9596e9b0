//! From a queue pair to a link: posting receives, and the exchange of HELLOs.

use zerocopy::IntoBytes;

use super::Link;
use super::engine::{Endpoint, Engine};
use crate::error::{Error, SetupError};
use crate::flow::{Credits, Inbox, Outbox, Phase, SendQueue, State};
use crate::memory::{Areas, Memory};
use crate::params::{Notify, Params};
use crate::provider::{Capabilities, CompletionQueue, Event, Flags, QueuePair};
use crate::stats::Stats;
use crate::terms::Terms;
use crate::wire::hello::Hello;

/// Which end of the connection this is. iWARP requires that the connecting end sends first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Role {
    /// This end connected.
    Connector,
    /// This end accepted.
    Acceptor,
}

/// A link in the making. Create it before connecting the queue pair, and poll it afterwards.
#[derive(Debug)]
pub struct Setup<Q, C> {
    engine: Engine<Q, C, ()>,
    params: Params,
    role: Role,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Unconnected,
    AwaitingHello,
    /// This end's HELLO is on its way, so that the peer can name the mismatch too.
    Refusing(SetupError),
    Refused(SetupError),
    Ready,
}

// SAFETY: the pointers lead to memory that this value alone uses.
unsafe impl<Q: Send, C: Send> Send for Setup<Q, C> {}

impl<Q: QueuePair, C: CompletionQueue> Setup<Q, C> {
    /// Checks the parameters against the device, clears the memory and posts the receives.
    ///
    /// # Errors
    ///
    /// Those of [`Params::validate`], a depth or notify mode that the device lacks,
    /// [`SetupError::Memory`] or [`SetupError::Incoherent`]. Nothing has been posted.
    ///
    /// # Safety
    ///
    /// - `qp` has had nothing posted. `cq` reports its completions, can hold
    ///   [`Params::completions`] of them, and has no others with its id. One with another id fails
    ///   the link.
    /// - `memory` is registered as its fields state. It stays mapped, and is used for nothing
    ///   else, until this value or its link is gone and the queue pair has been stopped.
    pub unsafe fn new(
        qp: Q,
        cq: C,
        memory: Memory,
        params: &Params,
        role: Role,
    ) -> Result<Self, SetupError> {
        params.validate()?;
        let params = &if qp.cache().is_some() { memory.behind_cache(params)? } else { *params };
        let limits = qp.limits();
        if params.notify == Notify::Imm && !limits.capabilities.contains(Capabilities::IMMEDIATE) {
            return Err(SetupError::NoImmediates);
        }
        if params.notify == Notify::Poll && !limits.capabilities.allow_polling() {
            return Err(SetupError::UnorderedWrites);
        }
        if params.receives > limits.recv_depth {
            return Err(SetupError::Receives { max: limits.recv_depth });
        }
        if params.send_depth > limits.send_depth {
            return Err(SetupError::SendDepth {
                min: params.min_send_depth(),
                max: limits.send_depth,
            });
        }
        let areas = Areas::new(memory, params)?;
        // SAFETY: the caller vouches for the memory.
        unsafe { areas.clear() };
        areas.clean(qp.cache());
        let state = State {
            phase: Phase::empty(),
            credits: Credits::default(),
            outbox: Outbox::default(),
            inbox: Inbox::default(),
            queue: SendQueue::new(params.send_depth, params.signal_interval),
            next_receive: 0,
            failure: None,
        };
        let terms = Terms::local(params, &limits);
        let end = Endpoint {
            state,
            terms,
            areas,
            queue_id: qp.id(),
            stats: Stats::default(),
            answers: 0,
            fast_limits: Default::default(),
        };
        let mut engine = Engine { end, qp, cq, bulk: () };
        for _ in 0..params.receives {
            engine.repost();
        }
        Ok(Self { engine, params: *params, role, stage: Stage::Unconnected })
    }

    /// Advances the handshake, and returns whether it is complete. Call it only once the
    /// connection is established. `false` means that the completion queue was found empty.
    ///
    /// # Errors
    ///
    /// Why the two ends do not fit together, or [`SetupError::Link`] if the connection failed.
    pub fn poll(&mut self) -> Result<bool, SetupError> {
        if self.stage == Stage::Unconnected {
            self.stage = Stage::AwaitingHello;
            if self.role == Role::Connector {
                self.greet();
            }
        }
        while self.stage == Stage::AwaitingHello {
            match self.engine.cq.poll() {
                None => return self.engine.end.health().map(|()| false).map_err(SetupError::Link),
                Some(completion) if completion.queue != self.engine.end.queue_id => {
                    self.engine.end.meet_stray(completion.queue);
                    self.stage = Stage::Refused(self.engine.end.obstacle().into());
                }
                Some(completion) => match completion.event {
                    Event::Received(len) => self.on_hello(len),
                    Event::Immediate(_) => self.stage = Stage::Refused(SetupError::Stranger),
                    event => {
                        let finished = self.engine.handle(event);
                        self.engine.retire(finished);
                    }
                },
            }
        }
        if let Stage::Refusing(reason) = self.stage {
            self.engine.drain();
            if self.engine.end.is_send_queue_idle() || self.engine.end.is(Phase::FAILED) {
                self.stage = Stage::Refused(reason);
            }
        }
        match self.stage {
            Stage::Refused(reason) => Err(reason),
            stage => Ok(stage == Stage::Ready),
        }
    }

    /// Repeats an empty WRITE. On siw the connector's first message can lie undelivered until
    /// more bytes follow, so call this every few milliseconds while the answer is outstanding.
    /// Elsewhere it does nothing.
    pub fn nudge(&mut self) {
        let end = &self.engine.end;
        let waiting = self.role == Role::Connector && self.stage == Stage::AwaitingHello;
        if waiting && !end.terms.acknowledged && !end.is(Phase::FAILED) && end.state.queue.free > 0
        {
            self.engine.post_bare_write();
            _ = self.engine.ring();
        }
    }

    /// Records that the connection has ended. The next [`poll`](Self::poll) still looks at
    /// what arrived before, which may be a better reason.
    pub fn fail(&mut self, cause: Error) {
        self.engine.end.fail(cause.made_fatal());
    }

    /// Lends the queues, to connect them or to wait on them.
    ///
    /// # Safety
    ///
    /// The caller does not post, poll, retire or stop. It does not replace the queue pair, nor the
    /// completion queue unless the new one reports all that the old one had yet to.
    pub unsafe fn queues(&mut self) -> (&mut Q, &mut C) {
        (&mut self.engine.qp, &mut self.engine.cq)
    }

    /// Yields the link. Unless [`poll`](Self::poll) returned `true`, it is good only for
    /// [`Link::stop`], and reports [`Error::Stopped`] or the connection's failure.
    pub fn finish(mut self) -> Link<Q, C> {
        if self.stage != Stage::Ready {
            self.engine.end.state.phase.insert(Phase::DISTRUSTED);
            self.engine.end.fail(Error::Stopped);
        }
        self.engine.end.stats = Stats::default();
        Link::from_engine(self.engine)
    }

    /// Asks the device anew, since it knows how it places WRITEs only once connected.
    fn hello(&self) -> Hello {
        Hello::new(
            &self.params,
            self.engine.qp.limits().capabilities,
            self.engine.end.areas.remote_ring(),
        )
    }

    /// HELLO is each end's first request, so a slot is free.
    fn greet(&mut self) {
        if !self.engine.end.is(Phase::FAILED) {
            self.engine.send_parts(self.hello().as_bytes(), &[], Flags::SIGNALLED);
            _ = self.engine.ring();
        }
    }

    fn on_hello(&mut self, len: u32) {
        self.engine.end.refresh_received(self.engine.qp.cache());
        // SAFETY: the receive has just completed, and is posted again only after the parse.
        let theirs = Hello::parse(unsafe { self.engine.end.received(len) });
        let agreed = theirs.and_then(|theirs| {
            self.engine.end.terms.negotiate(&self.params, &self.hello(), &theirs)
        });
        let answering = self.role == Role::Acceptor && agreed != Err(SetupError::Stranger);
        self.engine.repost();
        if answering {
            self.greet();
        }
        let end = &mut self.engine.end;
        self.stage = match agreed {
            Ok(terms) => {
                end.terms = terms;
                end.state.credits = Credits::after_hello(terms.peer_receives);
                end.state.outbox = Outbox::new(terms.ring_size);
                Stage::Ready
            }
            Err(reason) if answering => {
                end.state.phase.insert(Phase::DISTRUSTED);
                // On iWARP, only a READ behind the HELLO shows that it has arrived.
                if !end.terms.acknowledged && !end.is(Phase::FAILED) && end.state.queue.free > 0 {
                    self.engine.post_probe();
                    _ = self.engine.ring();
                }
                Stage::Refusing(reason)
            }
            Err(reason) => Stage::Refused(reason),
        };
    }
}
