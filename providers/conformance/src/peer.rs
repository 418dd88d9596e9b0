//! One end with its memory, behind safe calls that keep the posting rules.

use std::collections::VecDeque;

use immring_core::provider::{
    Access, Atomic, Capabilities, Completion, Event, Flags, Imm, Limits, Local, Remote, Report,
    Request, ShapeError, Shapes, Source, Status, Work,
};

use crate::pages::{PAGE, Pages};
use crate::{End, Keys};

/// Many packets and pages, and a multiple of neither.
pub(crate) const LARGE: usize = 150_001;
/// Cases use the memory below this, and the suite's own traffic the page above.
pub(crate) const SCRATCH: usize = 64 * PAGE;
const MEMORY: usize = SCRATCH + PAGE;

/// What a failure is about. Requests are numbered from the first that was ever posted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Blame {
    Request(u32),
    Receive,
}

pub(crate) struct Peer<'h> {
    // Declared before `memory`, so that the device lets go first.
    pub(crate) end: Box<dyn End + 'h>,
    pub(crate) memory: Pages,
    pub(crate) keys: Keys,
    pub(crate) id: u32,
    pub(crate) limits: Limits,
    pub(crate) shapes: Shapes,
    pub(crate) posted: u32,
    pub(crate) finished: u32,
    pub(crate) tickets: u32,
    pub(crate) receives_posted: u32,
    pub(crate) arrivals: VecDeque<Event>,
    pub(crate) failures: Vec<Status>,
    pub(crate) tries_poll_immediate: bool,
    /// Whether it polls for reports, and fills the next two.
    pub(crate) takes_reports: bool,
    pub(crate) last_arrival: Option<Report>,
    /// One for each of `failures`.
    pub(crate) blamed: Vec<Option<Blame>>,
}

impl<'h> Peer<'h> {
    pub(crate) fn new(mut end: Box<dyn End + 'h>) -> Self {
        let (id, limits) = (end.queue().id(), end.queue().limits());
        let mut access = Access::all();
        access.set(Access::REMOTE_ATOMIC, limits.capabilities.contains(Capabilities::ATOMICS));
        let memory = Pages::new(MEMORY);
        // SAFETY: `memory` is dropped after `end`.
        let keys = unsafe { end.register(memory.at(0, MEMORY), MEMORY, access) };
        Self {
            shapes: end.queue().shapes(),
            end,
            memory,
            keys,
            id,
            limits,
            posted: 0,
            finished: 0,
            tickets: 0,
            receives_posted: 0,
            arrivals: VecDeque::new(),
            failures: Vec::new(),
            tries_poll_immediate: false,
            takes_reports: false,
            last_arrival: None,
            blamed: Vec::new(),
        }
    }

    /// Registers the first page again, by itself.
    pub(crate) fn register_page(&mut self, access: Access) -> Keys {
        // SAFETY: `memory` is dropped after `end`.
        unsafe { self.end.register(self.memory.at(0, PAGE), PAGE, access) }
    }

    pub(crate) fn can(&self, capability: Capabilities) -> bool {
        self.limits.capabilities.contains(capability)
    }

    pub(crate) fn local(&self, offset: usize, len: usize) -> Local {
        Local { addr: self.keys.addr + offset as u64, len: len as u32, key: self.keys.local }
    }

    pub(crate) fn source(&self, offset: usize, len: usize) -> Source<'static> {
        Source::Registered(self.local(offset, len))
    }

    pub(crate) fn remote(&self, offset: usize) -> Remote {
        Remote { addr: self.keys.addr + offset as u64, key: self.keys.remote }
    }

    fn count(&mut self, from: Source<'_>) {
        assert!(self.posted - self.finished < self.limits.send_depth, "the send queue is full");
        assert!(!matches!(from, Source::Inline(it) if it.len() > self.limits.max_inline as usize));
        self.posted += 1;
    }

    pub(crate) fn write(&mut self, from: Source<'_>, to: Remote, imm: Option<Imm>, flags: Flags) {
        assert!(imm.is_none() || self.can(Capabilities::IMMEDIATE));
        self.count(from);
        // SAFETY: checked above. All registered memory outlives the end, and is unreferenced.
        unsafe { self.end.queue().write(from, to, imm, flags) }
    }

    pub(crate) fn write_and_ring(&mut self, from: Source<'_>, to: Remote, imm: Imm, flags: Flags) {
        assert!(self.can(Capabilities::IMMEDIATE));
        self.count(from);
        // SAFETY: as in `write`.
        unsafe { self.end.queue().write_and_ring(from, to, imm, flags) }
            .expect("writing and ringing");
    }

    pub(crate) fn send(&mut self, from: Source<'_>, flags: Flags) {
        self.count(from);
        // SAFETY: as in `write`.
        unsafe { self.end.queue().send(from, flags) }
    }

    pub(crate) fn post(&mut self, request: Request<'_>) -> Result<(), ShapeError> {
        self.count(Source::Inline(&[]));
        // SAFETY: as in `write`.
        unsafe { self.end.queue().post_request(request) }.inspect_err(|_| self.posted -= 1)
    }

    pub(crate) fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        assert!(!flags.contains(Flags::FENCE));
        self.count(Source::Registered(into));
        // SAFETY: as in `write`.
        unsafe { self.end.queue().read(from, into, flags) }
    }

    pub(crate) fn atomic(&mut self, operation: Atomic, at: Remote, into: Local, flags: Flags) {
        assert!(self.can(Capabilities::ATOMICS));
        assert!((at.addr | into.addr).is_multiple_of(8) && into.len == 8);
        self.count(Source::Registered(into));
        // SAFETY: as in `write`.
        unsafe { self.end.queue().atomic(operation, at, into, flags) }
    }

    pub(crate) fn post_recv(&mut self, offset: usize, len: usize) {
        assert!(len > 0 && self.receives_posted < self.limits.recv_depth);
        self.receives_posted += 1;
        let into = self.local(offset, len);
        // SAFETY: as in `write`.
        unsafe { self.end.queue().post_recv(into) }
    }

    pub(crate) fn ring(&mut self) {
        self.end.queue().ring().expect("ringing the doorbell");
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.finished == self.posted
    }

    /// Takes at most one completion, so that cases can look at memory after each.
    pub(crate) fn poll(&mut self) {
        if self.takes_reports {
            return self.poll_report();
        }
        if self.tries_poll_immediate && self.end.completions().is_empty() {
            return;
        }
        if self.tries_poll_immediate
            && let Some(imm) = self.end.completions().poll_immediate(self.id)
        {
            self.take(Completion { queue: self.id, event: Event::Immediate(imm) });
        } else if let Some(completion) = self.end.completions().poll() {
            self.take(completion);
        }
    }

    fn poll_report(&mut self) {
        let Some(report) = self.end.completions().poll_report() else { return };
        match (report.completion.event, report.failed) {
            (Event::Failed(_), Some(Work::Request(ticket))) => {
                let position = self.end.queue().position_of(ticket);
                self.blamed.push(position.map(|it| Blame::Request(self.finished + it)));
            }
            (Event::Failed(_), failed) => self.blamed.push(failed.map(|_| Blame::Receive)),
            (Event::Finished(_), _) => assert_eq!(report, report.completion.into()),
            _ => self.last_arrival = Some(report),
        }
        self.take(report.completion);
    }

    pub(crate) fn take(&mut self, completion: Completion) {
        assert_eq!(completion.queue, self.id, "a completion names the wrong queue pair");
        match completion.event {
            Event::Finished(ticket) => {
                self.tickets += 1;
                // SAFETY: every ticket passes through here once, as it is polled.
                self.finished += unsafe { self.end.queue().retire(ticket) };
                assert!(self.finished <= self.posted, "more requests retired than were posted");
            }
            Event::Failed(status) => self.failures.push(status),
            arrival => {
                assert!(self.receives_posted > 0, "{arrival:?} consumed no receive");
                self.receives_posted -= 1;
                self.arrivals.push_back(arrival);
            }
        }
    }
}
