//! The NIC as a whole: its commands and its step.

use crate::cqe::Cqe;
use crate::dma::Span;
use crate::packet::{Answer, Body, Part, Request, Response};
use crate::receive::{Format, ReceiveQueue};
use crate::straggler::Straggler;
use crate::table::Table;
use crate::{
    Attributes, Cq, CqConfig, Event, Host, MemoryRegion, Packet, Qp, QpConfig, Queue, ReceiveRing,
    Slot, Srq, State, doorbell,
};

// Distinct, and changed by a byte swap, so that a mixed-up number finds nothing.
const FIRST_CQ: u32 = 0x0400;
const FIRST_SRQ: u32 = 0x2_0300;
const FIRST_KEY: u32 = 0x18_2a01;

/// Behaviour that differs between devices or tests.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Check the doorbell registers. No thread may post or arm during a step.
    pub check_doorbells: bool,
    /// Run later requests before an earlier READ's data moves, unless they are fenced.
    pub overtake_reads: bool,
    /// Make each message's bytes visible in ascending order.
    pub data_in_order: bool,
    /// Place WRITEs out of order under any key, and not only under a relaxed one.
    pub adaptive_routing: bool,
    /// Check the key of an empty READ, which InfiniBand says not to.
    pub check_empty_reads: bool,
}

/// Totals since the NIC was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Send WQEs that succeeded.
    pub requests: u64,
    /// Their payload.
    pub bytes: u64,
    /// Receive WQEs that succeeded.
    pub receives: u64,
    /// CQEs of any kind.
    pub completions: u64,
    /// Completion events.
    pub events: u64,
    /// Times that a request found no receive.
    pub rnr_naks: u64,
}

/// Storage for the NIC's objects, filled with [`Slot::EMPTY`].
#[derive(Debug)]
pub struct Tables<'a> {
    /// Queue pairs. Their numbers take four times this length.
    pub qps: &'a mut [Slot<Qp>],
    /// Completion queues.
    pub cqs: &'a mut [Slot<Cq>],
    /// Shared receive queues.
    pub srqs: &'a mut [Slot<Srq>],
    /// Registrations.
    pub regions: &'a mut [Slot<MemoryRegion>],
}

/// What queue pairs have in common.
#[derive(Debug)]
pub(crate) struct Shared<'a> {
    pub(crate) cqs: Table<'a, Cq>,
    pub(crate) srqs: Table<'a, Srq>,
    pub(crate) keys: Table<'a, MemoryRegion>,
    pub(crate) options: Options,
    pub(crate) counters: Counters,
    straggler: Option<Straggler>,
}

impl Shared<'_> {
    pub(crate) fn complete(&mut self, cqn: u32, cqe: &Cqe, host: &mut dyn Host) {
        self.land_writes();
        if let Some(cq) = self.cqs.get_mut(cqn) {
            self.counters.completions += 1;
            cq.push(cqe, host);
        }
    }

    /// The longest payload that an entry of this queue can carry.
    pub(crate) fn scatter_limit(&self, cqn: u32) -> u32 {
        self.cqs.get(cqn).map_or(0, |cq| cq.config.entry_size / 2)
    }

    pub(crate) fn land_writes(&mut self) {
        if let Some(straggler) = self.straggler.take() {
            straggler.land();
        }
    }

    /// Places the last packet of a WRITE that the next one may overtake.
    pub(crate) fn place_unordered(&mut self, target: Span, offset: usize, payload: &[u8]) {
        if let Some(earlier) = self.straggler.take() {
            self.place(target, offset, payload);
            earlier.land();
        } else {
            let (now, later) = Straggler::split(target, offset, payload);
            self.place(target, offset, now);
            self.straggler = Some(later);
        }
    }

    pub(crate) fn place(&self, target: Span, offset: usize, payload: &[u8]) {
        if self.options.data_in_order {
            target.write_ascending(offset, payload);
        } else {
            target.write(offset, payload);
        }
    }
}

/// One NIC. Commands that create return `None` when the table is full, and the
/// others when the number names nothing.
#[derive(Debug)]
pub struct Nic<'a> {
    qps: Table<'a, Qp>,
    shared: Shared<'a>,
}

// SAFETY: its pointers are to memory that is shared with the driver's threads in any case.
unsafe impl Send for Nic<'_> {}

impl<'a> Nic<'a> {
    /// Makes a NIC whose queue pair numbers start at `first_qpn`, which is not zero.
    pub fn new(tables: Tables<'a>, first_qpn: u32, options: Options) -> Self {
        let shared = Shared {
            cqs: Table::new(tables.cqs, FIRST_CQ),
            srqs: Table::new(tables.srqs, FIRST_SRQ),
            keys: Table::new(tables.regions, FIRST_KEY),
            options,
            counters: Counters::default(),
            straggler: None,
        };
        Self { qps: Table::new(tables.qps, first_qpn), shared }
    }

    /// Registers memory and returns its key.
    ///
    /// # Safety
    /// The memory stays valid, for the access granted, until it is deregistered.
    pub unsafe fn register(&mut self, region: MemoryRegion) -> Option<u32> {
        self.shared.keys.insert(|_| region)
    }

    /// Revokes a key at once, even in the middle of a message.
    pub fn deregister(&mut self, key: u32) -> Option<()> {
        self.land_writes();
        self.shared.keys.recycle(key).map(drop)
    }

    /// Creates a completion queue and returns its number. Fills its arm record with ones.
    ///
    /// # Safety
    /// The ring, record and UAR page stay valid until the queue is destroyed.
    pub unsafe fn create_cq(&mut self, config: CqConfig) -> Option<u32> {
        // SAFETY: passed on to the caller.
        self.shared.cqs.insert(|number| unsafe { Cq::new(number, config) })
    }

    /// Destroys a completion queue.
    pub fn destroy_cq(&mut self, cqn: u32) -> Option<()> {
        doorbell::forget_cq(&mut self.shared.cqs, cqn)?;
        self.shared.cqs.remove(cqn).map(drop)
    }

    /// Creates a shared receive queue and returns its number.
    ///
    /// # Safety
    /// The ring and record stay valid until it and its queue pairs are destroyed.
    pub unsafe fn create_srq(
        &mut self,
        ring: ReceiveRing,
        record: *mut u32,
        pd: u32,
    ) -> Option<u32> {
        // SAFETY: passed on to the caller.
        let queue = unsafe { ReceiveQueue::new(ring, record, Format::Linked, pd) };
        self.shared.srqs.insert(|_| Srq(queue))
    }

    /// Destroys a shared receive queue.
    pub fn destroy_srq(&mut self, number: u32) -> Option<()> {
        self.shared.srqs.remove(number).map(drop)
    }

    /// Creates a queue pair, in [`State::Reset`], and returns its number.
    ///
    /// # Safety
    /// The rings, record and UAR page stay valid until the queue pair is destroyed.
    pub unsafe fn create_qp(&mut self, config: QpConfig) -> Option<u32> {
        // SAFETY: passed on to the caller.
        self.qps.insert(|number| unsafe { Qp::new(number, config) })
    }

    /// Sets all of a queue pair's attributes. Any change of state is allowed.
    pub fn modify_qp(
        &mut self,
        qpn: u32,
        attributes: Attributes,
        host: &mut dyn Host,
    ) -> Option<()> {
        if attributes.state == State::Reset {
            doorbell::forget_qp(&mut self.qps, qpn)?;
        }
        let qp = self.qps.get_mut(qpn)?;
        if matches!(qp.state(), State::Init | State::ReadyToReceive) {
            qp.notice_sends(host);
        }
        qp.modify(attributes);
        Some(())
    }

    /// Destroys a queue pair, with no completions for what is still posted.
    pub fn destroy_qp(&mut self, qpn: u32) -> Option<()> {
        doorbell::forget_qp(&mut self.qps, qpn)?;
        self.qps.remove(qpn).map(drop)
    }

    /// A queue pair's description and present attributes.
    pub fn query_qp(&self, qpn: u32) -> Option<(QpConfig, Attributes)> {
        self.qps.get(qpn).map(|qp| (qp.config, qp.attributes))
    }

    /// A completion queue's description.
    pub fn query_cq(&self, cqn: u32) -> Option<CqConfig> {
        self.shared.cqs.get(cqn).map(|cq| cq.config)
    }

    /// Totals so far.
    pub fn counters(&self) -> Counters {
        self.shared.counters
    }

    /// Turns [`Options::check_doorbells`] on or off. It covers doorbells rung from now on.
    pub fn check_doorbells(&mut self, check: bool) {
        self.shared.options.check_doorbells = check;
        doorbell::clear(&mut self.qps, &mut self.shared.cqs);
    }

    /// Makes the next WQE that this queue uses fail with `syndrome`.
    pub fn inject_error(&mut self, qpn: u32, queue: Queue, syndrome: u8) -> Option<()> {
        let qp = self.qps.get_mut(qpn)?;
        match queue {
            Queue::Send => qp.requester.injected = Some(syndrome),
            Queue::Receive => qp.responder.injected = Some(syndrome),
        }
        Some(())
    }

    /// Until its next reset, checks and completes a queue pair's sends without executing them.
    pub fn dry_run(&mut self, qpn: u32) -> Option<()> {
        self.qps.get_mut(qpn).map(|qp| qp.dry_run = true)
    }

    /// Writes any 64 bytes as the next completion, with the right owner bit.
    pub fn push_cqe(&mut self, cqn: u32, bytes: [u8; 64], host: &mut dyn Host) -> Option<()> {
        self.shared.cqs.get(cqn)?;
        self.shared.complete(cqn, &Cqe { bytes, first_half: None }, host);
        Some(())
    }

    /// Runs everything posted until it finishes or has to wait, then raises events.
    ///
    /// Returns whether anything happened. A request that again found no receive does not count.
    pub fn step(&mut self, host: &mut dyn Host) -> bool {
        if self.shared.options.check_doorbells {
            doorbell::check(&mut self.qps, &mut self.shared.cqs, host);
        }
        let before = self.shared.counters;
        let mut sent = false;
        for slot in 0..self.qps.end() {
            sent |= self.run_sends(slot, host);
        }
        self.land_writes();
        // A second pass, since a request can fail a queue pair that has had its turn.
        for qp in self.qps.iter_mut() {
            if qp.state() == State::Error {
                qp.flush(&mut self.shared, host);
            } else if self.shared.options.check_doorbells {
                qp.check_receive_record(host);
            }
        }
        for cq in self.shared.cqs.iter_mut() {
            if cq.fires(host) {
                self.shared.counters.events += 1;
                host.event(Event::Completion(cq.number));
            }
        }
        let after = self.shared.counters;
        (sent && after.rnr_naks == before.rnr_naks)
            || after != Counters { rnr_naks: after.rnr_naks, ..before }
    }

    /// Finishes placing the WRITEs that have been [received](Self::receive), as a step does.
    pub fn land_writes(&mut self) {
        self.shared.land_writes();
    }

    /// Returns whether the queue pair sent any packet.
    fn run_sends(&mut self, slot: usize, host: &mut dyn Host) -> bool {
        let Some(qp) = self.qps.at(slot).filter(|qp| qp.state() != State::Reset) else {
            return false;
        };
        qp.notice_sends(host);
        if qp.requester.is_idle() || !qp.resume(host) {
            return false;
        }
        let mut sent = false;
        while let Some(qp) = self.qps.at(slot)
            && host.has_room(qp.attributes.peer)
            && let Some((request, payload)) = qp.next_request(&mut self.shared, host)
        {
            sent = true;
            let is_here = self.qps.covers(request.to);
            if is_here || !host.transmit(&Packet(Body::Request(request)), payload.bytes()) {
                self.serve(&request, payload.bytes(), host);
            }
        }
        sent
    }

    fn serve(&mut self, request: &Request, payload: &[u8], host: &mut dyn Host) {
        let answer = match self.qps.get_mut(request.to) {
            Some(qp) => qp.respond(request, payload, &mut self.shared, host),
            None => Some((Answer::Dropped, Span::EMPTY)),
        };
        let Some((answer, data)) = answer else { return };
        let response = request.answer(answer);
        if matches!(request.part, Part::Datagram(_)) {
            // Nobody hears what became of a datagram.
        } else if self.qps.covers(response.to) {
            self.absorb(&response, data.bytes(), host);
        } else {
            host.transmit(&Packet(Body::Response(response)), data.bytes());
        }
    }

    fn absorb(&mut self, response: &Response, payload: &[u8], host: &mut dyn Host) {
        if let Some(qp) = self.qps.get_mut(response.to) {
            qp.absorb(response, payload, &mut self.shared, host);
        }
    }

    /// Takes a packet that another NIC gave to [`Host::transmit`].
    pub fn receive(&mut self, packet: &Packet, payload: &[u8], host: &mut dyn Host) {
        match &packet.0 {
            Body::Request(request) => self.serve(request, payload, host),
            Body::Response(response) => self.absorb(response, payload, host),
        }
    }

    /// No answer will come to what was sent to the queue pairs that `is_lost` picks.
    pub fn link_lost(&mut self, is_lost: impl Fn(u32) -> bool, host: &mut dyn Host) {
        for qp in self.qps.iter_mut() {
            if qp.requester.in_flight() && is_lost(qp.attributes.peer) {
                qp.retry_unanswered(host);
            }
        }
    }
}
