//! The suite catches providers that break the traits' promises.

use std::collections::VecDeque;
use std::iter;
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use immring_conformance::{End, Expected, Harness, Keys, Shape, run, run_case};
use immring_core::provider::{
    Access, Atomic, Capabilities, Completion, CompletionQueue, Event, Fault, Flags, Gather, Imm,
    Limits, Local, QueuePair, Remote, Report, Request, ShapeError, Shapes, Source, Ticket, Work,
};
use immring_sim::{Options, Transport};

use crate::sim::{Sim, SimEnd, unruly};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    SwapsImmediate,
    DropsLastInlineByte,
    IgnoresFence,
    SwapsAtomicOperands,
    RetiresOneAtATime,
    RetiresPastReads,
    OverstatesDepth,
    ClaimsInOrderPlacement,
    StopsArmingAfterAWrap,
    StaysArmed,
    KeepsRevokedKeys,
    IgnoresStop,
    NamesWrongQueue,
    WritesWithoutRinging,
    RingsOnlyWhenAlone,
    RingsWithout(Flags),
    TakesAnyQueuesImmediate,
    TakesAnImmediateTwice,
    TakesALaterImmediate,
    DiscardsFailures,
    SendsWithoutItsImmediate,
    ReversesLists,
    ShortensLongLists,
    ReportsOnlyEvents,
    BlamesTheOldestRequest,
    BlamesNoReceive,
}

struct FlawedEnd {
    inner: SimEnd,
    flaw: Flaw,
    id: u32,
    limits: Limits,
    armings: u32,
    next_ticket: u32,
    shapes: Shapes,
    unrung: u32,
    /// The position of the request that was last reported as failed.
    position: Option<u32>,
    /// What `poll_immediate` has looked at and left.
    seen: VecDeque<Completion>,
}

impl FlawedEnd {
    fn flags(&self, flags: Flags) -> Flags {
        if self.flaw == Flaw::IgnoresFence { flags - Flags::FENCE } else { flags }
    }
}

// SAFETY: it breaks the trait's promises on purpose, but the simulator beneath it touches only
// registered memory, which the suite never references.
unsafe impl QueuePair for FlawedEnd {
    fn id(&self) -> u32 {
        self.id + u32::from(self.flaw == Flaw::NamesWrongQueue)
    }

    fn limits(&self) -> Limits {
        let mut limits = self.limits;
        match self.flaw {
            Flaw::OverstatesDepth => limits.send_depth += 1,
            Flaw::ClaimsInOrderPlacement => limits.capabilities |= Capabilities::IN_ORDER_PLACEMENT,
            _ => {}
        }
        limits
    }

    unsafe fn write(
        &mut self,
        mut from: Source<'_>,
        to: Remote,
        mut imm: Option<Imm>,
        flags: Flags,
    ) {
        match (self.flaw, from) {
            (Flaw::SwapsImmediate, _) => imm = imm.map(|it| Imm::new(it.value().swap_bytes())),
            (Flaw::DropsLastInlineByte, Source::Inline(bytes @ [rest @ .., _]))
                if bytes.len() == self.limits.max_inline as usize =>
            {
                from = Source::Inline(rest);
            }
            _ => {}
        }
        let flags = self.flags(flags);
        self.unrung += 1;
        // SAFETY: the caller's promise.
        unsafe { self.inner.queue().write(from, to, imm, flags) }
    }

    unsafe fn write_and_ring(
        &mut self,
        from: Source<'_>,
        to: Remote,
        imm: Imm,
        flags: Flags,
    ) -> Result<(), Fault> {
        let flags = if let Flaw::RingsWithout(lost) = self.flaw { flags - lost } else { flags };
        // SAFETY: the caller's promise.
        unsafe { self.write(from, to, Some(imm), flags) };
        match self.flaw {
            Flaw::WritesWithoutRinging => Ok(()),
            Flaw::RingsOnlyWhenAlone if self.unrung > 1 => Ok(()),
            _ => self.ring(),
        }
    }

    unsafe fn send(&mut self, from: Source<'_>, flags: Flags) {
        let flags = self.flags(flags);
        // SAFETY: the caller's promise.
        unsafe { self.inner.queue().send(from, flags) }
    }

    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        // SAFETY: the caller's promise.
        unsafe { self.inner.queue().read(from, into, flags) }
    }

    unsafe fn atomic(&mut self, mut operation: Atomic, at: Remote, into: Local, flags: Flags) {
        if let Atomic::CompareSwap { expected, new } = operation
            && self.flaw == Flaw::SwapsAtomicOperands
        {
            operation = Atomic::CompareSwap { expected: new, new: expected };
        }
        // SAFETY: the caller's promise.
        unsafe { self.inner.queue().atomic(operation, at, into, flags) }
    }

    fn shapes(&self) -> Shapes {
        self.shapes
    }

    unsafe fn post_request(&mut self, request: Request<'_>) -> Result<(), ShapeError> {
        let (mut request, mut list) = (request, Vec::new());
        if let Gather::List(spans) = request.from {
            list.extend(spans);
            match self.flaw {
                Flaw::ReversesLists => list.reverse(),
                Flaw::ShortensLongLists => list.truncate(self.shapes.max_gather as usize),
                _ => {}
            }
            request.from = Gather::List(&list);
        }
        if self.flaw == Flaw::SendsWithoutItsImmediate && request.to.is_none() {
            request.imm = None;
        }
        // SAFETY: the caller's promise.
        unsafe { self.inner.queue().post_request(request) }
    }

    fn position_of(&self, _: Ticket) -> Option<u32> {
        if self.flaw == Flaw::BlamesTheOldestRequest { Some(0) } else { self.position }
    }

    unsafe fn post_recv(&mut self, into: Local) {
        // SAFETY: the caller's promise.
        unsafe { self.inner.queue().post_recv(into) }
    }

    unsafe fn retire(&mut self, ticket: Ticket) -> u32 {
        // SAFETY: the caller's promise.
        let finished = unsafe { self.inner.queue().retire(ticket) };
        let covered = (ticket.0 + 1).saturating_sub(self.next_ticket);
        self.next_ticket += covered;
        match self.flaw {
            Flaw::RetiresOneAtATime => 1,
            Flaw::RetiresPastReads => covered,
            _ => finished,
        }
    }

    fn ring(&mut self) -> Result<(), Fault> {
        self.unrung = 0;
        self.inner.queue().ring()
    }

    fn stop(&mut self) -> Result<(), Fault> {
        if self.flaw == Flaw::IgnoresStop { Ok(()) } else { self.inner.queue().stop() }
    }
}

// SAFETY: as for `QueuePair`.
unsafe impl CompletionQueue for FlawedEnd {
    fn poll(&mut self) -> Option<Completion> {
        self.seen.pop_front().or_else(|| self.inner.completions().poll())
    }

    fn poll_report(&mut self) -> Option<Report> {
        let seen = self.seen.pop_front().map(Report::from);
        let mut report = seen.or_else(|| self.inner.completions().poll_report())?;
        match (self.flaw, report.failed) {
            (Flaw::ReportsOnlyEvents, _) => report = report.completion.into(),
            (Flaw::BlamesNoReceive, Some(Work::Receive)) => report.failed = None,
            (_, Some(Work::Request(ticket))) => {
                self.position = self.inner.queue().position_of(ticket)
            }
            _ => {}
        }
        Some(report)
    }

    fn poll_immediate(&mut self, queue: u32) -> Option<Imm> {
        self.seen.extend(iter::from_fn(|| self.inner.completions().poll()));
        if self.flaw == Flaw::DiscardsFailures {
            self.seen.retain(|it| !matches!(it.event, Event::Failed(_)));
        }
        let at = match self.flaw {
            Flaw::TakesALaterImmediate => {
                self.seen.iter().position(|it| matches!(it.event, Event::Immediate(_)))?
            }
            _ => 0,
        };
        let completion = self.seen.get(at)?;
        let Event::Immediate(imm) = completion.event else { return None };
        if completion.queue != queue && self.flaw != Flaw::TakesAnyQueuesImmediate {
            return None;
        }
        if self.flaw != Flaw::TakesAnImmediateTwice {
            self.seen.remove(at);
        }
        Some(imm)
    }

    fn arm(&mut self) -> Result<(), Fault> {
        self.armings += 1;
        let entries = self.limits.send_depth + self.limits.recv_depth;
        if self.flaw == Flaw::StopsArmingAfterAWrap && self.armings > entries {
            return Ok(());
        }
        self.inner.completions().arm()
    }
}

impl End for FlawedEnd {
    fn queue(&mut self) -> &mut dyn QueuePair {
        self
    }

    fn completions(&mut self) -> &mut dyn CompletionQueue {
        self
    }

    unsafe fn register(&mut self, start: *mut u8, len: usize, access: Access) -> Keys {
        // SAFETY: the caller's promise.
        unsafe { self.inner.register(start, len, access) }
    }

    fn deregister(&mut self, keys: Keys) {
        if self.flaw != Flaw::KeepsRevokedKeys {
            self.inner.deregister(keys);
        }
    }

    fn progress(&mut self) {
        self.inner.progress();
    }

    fn wait(&mut self, timeout: Duration) -> bool {
        let woken = self.inner.wait(timeout);
        if woken && self.flaw == Flaw::StaysArmed {
            self.arm().unwrap();
        }
        woken
    }
}

struct FlawedSim(Sim, Flaw);

impl FlawedSim {
    fn new(transport: Transport, flaw: Flaw) -> Self {
        let mut options = Options::default();
        (options.transport, options.accept_key_zero) = (transport, true);
        unruly(&mut options);
        Self(Sim(options), flaw)
    }
}

impl Harness for FlawedSim {
    type End = FlawedEnd;

    fn expected(&self) -> Expected {
        let mut capabilities = self.0.expected().capabilities;
        capabilities.set(Capabilities::IN_ORDER_PLACEMENT, self.1 == Flaw::ClaimsInOrderPlacement);
        Expected { capabilities, shares_completion_queues: false }
    }

    fn driver_level(&self) -> Option<Shapes> {
        self.0.driver_level()
    }

    fn is_stepped(&self) -> bool {
        true
    }

    fn connect(&mut self, shape: Shape) -> [FlawedEnd; 2] {
        self.0.connect(shape).map(|mut inner| {
            let (id, limits) = (inner.queue().id(), inner.queue().limits());
            let shapes = inner.queue().shapes();
            FlawedEnd {
                inner,
                flaw: self.1,
                id,
                limits,
                armings: 0,
                next_ticket: 0,
                shapes,
                unrung: 0,
                position: None,
                seen: VecDeque::new(),
            }
        })
    }
}

#[test]
fn the_wrapper_itself_passes() {
    run(&mut FlawedSim::new(Transport::Roce, Flaw::None));
    run(&mut FlawedSim::new(Transport::Iwarp, Flaw::None));
}

#[test]
fn each_flaw_fails_its_case() {
    let flaws = [
        (Flaw::SwapsImmediate, "write_with_immediate", "Immediate(Imm(67305985))"),
        (Flaw::DropsLastInlineByte, "write", "inline bytes: byte 63 of 64"),
        (Flaw::IgnoresFence, "a_fence_waits_for_reads", "fence"),
        (Flaw::SwapsAtomicOperands, "atomics", "the earlier value"),
        (Flaw::RetiresOneAtATime, "a_signal_finishes_all_before_it", "requests to finish"),
        (Flaw::RetiresPastReads, "an_overtaken_read_is_not_retired", "counts as finished"),
        (Flaw::OverstatesDepth, "the_send_queue_fills_and_wraps", "Overrun"),
        (Flaw::ClaimsInOrderPlacement, "the_last_byte_lands_last", "landed"),
        (Flaw::StopsArmingAfterAWrap, "every_arming_wakes_past_a_wrap", "a wake-up"),
        (Flaw::StaysArmed, "arming_wakes_once", "a second completion"),
        (Flaw::KeepsRevokedKeys, "write_with_a_revoked_key", "the request to fail"),
        (Flaw::IgnoresStop, "stop_ends_all_access", "after stopping"),
        (Flaw::NamesWrongQueue, "send", "the wrong queue pair"),
        (Flaw::WritesWithoutRinging, "write_and_ring_needs_no_doorbell", "a receive to complete"),
        (Flaw::RingsOnlyWhenAlone, "write_and_ring_follows_earlier_requests", "a receive to"),
        (Flaw::RingsWithout(Flags::SIGNALLED), "write_and_ring_follows_earlier_requests", "signal"),
        (Flaw::RingsWithout(Flags::FENCE), "write_and_ring_keeps_its_fence", "fence"),
        (Flaw::TakesAnyQueuesImmediate, "poll_immediate_leaves_other_queue_pairs", "another queue"),
        (Flaw::TakesAnImmediateTwice, "poll_immediate_keeps_arming_exact", "consumed no receive"),
        (Flaw::TakesALaterImmediate, "poll_immediate_keeps_the_order", "left: Immediate"),
        (Flaw::DiscardsFailures, "poll_immediate_leaves_failures", "to fail"),
        (Flaw::SendsWithoutItsImmediate, "a_send_keeps_its_immediate", "the immediate of"),
        (Flaw::ReversesLists, "lists_are_joined_in_order", "spans of"),
        (Flaw::ReversesLists, "the_send_queue_fills_with_lists", "a queue of lists"),
        (Flaw::ShortensLongLists, "unfit_requests_are_refused", "an unfit request"),
        (Flaw::ReportsOnlyEvents, "an_immediate_keeps_its_length", "the length of"),
        (Flaw::BlamesTheOldestRequest, "a_remote_failure_names_its_request", "name its request"),
        (Flaw::ReportsOnlyEvents, "a_bad_last_span_fails_its_list", "name its request"),
        (Flaw::BlamesNoReceive, "a_failure_names_a_receive", "the work that failed"),
    ];
    for (flaw, case, symptom) in flaws {
        let transport =
            if flaw == Flaw::RetiresPastReads { Transport::Iwarp } else { Transport::Roce };
        let attempt = AssertUnwindSafe(|| run_case(&mut FlawedSim::new(transport, flaw), case));
        let Err(panic) = panic::catch_unwind(attempt) else { panic!("{flaw:?} passed {case}") };
        let message = panic.downcast::<String>().unwrap();
        assert!(message.contains(symptom), "{flaw:?} failed {case} with: {message}");
    }
}
