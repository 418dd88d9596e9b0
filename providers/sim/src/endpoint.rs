//! One side's queues, and the rules that posting must obey.

#![forbid(unsafe_code)]

use core::mem;

use heapless::Deque;
use immring_core::provider::{
    self, Capabilities, Completion, Event, Fault, Flags, Gather, Imm, Limits, Local, Report,
    ShapeError, Shapes, Source, Status, Ticket, Work,
};

use crate::delivery::Wire;
use crate::memory::Memory;
use crate::send_queue::{
    Data, INLINE_BYTES, MAX_DEPTH, Operation, Request, SPAN_BYTES, SendQueue, pack,
};
use crate::{Counters, Error, Options, Transport, Violation};

const MAX_RECV_DEPTH: usize = 256;
const MAX_GATHER: u32 = 32;
const MAX_COMPLETIONS: usize = MAX_DEPTH + MAX_RECV_DEPTH;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Ready,
    Failed,
    /// Gone, without its owner knowing.
    Killed,
    Stopped,
}

/// What a completion says. The numbers are lengths.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Success {
    Finished(Ticket),
    Sent(u32, Option<Imm>),
    Written(u32, Imm),
}

/// Faults that a test has asked for.
#[derive(Debug, Default)]
pub(crate) struct Faults {
    /// Which request fails, counting all that were ever posted.
    pub(crate) request: Option<(u64, Status)>,
    pub(crate) doorbell: Option<i32>,
    pub(crate) hold_requests: bool,
    pub(crate) hold_completions: bool,
}

#[derive(Debug)]
pub(crate) struct Endpoint {
    pub(crate) limits: Limits,
    pub(crate) state: State,
    pub(crate) memory: Memory,
    pub(crate) sends: SendQueue,
    pub(crate) inline: [u8; INLINE_BYTES],
    pub(crate) wire: Wire,
    pub(crate) receives: Deque<Local, MAX_RECV_DEPTH>,
    pub(crate) faults: Faults,
    pub(crate) counters: Counters,
    pub(crate) violation: Option<Violation>,
    pub(crate) armed: bool,
    pub(crate) woken: bool,
    pub(crate) iwarp: bool,
    signal_all: bool,
    inline_slot: u32,
    /// Receives that are posted, or consumed and not yet polled.
    receives_unpolled: u32,
    completions: Deque<Success, MAX_COMPLETIONS>,
    completion_depth: usize,
    /// Errors follow `completions`, and cannot overrun it: first the cause, then the flushes.
    failure: Option<(Status, Option<Work>)>,
    flushes: u32,
}

pub(crate) fn check(limits: Limits, transport: Transport) -> Result<(), Error> {
    if !(1..=MAX_DEPTH as u32).contains(&limits.send_depth) {
        return Err(Error::SendDepth(limits.send_depth));
    }
    if !(1..=MAX_RECV_DEPTH as u32).contains(&limits.recv_depth) {
        return Err(Error::RecvDepth(limits.recv_depth));
    }
    let room = INLINE_BYTES as u32 / limits.send_depth;
    if limits.max_inline > room {
        return Err(Error::Inline { asked: limits.max_inline, room });
    }
    if !transport.capabilities().contains(limits.capabilities) {
        return Err(Error::Capabilities);
    }
    Ok(())
}

impl Endpoint {
    pub(crate) fn new(options: &Options) -> Self {
        Self {
            limits: options.limits(),
            state: State::Ready,
            memory: Memory::new(),
            sends: SendQueue::new(options.first_ticket),
            inline: [0; INLINE_BYTES],
            wire: Wire::new(),
            receives: Deque::new(),
            faults: Faults::default(),
            counters: Counters::default(),
            violation: None,
            armed: false,
            woken: false,
            iwarp: options.transport == Transport::Iwarp,
            signal_all: options.signal_all,
            inline_slot: 0,
            receives_unpolled: 0,
            completions: Deque::new(),
            completion_depth: options.completion_depth.map_or(MAX_COMPLETIONS, |it| it as usize),
            failure: None,
            flushes: 0,
        }
    }

    pub(crate) fn is_unused(&self) -> bool {
        self.counters == Counters::default() && self.receives_unpolled == 0
    }

    /// For a READ or an atomic, `local` is the destination.
    pub(crate) fn post(&mut self, operation: Operation, local: Source<'_>, flags: Flags) {
        if let Err(violation) = self.check_request(operation, local, flags) {
            return self.refuse(violation);
        }
        let data = match local {
            Source::Registered(span) => Data::Registered(span),
            Source::Inline(bytes) => {
                let at = self.take_inline_slot();
                self.inline[at as usize..][..bytes.len()].copy_from_slice(bytes);
                self.counters.inlined += u64::from(!bytes.is_empty());
                Data::Inline { at, len: bytes.len() as u32 }
            }
        };
        self.enqueue(operation, data, flags);
    }

    pub(crate) fn shapes(&self) -> Shapes {
        let has_immediates = self.limits.capabilities.contains(Capabilities::IMMEDIATE);
        Shapes::new(
            (self.limits.max_inline / SPAN_BYTES as u32).clamp(1, MAX_GATHER),
            has_immediates,
        )
    }

    pub(crate) fn post_request(
        &mut self,
        request: provider::Request<'_>,
    ) -> Result<(), ShapeError> {
        let len = request.check(self.limits, self.shapes())?;
        let provider::Request { to, imm, flags, .. } = request;
        let operation = to.map_or(Operation::Send(imm), |to| Operation::Write(to, imm));
        match request.from {
            Gather::Inline(bytes) => self.post(operation, Source::Inline(bytes), flags),
            Gather::List([]) => self.post(operation, Source::Inline(&[]), flags),
            Gather::List(&[span]) => self.post(operation, Source::Registered(span), flags),
            Gather::List(spans) => self.post_list(operation, spans, len, flags),
        }
        Ok(())
    }

    fn post_list(&mut self, operation: Operation, spans: &[Local], len: u32, flags: Flags) {
        if let Err(violation) = self.check_request(operation, Source::Inline(&[]), flags) {
            return self.refuse(violation);
        }
        let at = self.take_inline_slot();
        for (place, &span) in self.inline[at as usize..].as_chunks_mut().0.iter_mut().zip(spans) {
            *place = pack(span);
        }
        self.enqueue(operation, Data::List { at, spans: spans.len() as u32, len }, flags);
    }

    fn take_inline_slot(&mut self) -> u32 {
        let next = (self.inline_slot + 1) % self.limits.send_depth;
        mem::replace(&mut self.inline_slot, next) * self.limits.max_inline
    }

    fn enqueue(&mut self, operation: Operation, data: Data, flags: Flags) {
        let nth = self.counters.requests();
        let doom = self.faults.request.filter(|&(doomed, _)| doomed == nth).map(|it| it.1);
        *match operation {
            Operation::Write(_, None) => &mut self.counters.writes,
            Operation::Write(_, Some(_)) => &mut self.counters.immediates,
            Operation::Send(_) => &mut self.counters.sends,
            Operation::Read(_) => &mut self.counters.reads,
            Operation::Atomic(..) => &mut self.counters.atomics,
        } += 1;
        self.sends.push(Request { operation, data, flags, doom });
    }

    fn check_request(
        &self,
        operation: Operation,
        local: Source<'_>,
        flags: Flags,
    ) -> Result<(), Violation> {
        let lacks = |capability| !self.limits.capabilities.contains(capability);
        Err(match (operation, local) {
            _ if self.state == State::Stopped => Violation::PostedAfterStop,
            _ if self.sends.unfinished() >= self.limits.send_depth => Violation::SendQueueOverrun,
            (_, Source::Inline(bytes)) if bytes.len() > self.limits.max_inline as usize => {
                Violation::InlineTooLong
            }
            (Operation::Write(_, Some(_)), _) if lacks(Capabilities::IMMEDIATE) => {
                Violation::Unsupported
            }
            (Operation::Atomic(..), _) if lacks(Capabilities::ATOMICS) => Violation::Unsupported,
            (Operation::Atomic(at, _), Source::Registered(into))
                if (at.addr | into.addr) % 8 != 0 || into.len != 8 =>
            {
                Violation::MisalignedAtomic
            }
            (Operation::Read(_), _) if flags.contains(Flags::FENCE) => Violation::FencedRead,
            _ => return Ok(()),
        })
    }

    pub(crate) fn post_recv(&mut self, into: Local) {
        if self.state == State::Stopped {
            self.refuse(Violation::PostedAfterStop);
        } else if into.len == 0 {
            self.refuse(Violation::EmptyReceive);
        } else if self.state == State::Failed {
            // It is kept only to be named in its flush.
            _ = self.receives.push_back(into);
            self.flush_late(1);
        } else if self.receives_unpolled < self.limits.recv_depth
            && self.receives.push_back(into).is_ok()
        {
            self.receives_unpolled += 1;
        } else {
            self.refuse(Violation::RecvQueueOverrun);
        }
    }

    pub(crate) fn ring(&mut self) -> Result<(), Fault> {
        let requests = self.sends.unrung();
        if requests == 0 {
            return Ok(());
        }
        if let Some(code) = self.faults.doorbell.take() {
            return Err(Fault::Doorbell(code));
        }
        self.counters.doorbells += 1;
        self.sends.ring();
        if self.state == State::Failed {
            self.flush_late(requests);
        }
        Ok(())
    }

    pub(crate) fn retire(&mut self, ticket: Ticket) -> u32 {
        self.sends.retire(ticket).unwrap_or_else(|| {
            self.refuse(Violation::Retire);
            0
        })
    }

    pub(crate) fn poll(&mut self, queue: u32) -> Option<Report> {
        if let Some(success) = self.completions.pop_front() {
            let (event, len, imm) = match success {
                Success::Finished(ticket) => (Event::Finished(ticket), 0, None),
                Success::Sent(len, imm) => (Event::Received(len), len, imm),
                Success::Written(len, imm) => (Event::Immediate(imm), len, None),
            };
            match event {
                Event::Finished(_) => self.sends.report_polled(),
                _ => self.receives_unpolled -= 1,
            }
            return Some(Report::of_success(Completion { queue, event }, len, imm));
        }
        let (status, culprit) = self.failure.take().or_else(|| {
            self.flushes = self.flushes.checked_sub(1)?;
            Some((Status::Flushed, None))
        })?;
        let failed = match (culprit, status) {
            (Some(Work::Request(ticket)), _) => self.sends.fail(Some(ticket)).map(Work::Request),
            (Some(Work::Receive), _) => self.fail_receive(),
            (None, Status::Flushed | Status::RetriesExhausted) => {
                self.sends.fail(None).map(Work::Request).or_else(|| self.fail_receive())
            }
            // What broke a rule was never queued.
            (None, _) => None,
        };
        Some(Report::of_failure(Completion { queue, event: Event::Failed(status) }, failed, 0))
    }

    fn fail_receive(&mut self) -> Option<Work> {
        self.receives.pop_front().map(|_| Work::Receive)
    }

    pub(crate) fn can_settle(&self) -> bool {
        self.sends.next_to_settle(self.iwarp).is_some()
    }

    /// Ends the next executed request, with a completion if it needs one.
    pub(crate) fn settle(&mut self) {
        let index = self.sends.next_to_settle(self.iwarp);
        let ticket = index.and_then(|it| self.sends.settle(it, self.iwarp, self.signal_all));
        if let Some(ticket) = ticket {
            self.complete(Success::Finished(ticket));
        }
    }

    pub(crate) fn consume_receive(&mut self, arrival: Success) {
        self.receives.pop_front();
        self.counters.receives_consumed += 1;
        self.complete(arrival);
    }

    fn complete(&mut self, success: Success) {
        if self.completions.len() < self.completion_depth
            && self.completions.push_back(success).is_ok()
        {
            self.counters.completions += 1;
            self.wake();
        } else {
            self.blame(Violation::CompletionQueueOverrun);
            self.fail_now(Status::Overrun, None);
        }
    }

    fn wake(&mut self) {
        if mem::take(&mut self.armed) {
            self.woken = true;
            self.counters.wakeups += 1;
        }
    }

    pub(crate) fn blame(&mut self, violation: Violation) {
        self.violation.get_or_insert(violation);
    }

    fn refuse(&mut self, violation: Violation) {
        self.blame(violation);
        self.fail(match violation {
            Violation::SendQueueOverrun | Violation::RecvQueueOverrun => Status::Overrun,
            _ => Status::LocalOperation,
        });
    }

    /// Fails the queue pair, after reporting what has succeeded.
    pub(crate) fn fail(&mut self, status: Status) {
        self.fail_at(status, None);
    }

    /// The same, over one request or receive.
    pub(crate) fn fail_at(&mut self, status: Status, culprit: Option<Work>) {
        while self.state == State::Ready && self.can_settle() {
            self.settle();
        }
        self.fail_now(status, culprit);
    }

    pub(crate) fn fail_now(&mut self, status: Status, culprit: Option<Work>) {
        if self.state != State::Ready {
            return;
        }
        self.state = State::Failed;
        let outstanding = self.sends.outstanding() + self.receives.len() as u32;
        // With nothing to flush, a queue pair ends in silence.
        if outstanding > 0 || status != Status::Flushed {
            self.failure = Some((status, culprit));
            self.flushes = outstanding.saturating_sub(1);
            self.wake();
        }
    }

    /// Work posted after a failure is flushed, except by siw, which ignores it.
    fn flush_late(&mut self, count: u32) {
        if !self.iwarp {
            self.flushes = self.flushes.saturating_add(count);
            self.wake();
        }
    }
}
