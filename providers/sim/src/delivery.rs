//! Carrying requests to the peer, and executing them there.

use heapless::Deque;
use immring_core::provider::{Access, Atomic, Capabilities, Event, Flags, Remote, Status, Ticket};
use immring_core::racy;

use crate::dice::Dice;
use crate::endpoint::{Endpoint, State};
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
        if self.buffers(&request)
            && let Ok(source) = self.source(request.data)
        {
            let wire = &mut self.from.wire;
            let (at, len) = (wire.socket_used, request.data.len());
            let room = &mut wire.socket[at as usize..][..len as usize];
            // SAFETY: `source` has checked that `len` bytes are readable.
            unsafe { racy::copy(source, room.as_mut_ptr(), room.len()) };
            wire.socket_used += len;
            request.data = Data::Buffered { at, len };
            self.from.sends.executed(ticket);
        }
        let wire = &mut self.from.wire;
        wire.unanswered += usize::from(request.operation.fetches());
        let packet = Packet { request, ticket, placement: Placement::default(), placed: false };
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
        let index = if self.options.reorder_writes { self.pick_write() } else { 0 };
        let Some(&(mut packet)) = self.from.wire.packets.get(index) else { return };
        let payload = match self.check(&packet.request) {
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
            if overlaps || (packet.placed && candidates > 0) || self.check(&packet.request).is_err()
            {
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
        match packet.request.operation {
            Operation::Send => self.to.consume_receive(Event::Received(packet.request.data.len())),
            Operation::Write(_, Some(imm)) => self.to.consume_receive(Event::Immediate(imm)),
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
        let payload = match self.check(&packet.request) {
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
            self.from.fail_now(Status::RetriesExhausted);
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
        })
    }

    /// Runs at every step, so that memory is never touched once it has been deregistered.
    fn check(&self, request: &Request) -> Result<Payload, Refusal> {
        if let Some(status) = request.doom {
            return Err(Refusal::Injected(status));
        }
        let len = request.data.len();
        let receive = || self.to.receives.front().ok_or(Violation::ReceiverNotReady);
        let fetch = |at: Remote, needs| -> Result<_, Violation> {
            let Data::Registered(into) = request.data else { return Err(Violation::LocalKey) };
            let into = self.from.memory.local(into, Access::LOCAL_WRITE)?;
            Ok((self.to.memory.remote(at, len, needs)?.cast_const(), into))
        };
        let (from, to) = match request.operation {
            Operation::Write(to, imm) => {
                let source = self.source(request.data)?;
                if imm.is_some() {
                    receive()?;
                }
                (source, self.to.memory.remote(to, len, Access::REMOTE_WRITE)?)
            }
            Operation::Send => {
                let (source, into) = (self.source(request.data)?, *receive()?);
                if len > into.len {
                    return Err(Violation::ReceiveTooShort.into());
                }
                (source, self.to.memory.local(into, Access::LOCAL_WRITE).map_err(Refusal::Receive)?)
            }
            Operation::Read(at) => fetch(at, Access::REMOTE_READ)?,
            Operation::Atomic(at, _) => fetch(at, Access::REMOTE_ATOMIC)?,
        };
        let ascending = matches!(request.operation, Operation::Write(..))
            && self.to.limits.capabilities.contains(Capabilities::IN_ORDER_PLACEMENT);
        Ok(Payload { from, to, len, ascending })
    }

    fn refuse(&mut self, packet: &Packet, refusal: Refusal) {
        use Violation::{LocalBounds, LocalKey, LocalRights, ReceiveTooShort, ReceiverNotReady};
        let (at_requester, at_responder) = match refusal {
            Refusal::Injected(status) => return self.from.fail(status),
            Refusal::Receive(violation) => {
                self.to.blame(violation);
                (Status::RemoteOperation, Status::LocalProtection)
            }
            Refusal::Request(violation) => {
                self.from.blame(violation);
                match violation {
                    LocalKey | LocalBounds | LocalRights => {
                        return self.from.fail(Status::LocalProtection);
                    }
                    ReceiverNotReady if !self.from.iwarp => {
                        return self.from.fail(Status::ReceiverNotReady);
                    }
                    ReceiveTooShort => (Status::RemoteInvalidRequest, Status::LocalLength),
                    _ => (Status::RemoteAccess, Status::Flushed),
                }
            }
        };
        self.to.fail(at_responder);
        if !self.from.iwarp {
            self.from.fail(at_requester);
        } else if !packet.request.operation.fetches() {
            // The sender sees success, and later the dropped connection.
            self.executed(packet);
        }
    }
}
