//! Carrying requests to the peer, and executing them there.

use heapless::Deque;
use immring_core::provider::{Access, Atomic, Capabilities, Flags, Remote, Status, Ticket, Work};
use immring_core::racy;

use crate::dice::Dice;
use crate::endpoint::{Endpoint, State, Success};
use crate::placement::{Payload, Placement};
use crate::send_queue::{Data, Operation, Request};
use crate::{Options, Violation};

const MAX_IN_FLIGHT: usize = 32;
const MAX_FETCHES: usize = 16;
/// On iWARP, a payload that fits here completes before it is delivered.
const SOCKET_BYTES: u32 = 4096;
/// How many WRITEs can be placed side by side.
const WRITE_WINDOW: usize = 4;

#[derive(Clone, Copy, Debug)]
struct Packet {
    request: Request,
    ticket: Ticket,
    /// How many parts of a list are in place, and how far the next has come.
    parts_placed: u8,
    placement: Placement,
    placed: bool,
}

/// What one side has started and its peer has yet to finish.
#[derive(Debug)]
pub(crate) struct Wire {
    packets: Deque<Packet, MAX_IN_FLIGHT>,
    /// READs and atomics that have arrived, and await their answer.
    fetches: Deque<Packet, MAX_FETCHES>,
    /// Those, and the ones among `packets`.
    unanswered: usize,
    socket: [u8; SOCKET_BYTES as usize],
    socket_used: u32,
}

impl Wire {
    pub(crate) const fn new() -> Self {
        Self {
            packets: Deque::new(),
            fetches: Deque::new(),
            unanswered: 0,
            socket: [0; SOCKET_BYTES as usize],
            socket_used: 0,
        }
    }
}

/// Why a request cannot be executed.
enum Refusal {
    Injected(Status),
    /// The requester's mistake.
    Request(Violation),
    /// The responder posted a receive that it has no right to.
    Receive(Violation),
}

impl From<Violation> for Refusal {
    fn from(violation: Violation) -> Self {
        Self::Request(violation)
    }
}

/// One direction of the connection.
pub(crate) struct Path<'a> {
    pub(crate) from: &'a mut Endpoint,
    pub(crate) to: &'a mut Endpoint,
    pub(crate) dice: &'a mut Dice,
    pub(crate) options: &'a Options,
}

impl Path<'_> {
    pub(crate) fn can_transmit(&self) -> bool {
        let wire = &self.from.wire;
        self.from.sends.next_to_start().is_some_and(|request| {
            let blocked = wire.packets.is_full()
                || (request.flags.contains(Flags::FENCE) && wire.unanswered > 0)
                || (request.operation.fetches() && wire.unanswered == MAX_FETCHES)
                || (self.buffers(request) && wire.socket_used + request.data.len() > SOCKET_BYTES);
            !blocked
        })
    }

    fn buffers(&self, request: &Request) -> bool {
        self.from.iwarp
            && !request.operation.fetches()
            && request.doom.is_none()
            && request.data.len() <= SOCKET_BYTES
    }

    /// Puts the next request on the wire. Its errors wait their turn, and surface on delivery.
    pub(crate) fn transmit(&mut self) {
        let Some(&(mut request)) = self.from.sends.next_to_start() else { return };
        let ticket = self.from.sends.start();
        if self.buffers(&request) && self.check_source(request.data).is_ok() {
            let at = self.from.wire.socket_used;
            for part in request.data.parts(&self.from.inline) {
                let Ok(source) = self.source(part) else { continue };
                let wire = &mut self.from.wire;
                let room = &mut wire.socket[wire.socket_used as usize..][..part.len() as usize];
                // SAFETY: `source` has checked that so many bytes are readable.
                unsafe { racy::copy(source, room.as_mut_ptr(), room.len()) };
                wire.socket_used += part.len();
            }
            request.data = Data::Buffered { at, len: request.data.len() };
            self.from.sends.executed(ticket);
        }
        let wire = &mut self.from.wire;
        wire.unanswered += usize::from(request.operation.fetches());
        let placement = Placement::default();
        let packet = Packet { request, ticket, parts_placed: 0, placement, placed: false };
        let pushed = wire.packets.push_back(packet);
        debug_assert!(pushed.is_ok(), "`can_transmit` found room");
    }

    pub(crate) fn can_deliver(&self) -> bool {
        // TCP tells even an idle end that the connection has dropped.
        !self.from.wire.packets.is_empty() || (self.from.iwarp && self.to.state != State::Ready)
    }

    /// Makes progress with the oldest packet, or with a WRITE that may pass it.
    pub(crate) fn deliver(&mut self) {
        if self.peer_is_gone() {
            return;
        }
        let unordered = self.to.limits.capabilities.contains(Capabilities::UNORDERED_WRITES);
        let index = if unordered || self.options.reorder_writes { self.pick_write() } else { 0 };
        let Some(&(mut packet)) = self.from.wire.packets.get(index) else { return };
        let payload = match self.check(&packet) {
            Ok(payload) => payload,
            Err(refusal) => return self.refuse(&packet, refusal),
        };
        if packet.request.operation.fetches() {
            self.from.wire.packets.pop_front();
            let pushed = self.from.wire.fetches.push_back(packet);
            debug_assert!(pushed.is_ok(), "`can_transmit` found room");
        } else if packet.placed {
            self.accept(&packet);
        } else {
            // SAFETY: `check` has just found both ranges registered, and a packet never changes.
            packet.placed = unsafe {
                if self.options.reorder {
                    packet.placement.advance(&payload, self.dice)
                } else {
                    payload.place_all();
                    true
                }
            };
            let parts = packet.request.data.parts(&self.from.inline).count();
            if packet.placed && usize::from(packet.parts_placed) + 1 < parts {
                packet.parts_placed += 1;
                (packet.placement, packet.placed) = (Placement::default(), false);
            }
            if let Some(slot) = self.from.wire.packets.get_mut(index) {
                *slot = packet;
            }
        }
        if self.from.wire.packets.is_empty() {
            self.from.wire.socket_used = 0;
        }
    }

    /// Chooses among the leading WRITEs that are valid and do not overlap.
    fn pick_write(&mut self) -> usize {
        let mut spans = [(0, 0); WRITE_WINDOW];
        let mut candidates = 0;
        for packet in self.from.wire.packets.iter().take(WRITE_WINDOW) {
            let Operation::Write(to, imm) = packet.request.operation else { break };
            let (start, end) = (to.addr, to.addr.saturating_add(packet.request.data.len().into()));
            let overlaps = spans[..candidates].iter().any(|it| start < it.1 && it.0 < end);
            if overlaps || (packet.placed && candidates > 0) || self.check(packet).is_err() {
                break;
            }
            spans[candidates] = (start, end);
            candidates += 1;
            if imm.is_some() {
                break;
            }
        }
        self.dice.below(candidates as u32) as usize
    }

    /// Ends the oldest packet, whose payload is in place.
    fn accept(&mut self, packet: &Packet) {
        self.from.wire.packets.pop_front();
        let len = packet.request.data.len();
        match packet.request.operation {
            Operation::Send(imm) => self.to.consume_receive(Success::Sent(len, imm)),
            Operation::Write(_, Some(imm)) => self.to.consume_receive(Success::Written(len, imm)),
            _ => {}
        }
        self.executed(packet);
    }

    fn executed(&mut self, packet: &Packet) {
        if !matches!(packet.request.data, Data::Buffered { .. }) {
            self.from.sends.executed(packet.ticket);
        }
    }

    pub(crate) fn can_answer(&self) -> bool {
        !self.from.wire.fetches.is_empty()
    }

    /// Executes the oldest READ or atomic, on the peer's memory as it is by now.
    pub(crate) fn answer(&mut self) {
        if self.peer_is_gone() {
            return;
        }
        let Some(packet) = self.from.wire.fetches.pop_front() else { return };
        self.from.wire.unanswered -= 1;
        let payload = match self.check(&packet) {
            Ok(payload) => payload,
            Err(refusal) => return self.refuse(&packet, refusal),
        };
        if let Operation::Atomic(_, atomic) = packet.request.operation {
            let mut old = [0; 8];
            // SAFETY: `check` has just found both words registered for writing, and posting
            // checked their length. The fabric runs one request at a time.
            unsafe {
                racy::copy(payload.from, old.as_mut_ptr(), 8);
                let value = u64::from_ne_bytes(old);
                let new = match atomic {
                    Atomic::FetchAdd(addend) => Some(value.wrapping_add(addend)),
                    Atomic::CompareSwap { expected, new } => (value == expected).then_some(new),
                };
                if let Some(new) = new {
                    racy::copy(new.to_ne_bytes().as_ptr(), payload.from.cast_mut(), 8);
                }
                racy::copy(old.as_ptr(), payload.to, 8);
            }
        } else {
            // SAFETY: `check` has just found both ranges registered.
            unsafe { payload.place_all() };
        }
        self.executed(&packet);
    }

    /// Reports the next executed request, unless its acknowledgement has gone with the peer.
    pub(crate) fn report(&mut self) {
        if !self.from.iwarp && matches!(self.to.state, State::Killed | State::Stopped) {
            self.from.fail_now(Status::RetriesExhausted, None);
        } else {
            self.from.settle();
        }
    }

    fn peer_is_gone(&mut self) -> bool {
        let gone = self.to.state != State::Ready;
        if gone {
            let status = if self.from.iwarp { Status::Flushed } else { Status::RetriesExhausted };
            self.from.fail(status);
        }
        gone
    }

    fn source(&self, data: Data) -> Result<*const u8, Violation> {
        Ok(match data {
            Data::Registered(span) => self.from.memory.local(span, Access::empty())?,
            Data::Inline { at, .. } => self.from.inline[at as usize..].as_ptr(),
            Data::Buffered { at, .. } => self.from.wire.socket[at as usize..].as_ptr(),
            Data::List { .. } => return Err(Violation::LocalKey),
        })
    }

    /// One bad span fails a list before any of it is sent.
    fn check_source(&self, data: Data) -> Result<(), Violation> {
        data.parts(&self.from.inline).try_for_each(|part| self.source(part).map(drop))
    }

    /// The part of a SEND or WRITE that is due at `to`. Where a device is free to, it is the last
    /// that is not in place.
    fn next_part(
        &self,
        packet: &Packet,
        to: *mut u8,
        ascending: bool,
    ) -> Result<Payload, Violation> {
        let mut parts = packet.request.data.parts(&self.from.inline);
        let skipped = match self.options.reorder && !ascending {
            true => parts.clone().count() - 1 - usize::from(packet.parts_placed),
            false => packet.parts_placed.into(),
        };
        let offset: u32 = parts.by_ref().take(skipped).map(Data::len).sum();
        let part = parts.next().ok_or(Violation::LocalKey)?;
        let to = to.wrapping_add(offset as usize);
        Ok(Payload { from: self.source(part)?, to, len: part.len(), ascending })
    }

    /// Runs at every step, so that memory is never touched once it has been deregistered.
    fn check(&self, packet: &Packet) -> Result<Payload, Refusal> {
        let request = &packet.request;
        if let Some(status) = request.doom {
            return Err(Refusal::Injected(status));
        }
        let len = request.data.len();
        if let Operation::Write(Remote { key: 0, .. }, _) | Operation::Read(Remote { key: 0, .. }) =
            request.operation
            && self.from.iwarp
            && !self.options.accept_key_zero
        {
            return Err(Violation::RemoteKey.into());
        }
        let receive = || self.to.receives.front().ok_or(Violation::ReceiverNotReady);
        let fetch = |at: Remote, needs| -> Result<_, Violation> {
            let Data::Registered(into) = request.data else { return Err(Violation::LocalKey) };
            // iWARP's answer is a tagged message, which is placed as a WRITE is.
            let mut lands = Access::LOCAL_WRITE;
            lands.set(Access::REMOTE_WRITE, self.from.iwarp);
            let into = self.from.memory.local(into, lands)?;
            let from = self.to.memory.remote(at, len, needs)?.cast_const();
            Ok(Payload { from, to: into, len, ascending: false })
        };
        let payload = match request.operation {
            Operation::Write(to, imm) => {
                self.check_source(request.data)?;
                if imm.is_some() {
                    receive()?;
                }
                let to = self.to.memory.remote(to, len, Access::REMOTE_WRITE)?;
                let capabilities = self.to.limits.capabilities;
                self.next_part(packet, to, capabilities.contains(Capabilities::IN_ORDER_PLACEMENT))?
            }
            Operation::Send(_) => {
                self.check_source(request.data)?;
                let into = *receive()?;
                if len > into.len {
                    return Err(Violation::ReceiveTooShort.into());
                }
                let to = self.to.memory.local(into, Access::LOCAL_WRITE);
                self.next_part(packet, to.map_err(Refusal::Receive)?, false)?
            }
            Operation::Read(at) => fetch(at, Access::REMOTE_READ)?,
            Operation::Atomic(at, _) => fetch(at, Access::REMOTE_ATOMIC)?,
        };
        if len > self.options.max_request {
            return Err(Violation::RequestTooLong.into());
        }
        Ok(payload)
    }

    fn refuse(&mut self, packet: &Packet, refusal: Refusal) {
        use Violation::{LocalBounds, LocalKey, LocalRights, ReceiveTooShort, ReceiverNotReady};
        let culprit = Some(Work::Request(packet.ticket));
        let (at_requester, at_responder) = match refusal {
            Refusal::Injected(status) => return self.from.fail_at(status, culprit),
            Refusal::Receive(violation) => {
                self.to.blame(violation);
                (Status::RemoteOperation, Status::LocalProtection)
            }
            Refusal::Request(violation) => {
                self.from.blame(violation);
                match violation {
                    LocalKey | LocalBounds | LocalRights => {
                        return self.from.fail_at(Status::LocalProtection, culprit);
                    }
                    Violation::RequestTooLong => {
                        return self.from.fail_at(Status::LocalLength, culprit);
                    }
                    ReceiverNotReady if !self.from.iwarp => {
                        return self.from.fail_at(Status::ReceiverNotReady, culprit);
                    }
                    ReceiveTooShort => (Status::RemoteInvalidRequest, Status::LocalLength),
                    _ => (Status::RemoteAccess, Status::Flushed),
                }
            }
        };
        self.to.fail_at(at_responder, (at_responder != Status::Flushed).then_some(Work::Receive));
        if !self.from.iwarp {
            self.from.fail_at(at_requester, culprit);
        } else if !packet.request.operation.fetches() {
            // The sender sees success, and later the dropped connection.
            self.executed(packet);
        }
    }
}
