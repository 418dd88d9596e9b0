//! The receiving side of a queue pair: checks and executes a peer's requests.

use crate::cqe::Kind;
use crate::dma::Span;
use crate::nic::Shared;
use crate::packet::{Answer, MAX_PAYLOAD, Part, Request};
use crate::receive::Receive;
use crate::wqe::{Opcode, require};
use crate::{Event, Host, MemoryRegion, Qp, State, Transport, Violation, access, syndrome};

/// A datagram lands after room for a global route header.
const ROUTE_HEADER: u32 = 40;

#[derive(Debug, Default)]
pub(crate) struct Responder {
    /// The message, and the offset in it, that must come next.
    sequence: u32,
    offset: u32,
    /// The sender of the datagram that is arriving.
    sender: u32,
    receive: Option<Receive>,
    short_message: Option<[u8; 64]>,
    pub(crate) injected: Option<u8>,
    reported_last_receive: bool,
}

/// Why a request fails.
enum Failure {
    NoReceive,
    /// The request itself is at fault.
    Request(Violation),
    /// The receive that it claimed is at fault.
    Receive(Violation),
    Injected(u8),
}

impl Qp {
    /// Executes one packet. Only the last packet of a message is answered, unless one fails.
    pub(crate) fn respond(
        &mut self,
        request: &Request,
        payload: &[u8],
        shared: &mut Shared<'_>,
        host: &mut dyn Host,
    ) -> Option<(Answer, Span)> {
        let is_unordered = request.opcode == Opcode::Write && {
            let relaxed = |it: &MemoryRegion| it.access & access::RELAXED_ORDERING != 0;
            shared.options.adaptive_routing
                || shared.keys.get(request.remote.key).is_some_and(relaxed)
        };
        if !is_unordered {
            shared.land_writes();
        }
        let outcome = match self.admits(request) {
            Ok(true) if request.part == Part::Fetch => match self.target(request, shared) {
                Ok(source) => {
                    let offset = request.offset as usize;
                    let len = MAX_PAYLOAD.min(source.len() - offset);
                    return Some((Answer::Data, source.part(offset, len)));
                }
                Err(violation) => Err(Failure::Request(violation)),
            },
            Ok(true) => self.execute(request, payload, is_unordered, shared, host),
            Ok(false) => Ok(Some(Answer::Dropped)),
            Err(violation) => {
                host.violation(violation, self.number);
                Ok(Some(Answer::Dropped))
            }
        };
        let answer = outcome.unwrap_or_else(|failure| Some(self.refuse(failure, shared, host)));
        answer.map(|answer| (answer, Span::EMPTY))
    }

    fn admits(&self, request: &Request) -> Result<bool, Violation> {
        let (ours, rq) = (&self.attributes, &self.responder);
        let ready = matches!(ours.state, State::ReadyToReceive | State::ReadyToSend);
        let reliable = self.config.transport == Transport::Reliable;
        let from_peer = reliable && request.from == ours.peer;
        match request.part {
            Part::Datagram(qkey) => {
                let continues = (request.from, request.offset) == (rq.sender, rq.offset);
                Ok(ready && !reliable && qkey == ours.qkey && (request.offset == 0 || continues))
            }
            // The READ was accepted before whatever failed later.
            Part::Fetch => Ok(from_peer && (ready || ours.state == State::Error)),
            Part::Message(_) if !(ready && from_peer) => Ok(false),
            Part::Message(sequence) => {
                let (here, there) = (ours.path, request.path);
                let mirrored = match (here.gids, there.gids) {
                    (Some((own, peer)), Some(theirs)) => theirs == (peer, own),
                    _ => true,
                };
                require(mirrored && here.roce_v2 == there.roce_v2, Violation::WrongPath)?;
                // One partition, and a full member of it at either end.
                let keys = here.pkey | there.pkey;
                let meet = (here.pkey ^ there.pkey) << 1 == 0 && (keys == 0 || keys >> 15 == 1);
                require(meet, Violation::WrongPath)?;
                require(here.mtu == there.mtu, Violation::WrongMtu)?;
                require(request.first_psn == ours.receive_psn, Violation::WrongPsn)?;
                Ok((sequence, request.offset) == (rq.sequence, rq.offset))
            }
        }
    }

    /// The memory that a one-sided request names.
    fn target(&self, request: &Request, shared: &Shared<'_>) -> Result<Span, Violation> {
        let needs = match request.opcode {
            Opcode::Read => access::REMOTE_READ,
            Opcode::CompareSwap | Opcode::FetchAdd => access::REMOTE_ATOMIC,
            _ => access::REMOTE_WRITE,
        };
        require(self.attributes.access & needs != 0, Violation::OperationDisabled)?;
        let aligned = !request.opcode.is_atomic() || request.remote.address.is_multiple_of(8);
        require(aligned, Violation::MisalignedAtomic)?;
        let is_checked = request.opcode == Opcode::Read && shared.options.check_empty_reads;
        if request.remote.len == 0 && !is_checked {
            // InfiniBand checks no key for an empty transfer.
            return Ok(Span::EMPTY);
        }
        shared.keys.translate(request.remote, self.config.pd, needs)
    }

    fn execute(
        &mut self,
        request: &Request,
        payload: &[u8],
        is_unordered: bool,
        shared: &mut Shared<'_>,
        host: &mut dyn Host,
    ) -> Result<Option<Answer>, Failure> {
        let mut answer = Answer::Done;
        if request.opcode.is_send() {
            let receive = self.claim_receive(shared, host)?;
            self.deliver(receive, request, payload, shared).map_err(Failure::Receive)?;
        } else {
            let target = self.target(request, shared).map_err(Failure::Request)?;
            if request.opcode == Opcode::WriteWithImmediate {
                self.claim_receive(shared, host)?;
            }
            if request.opcode.is_atomic() {
                answer = Answer::Original(apply_atomic(request, target));
            } else if is_unordered && request.offset as usize + payload.len() == target.len() {
                shared.place_unordered(target, request.offset as usize, payload);
            } else {
                shared.place(target, request.offset as usize, payload);
            }
        }

        let rq = &mut self.responder;
        (rq.sender, rq.offset) = (request.from, request.offset + payload.len() as u32);
        if !request.opcode.returns_data() && rq.offset < request.remote.len {
            return Ok(None);
        }
        (rq.sequence, rq.offset) = (rq.sequence.wrapping_add(1), 0);
        if let Some(receive) = rq.receive.take() {
            self.complete_receive(receive, request, shared, host);
        }
        Ok(Some(answer))
    }

    fn take_receive(&mut self, shared: &mut Shared<'_>, host: &mut dyn Host) -> Option<Receive> {
        let queue = match self.config.srq {
            Some(number) => &mut shared.srqs.get_mut(number)?.0,
            None => &mut self.receives,
        };
        queue.take().inspect_err(|&violation| host.violation(violation, self.number)).ok()?
    }

    fn claim_receive(
        &mut self,
        shared: &mut Shared<'_>,
        host: &mut dyn Host,
    ) -> Result<Receive, Failure> {
        if self.responder.receive.is_none() {
            self.responder.receive = self.take_receive(shared, host);
        }
        let receive = self.responder.receive.ok_or(Failure::NoReceive)?;
        self.responder.injected.take().map_or(Ok(receive), |code| Err(Failure::Injected(code)))
    }

    fn headroom(&self) -> u32 {
        if self.config.transport == Transport::Datagram { ROUTE_HEADER } else { 0 }
    }

    /// Places a piece of a SEND.
    fn deliver(
        &mut self,
        receive: Receive,
        request: &Request,
        mut payload: &[u8],
        shared: &Shared<'_>,
    ) -> Result<(), Violation> {
        let len = request.remote.len;
        let fits = (1..=shared.scatter_limit(self.config.receive_cq)).contains(&len);
        if self.config.scatter_receives && fits {
            let message = self.responder.short_message.get_or_insert([0; 64]);
            message[request.offset as usize..][..payload.len()].copy_from_slice(payload);
            payload = &[];
        }
        // The list is checked for the whole message, even if the completion carries it.
        let mut missing = (len + self.headroom()) as usize;
        let mut skip = (request.offset + self.headroom()) as usize;
        let mut segments = receive.segments();
        while missing > 0 {
            let range = segments.next().ok_or(Violation::ReceiveTooShort)??;
            let buffer = shared.keys.translate(range, receive.pd, access::LOCAL_WRITE)?;
            let start = skip.min(buffer.len());
            let (now, later) = payload.split_at(payload.len().min(buffer.len() - start));
            shared.place(buffer, start, now);
            (payload, skip, missing) = (later, skip - start, missing.saturating_sub(buffer.len()));
        }
        Ok(())
    }

    fn complete_receive(
        &mut self,
        receive: Receive,
        request: &Request,
        shared: &mut Shared<'_>,
        host: &mut dyn Host,
    ) {
        let (kind, immediate) = match request.opcode {
            Opcode::WriteWithImmediate => (Kind::WriteWithImmediate, request.immediate),
            Opcode::SendWithImmediate => (Kind::SendWithImmediate, request.immediate),
            _ => (Kind::Send, [0; 4]),
        };
        let mut cqe = self
            .cqe(kind, receive.counter)
            .immediate(immediate)
            .byte_count(request.remote.len + self.headroom())
            .source(request.path.lid, request.from)
            .solicited(request.solicited);
        if let Some(message) = self.responder.short_message.take() {
            cqe = cqe.scatter(&message, request.remote.len as usize);
        }
        shared.counters.receives += 1;
        shared.complete(self.config.receive_cq, &cqe, host);
    }

    fn refuse(&mut self, failure: Failure, shared: &mut Shared<'_>, host: &mut dyn Host) -> Answer {
        use Violation::{MisalignedAtomic, OperationDisabled, ReceiveTooShort};
        if let Failure::Request(violation) | Failure::Receive(violation) = failure {
            host.violation(violation, self.number);
        }
        let (here, there) = match failure {
            Failure::NoReceive => return Answer::NotReady(self.attributes.min_rnr_timer),
            Failure::Request(OperationDisabled | MisalignedAtomic) => {
                host.event(Event::InvalidRequest(self.number));
                (syndrome::FLUSHED, syndrome::REMOTE_INVALID_REQUEST)
            }
            Failure::Request(_) => {
                host.event(Event::AccessError(self.number));
                (syndrome::FLUSHED, syndrome::REMOTE_ACCESS)
            }
            Failure::Receive(ReceiveTooShort) => {
                (syndrome::LOCAL_LENGTH, syndrome::REMOTE_INVALID_REQUEST)
            }
            Failure::Receive(_) => (syndrome::LOCAL_PROTECTION, syndrome::REMOTE_OPERATION),
            Failure::Injected(syndrome) => (syndrome, syndrome::REMOTE_OPERATION),
        };
        if let Some(receive) = self.responder.receive.take() {
            self.fail_receive(receive, here, shared, host);
        }
        self.attributes.state = State::Error;
        Answer::Refused(there)
    }

    fn fail_receive(
        &self,
        receive: Receive,
        code: u8,
        shared: &mut Shared<'_>,
        host: &mut dyn Host,
    ) {
        let cqe = self.cqe(Kind::ResponderError, receive.counter).syndrome(code);
        shared.complete(self.config.receive_cq, &cqe, host);
    }

    pub(crate) fn flush_receives(&mut self, shared: &mut Shared<'_>, host: &mut dyn Host) {
        let own_ring = self.config.srq.is_none();
        while let Some(receive) = (self.responder.receive.take())
            .or_else(|| own_ring.then(|| self.take_receive(shared, host))?)
        {
            self.fail_receive(receive, syndrome::FLUSHED, shared, host);
        }
        if !own_ring && !core::mem::replace(&mut self.responder.reported_last_receive, true) {
            host.event(Event::LastReceive(self.number));
        }
    }
}

/// Atomic with respect to this NIC only, and in the host's byte order, as `IBV_ATOMIC_HCA` says.
fn apply_atomic(request: &Request, target: Span) -> u64 {
    let original = u64::from_ne_bytes(target.read(0));
    let [operand, compare] = request.operands;
    if request.opcode == Opcode::FetchAdd {
        target.write(0, &original.wrapping_add(operand).to_ne_bytes());
    } else if original == compare {
        target.write(0, &operand.to_ne_bytes());
    }
    original
}
