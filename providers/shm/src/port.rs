//! The application's side of an end: posting, and taking completions.

use core::hint::cold_path;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::{fmt, mem, ptr};

use immring_core::Region;
use immring_core::provider::{
    Access, Atomic, Capabilities, Completion, CompletionQueue, Event, Fault, Flags, Imm, Limits,
    Local, QueuePair, Remote, Source, Status, Ticket,
};

use crate::GARBLED;
use crate::doorbell::Sleeper;
use crate::engine::{Engine, Lock};
use crate::keys::{self, Registration};
use crate::outlet::Outlet;
use crate::prefetch;
use crate::requester::{Finished, NOTHING, NOWHERE, Operation, Request};
use crate::responder::Condition;
use crate::segment::{BadLayout, Notice, SHORT_SEND, Segment};

const CAPABILITIES: Capabilities =
    Capabilities::IMMEDIATE.union(Capabilities::ATOMICS).union(Capabilities::ACKNOWLEDGED);

/// Storage for one posted receive.
#[derive(Clone, Copy, Debug)]
pub struct Receive(Local);

impl Receive {
    /// Storage that is not in use.
    pub const EMPTY: Self = Self(NOTHING);
}

/// One end of a connection: a queue pair and its completion queue in one. A link takes two
/// [`Handle`](crate::Handle)s to it.
///
/// An armed port is also woken when the peer has work for its engine. A SEND of more than 256
/// bytes, or of more than the shortest receive waiting, moves only once the receiving port is
/// polled, and later requests wait behind it.
pub struct Port<L: Lock, R> {
    own: Segment,
    /// This end's own window: its start, and the low half of its address.
    window: (usize, u32),
    outlet: Option<Outlet>,
    stage: Stage,
    /// How many receives have been posted, and how many of them reported.
    posted: u32,
    taken: u32,
    shortest_receive: u32,
    /// Whether the peer has been given a notice since the last doorbell.
    has_announced: bool,
    finished: Finished,
    failure: Option<Status>,
    id: u32,
    send_depth: u32,
    receives: R,
    keys: L::Keys,
    doorbell: L::Doorbell,
    engine: L,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Open,
    /// The oldest notice has been read, and waits for the engine.
    Holding(Event),
    /// Not yet connected, or stopped, or its failure has been reported.
    Closed,
}

type EngineOf<L> = Engine<<L as Lock>::Keys, <L as Lock>::Doorbell, <L as Lock>::Requests>;

impl<L: Lock, R: AsMut<[Receive]>> Port<L, R> {
    /// A port whose completions carry `id`. It takes only receives until it is connected.
    ///
    /// # Errors
    ///
    /// If `receives` is shorter than [`Layout::receives`](crate::Layout::receives).
    pub fn new(id: u32, mut engine: L, mut receives: R) -> Result<Self, BadLayout> {
        let (own, keys, doorbell, send_depth) = engine.with(|engine| {
            (engine.own, engine.keys.clone(), engine.doorbell.clone(), engine.send_depth())
        });
        if receives.as_mut().len() < own.receives() as usize {
            return Err(BadLayout::Storage);
        }
        Ok(Self {
            own,
            window: (0, 0),
            outlet: None,
            stage: Stage::Closed,
            posted: 0,
            taken: 0,
            shortest_receive: 0,
            has_announced: false,
            finished: Finished::default(),
            failure: None,
            id,
            send_depth,
            receives,
            keys,
            doorbell,
            engine,
        })
    }

    /// Joins this end to the one that owns `peer`.
    ///
    /// `window` is a registration of the peer's that allows remote writes, with the peer's address
    /// and key for it, and its start on this processor. The peer cannot revoke it.
    ///
    /// # Safety
    ///
    /// This is called once. The window is memory that no reference covers, and stays mapped for
    /// as long as the port or its engine is in use.
    pub unsafe fn connect(&mut self, peer: Segment, window: Option<Region>) {
        // SAFETY: passed on to the caller.
        let window = window.map(|region| unsafe { Registration::new(region, Access::empty()) });
        self.engine.with(|engine| engine.connect(peer));
        self.outlet = Some(Outlet::new(peer, window));
        self.stage = Stage::Open;
    }

    /// Says which window the peer was given, so that what it writes there can be fetched while its
    /// immediate is being reported. This is only for speed, and the window is never touched.
    pub fn prefetch_from(&mut self, window: Region) {
        self.window = (window.start.addr().get(), window.addr as u32);
    }

    #[inline(always)]
    fn prefetch_write(&self, notice: &Notice) {
        let (start, addr) = self.window;
        let offset = notice.place.load(Relaxed).wrapping_sub(addr) as usize;
        let first: *const u8 = ptr::without_provenance(start.wrapping_add(offset));
        prefetch::fetch(first);
        prefetch::fetch(first.wrapping_add(prefetch::LINE));
    }

    /// Calls on the engine, and takes its news.
    fn visit<T>(&mut self, call: impl FnOnce(&mut EngineOf<L>) -> T) -> T {
        let (result, report) = self.engine.with(|engine| (call(engine), engine.report()));
        self.finished.requests += report.finished.requests;
        self.finished.signalled += report.finished.signalled;
        self.failure = report.failure;
        if report.outlet.is_some() {
            self.outlet = report.outlet;
        }
        result
    }

    #[inline(never)]
    fn run_engine(&mut self) {
        self.visit(Engine::run);
    }

    #[inline(always)]
    fn has_ended(&self) -> bool {
        self.own.signs().ending.load(Relaxed) != 0
    }

    /// Leaves a request to the engine, which also names what is wrong with a bad one.
    #[inline(never)]
    fn defer(&mut self, operation: Operation, local: Local, remote: Remote, flags: Flags) {
        let (request, outlet) = (Request::new(operation, local, remote, flags), self.outlet.take());
        self.engine.with(|engine| engine.post(request, outlet));
    }

    /// `None` means that nothing has been done.
    #[inline(always)]
    fn write_directly(&mut self, from: Local, to: Remote, imm: Option<Imm>) -> Option<()> {
        let has_ended = self.has_ended();
        let outlet = self.outlet.as_mut()?;
        let place = outlet.locate(to, from.len)?;
        if has_ended || (imm.is_some() && !outlet.has_receive()) {
            return None;
        }
        if imm.is_some() {
            outlet.claim_notice();
        }
        // SAFETY: the place was just located.
        unsafe { Outlet::write(&self.keys, from, place) }.ok()?;
        if let Some(imm) = imm {
            outlet.announce_write(imm, to, place, from.len);
            self.has_announced = true;
        }
        Some(())
    }

    /// Likewise.
    #[inline]
    fn send_directly(&mut self, from: Local) -> Option<()> {
        let has_ended = self.has_ended();
        let outlet = self.outlet.as_mut()?;
        if has_ended || !outlet.has_receive() || !outlet.is_short(from.len) {
            return None;
        }
        // SAFETY: it is short.
        unsafe { outlet.send(&self.keys, from, None) }.ok()?;
        self.has_announced = true;
        Some(())
    }

    /// What is in the peer's memory has arrived, whatever becomes of this end.
    #[inline(always)]
    fn finish(&mut self, flags: Flags) {
        self.finished.requests += 1;
        if flags.contains(Flags::SIGNALLED) {
            cold_path();
            self.finished.signalled += 1;
            self.own.signs().port.wake(&self.doorbell, Sleeper::Port);
        }
    }

    /// Whether a poll would certainly find nothing.
    #[inline(always)]
    fn is_quiet(&self) -> bool {
        self.is_vacant(self.own.notice(self.taken).tag.load(Relaxed))
            && !self.engine_has_work()
            && self.finished.signalled == 0
            && self.failure.is_none()
    }

    #[inline(always)]
    fn engine_has_work(&self) -> bool {
        self.outlet.is_none() || self.has_ended() || self.own.has_requests()
    }

    /// Whether the next notice is still as it was a lap ago, or at the start.
    #[inline(always)]
    fn is_vacant(&self, tag: u32) -> bool {
        let lap_ago = self.taken.wrapping_sub(self.own.receives());
        tag & !Notice::KIND == Notice::tag(lap_ago, 0) || tag == 0
    }

    /// A failure comes last, behind all that was delivered before it.
    #[inline(never)]
    fn next_event(&mut self) -> Option<Event> {
        if self.stage == Stage::Closed {
            return None;
        }
        if self.engine_has_work() {
            self.run_engine();
        }
        match self.next_arrival() {
            Ok(None) => {}
            Ok(arrival) => return arrival,
            Err(status) => self.visit(|engine| engine.fail(status)),
        }
        if self.finished.signalled > 0 {
            // Each ticket that is still to come keeps its own request.
            let Finished { requests, signalled } = self.finished;
            let rest = signalled - 1;
            self.finished = Finished { requests: rest, signalled: rest };
            return Some(Event::Finished(Ticket(requests - rest)));
        }
        let status = self.failure?;
        self.stage = Stage::Closed;
        Some(Event::Failed(status))
    }

    fn next_arrival(&mut self) -> Result<Option<Event>, Status> {
        let event = match self.stage {
            Stage::Holding(event) => event,
            _ => {
                let Some((event, condition)) = self.read_notice()? else { return Ok(None) };
                if let Some(condition) = condition {
                    self.stage = Stage::Holding(event);
                    self.engine.with(|engine| engine.hold_notice(condition));
                }
                event
            }
        };
        let release = |engine: &mut EngineOf<L>| {
            engine.release_notice() || {
                engine.run();
                engine.release_notice()
            }
        };
        if self.stage != Stage::Open && !self.visit(release) {
            return Ok(None);
        }
        self.stage = Stage::Open;
        self.taken = self.taken.wrapping_add(1);
        Ok(Some(event))
    }

    /// Checks the next notice and places a short SEND. Returns what to report, and when.
    fn read_notice(&mut self) -> Result<Option<(Event, Option<Condition>)>, Status> {
        let notice = self.own.notice(self.taken);
        let tag = notice.tag.load(Acquire);
        if self.is_vacant(tag) {
            return Ok(None);
        }
        if tag & !Notice::KIND != Notice::tag(self.taken, 0) || self.taken == self.posted {
            return Err(GARBLED);
        }
        self.prefetch_write(notice);
        let value = notice.value.load(Relaxed);
        let behind =
            (tag & Notice::BEHIND != 0).then(|| Condition::Behind(notice.behind.load(Relaxed)));
        let Receive(receive) =
            *self.receives.as_mut().get(self.own.slot(self.taken)).ok_or(GARBLED)?;
        let into = Local { len: value, ..receive };
        Ok(Some(match tag & Notice::KIND & !Notice::BEHIND {
            Notice::IMMEDIATE => (Event::Immediate(Imm::new(value)), behind),
            Notice::SHORT_SEND if value <= receive.len.min(SHORT_SEND) => {
                let buffer = self.own.buffer(self.taken);
                // SAFETY: the buffer holds that much.
                unsafe { keys::place(&self.keys, buffer, (into, Access::LOCAL_WRITE), value) }?;
                (Event::Received(value), behind)
            }
            Notice::LONG_SEND if value > receive.len => return Err(Status::LocalLength),
            Notice::LONG_SEND => (Event::Received(value), Some(Condition::Landing(into))),
            _ => return Err(GARBLED),
        }))
    }
}

/// No inline bytes are granted, since they would only be copied twice.
#[inline(always)]
fn span(source: Source<'_>) -> Local {
    match source {
        Source::Inline(_) => NOTHING,
        Source::Registered(local) => local,
    }
}

// SAFETY: memory is reached only through the keys. A request finishes once its last byte has been
// copied, and the outlet keeps requests in order. `stop` waits for the engine, and ends it.
unsafe impl<L: Lock, R: AsMut<[Receive]>> QueuePair for Port<L, R> {
    fn id(&self) -> u32 {
        self.id
    }

    fn limits(&self) -> Limits {
        Limits::new(self.send_depth, self.own.receives(), 0, CAPABILITIES)
    }

    #[inline(always)]
    unsafe fn write(&mut self, from: Source<'_>, to: Remote, imm: Option<Imm>, flags: Flags) {
        match self.write_directly(span(from), to, imm) {
            Some(()) => self.finish(flags),
            None => {
                cold_path();
                self.defer(Operation::Write(imm), span(from), to, flags);
            }
        }
    }

    #[inline]
    unsafe fn send(&mut self, from: Source<'_>, flags: Flags) {
        match self.send_directly(span(from)) {
            Some(()) => self.finish(flags),
            None => self.defer(Operation::Send, span(from), NOWHERE, flags),
        }
    }

    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        self.defer(Operation::Read, into, from, flags);
    }

    unsafe fn atomic(&mut self, operation: Atomic, at: Remote, into: Local, flags: Flags) {
        self.defer(Operation::Atomic(operation), into, at, flags);
    }

    #[inline(always)]
    unsafe fn post_recv(&mut self, into: Local) {
        if let Some(receive) = self.receives.as_mut().get_mut(self.own.slot(self.posted)) {
            *receive = Receive(into);
        }
        if into.len != self.shortest_receive {
            cold_path();
            if into.len < self.shortest_receive || self.posted == self.taken {
                self.shortest_receive = into.len;
                self.own.signs().shortest_receive.store(into.len, Relaxed);
            }
        }
        self.posted = self.posted.wrapping_add(1);
        self.own.receives_posted().store(self.posted, Release);
    }

    /// A ticket is the number of requests that it finishes.
    #[inline(always)]
    unsafe fn retire(&mut self, ticket: Ticket) -> u32 {
        ticket.0
    }

    #[inline(always)]
    fn ring(&mut self) -> Result<(), Fault> {
        let has_announced = mem::take(&mut self.has_announced);
        match &self.outlet {
            Some(outlet) if has_announced => {
                outlet.peer.signs().port.wake(&self.doorbell, Sleeper::PeerPort);
            }
            Some(_) => {}
            None => {
                cold_path();
                self.visit(|engine| engine.ring(has_announced));
            }
        }
        Ok(())
    }

    fn stop(&mut self) -> Result<(), Fault> {
        self.stage = Stage::Closed;
        self.engine.with(|engine| engine.stop(Status::Flushed));
        Ok(())
    }
}

// SAFETY: a notice is read with acquire ordering, and held until the engine has placed all that
// precedes it. Each signalled request is counted, and gets a ticket.
unsafe impl<L: Lock, R: AsMut<[Receive]>> CompletionQueue for Port<L, R> {
    #[inline]
    fn poll(&mut self) -> Option<Completion> {
        if self.is_empty() {
            return None;
        }
        self.next_event().map(|event| Completion { queue: self.id, event })
    }

    #[inline(always)]
    fn poll_immediate(&mut self, queue: u32) -> Option<Imm> {
        let notice = self.own.notice(self.taken);
        if notice.tag.load(Acquire) != Notice::tag(self.taken, Notice::IMMEDIATE)
            || !matches!(self.stage, Stage::Open)
            || self.taken == self.posted
            || queue != self.id
        {
            return None;
        }
        self.prefetch_write(notice);
        let imm = Imm::new(notice.value.load(Relaxed));
        self.taken = self.taken.wrapping_add(1);
        Some(imm)
    }

    #[inline(always)]
    fn is_empty(&mut self) -> bool {
        self.stage == Stage::Open && self.is_quiet()
    }

    fn arm(&mut self) -> Result<(), Fault> {
        self.own.signs().port.raise();
        Ok(())
    }
}

impl<L: Lock, R> fmt::Debug for Port<L, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Port")
            .field("id", &self.id)
            .field("stage", &self.stage)
            .field("failure", &self.failure)
            .finish_non_exhaustive()
    }
}
