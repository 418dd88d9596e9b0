//! The send side of a queue pair: issues WQEs, retries them and completes them in order.

use crate::cqe::Kind;
use crate::dma::Span;
use crate::nic::Shared;
use crate::packet::{Answer, MAX_PAYLOAD, Part, Request, Response, Tag};
use crate::wqe::{Opcode, Segment, Wqe, require};
use crate::{Host, Qp, State, Violation, access, syndrome};

/// Bytes of a READ that may be called for and not yet have arrived.
const READ_WINDOW: u32 = 8 * MAX_PAYLOAD as u32;
const RETRY_FOR_EVER: u8 = 7;

/// Block counters, in ring order: `freed`, `oldest`, `accepted`, `next`, `posted`.
#[derive(Debug, Default)]
pub(crate) struct Requester {
    /// The driver has been told, by a completion, that slots before this are free.
    freed: u16,
    /// The first WQE that is not finished.
    oldest: u16,
    /// The first WQE that the responder has not accepted.
    accepted: u16,
    /// The WQE to issue, and how much of its payload has gone.
    next: u16,
    next_offset: u32,
    /// The doorbell record, as last read.
    pub(crate) posted: u16,
    /// Message numbers of `accepted` and `next`.
    accepted_sequence: u32,
    next_sequence: u32,
    attempt: u32,
    /// The end of the last READ or atomic issued, until it finishes.
    reads_end: Option<u16>,
    /// Progress of the oldest WQE's returned data.
    called_for: u32,
    arrived: u32,
    short_result: Option<[u8; 64]>,
    /// A WQE that fails once those before it have finished.
    failure: Option<(u16, u8)>,
    pub(crate) injected: Option<u8>,
    retries: u8,
    rnr_retries: u8,
    /// Set after a setback: when to go on.
    resume_at: Option<u64>,
}

impl Requester {
    pub(crate) fn after_reset(&self) -> Self {
        Self { attempt: self.attempt.wrapping_add(1), ..Self::default() }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.oldest == self.posted
    }

    /// Whether it waits for the responder.
    pub(crate) fn in_flight(&self) -> bool {
        self.next != self.oldest || self.next_offset > 0
    }
}

impl Qp {
    /// Reads the doorbell record.
    pub(crate) fn notice_sends(&mut self, host: &mut dyn Host) {
        let (record, state) = (self.send_record(), self.state());
        let sq = &mut self.requester;
        if record == sq.posted {
            return;
        }
        let (held, known) = (record.wrapping_sub(sq.freed), sq.posted.wrapping_sub(sq.freed));
        sq.posted = record;
        let violation = if held < known || u32::from(held) > self.config.send_blocks {
            Violation::SendQueueOverrun
        } else if matches!(state, State::Init | State::ReadyToReceive) {
            Violation::SendBeforeReady
        } else {
            return;
        };
        host.violation(violation, self.number);
        // The ring cannot be trusted, so not even flush errors come from it.
        (sq.freed, sq.oldest) = (record, record);
        self.attributes.state = State::Error;
    }

    /// Whether it may issue requests in this step.
    pub(crate) fn resume(&mut self, host: &dyn Host) -> bool {
        let sq = &mut self.requester;
        sq.resume_at = sq.resume_at.filter(|&time| host.now().is_some_and(|now| now < time));
        sq.resume_at.is_none()
    }

    fn decode(&self, index: u16) -> Result<Wqe, Violation> {
        Wqe::decode(self.raw_wqe(index), self.requester.posted, self.number, &self.config)
    }

    fn end_of(&self, index: u16) -> u16 {
        index.wrapping_add(self.raw_wqe(index).blocks(self.requester.posted))
    }

    fn fail(&mut self, index: u16, syndrome: u8) {
        let sq = &mut self.requester;
        let distance = |index: u16| index.wrapping_sub(sq.oldest);
        if sq.failure.is_none_or(|(other, _)| distance(index) < distance(other)) {
            sq.failure = Some((index, syndrome));
        }
    }

    fn reject(&mut self, index: u16, violation: Violation, host: &mut dyn Host) {
        use Violation::*;
        host.violation(violation, self.number);
        let syndrome = match violation {
            UnknownKey | WrongProtectionDomain | AccessDenied | OutOfBounds => {
                syndrome::LOCAL_PROTECTION
            }
            WrongLength | EmptySegment => syndrome::LOCAL_LENGTH,
            _ => syndrome::LOCAL_QP_OPERATION,
        };
        self.fail(index, syndrome);
    }

    /// Finishes what it can, and returns the next packet to send, if any.
    pub(crate) fn next_request(
        &mut self,
        shared: &mut Shared<'_>,
        host: &mut dyn Host,
    ) -> Option<(Request, Span)> {
        loop {
            self.retire(shared, host);
            let sq = &self.requester;
            if self.state() != State::ReadyToSend || sq.resume_at.is_some() {
                return None;
            }
            if sq.next == sq.posted || self.failed_by(sq.next) {
                return self.fetch();
            }
            match self.issue(shared) {
                Ok(Issue::Packet(request, payload)) => return Some((request, payload)),
                Ok(Issue::Wait) => return self.fetch(),
                Ok(Issue::Settled) => {}
                Err(violation) => self.reject(self.requester.next, violation, host),
            }
        }
    }

    fn issue(&mut self, shared: &Shared<'_>) -> Result<Issue, Violation> {
        let (index, offset) = (self.requester.next, self.requester.next_offset);
        let wqe = self.decode(index)?;
        let end = self.end_of(index);
        if offset == 0 {
            let sq = &mut self.requester;
            if let Some(syndrome) = sq.injected.take() {
                self.fail(index, syndrome);
                return Ok(Issue::Settled);
            }
            let stays_here = wqe.opcode == Opcode::Nop || self.dry_run;
            let goes_alone = stays_here || wqe.opcode.is_atomic();
            let awaits_reads = wqe.fenced() || !shared.options.overtake_reads;
            if (goes_alone && sq.in_flight()) || (awaits_reads && sq.reads_end.is_some()) {
                return Ok(Issue::Wait);
            }
            if stays_here {
                (sq.next, sq.accepted, sq.arrived) = (end, end, wqe.remote.len);
                return Ok(Issue::Settled);
            }
            self.check_local_memory(&wqe, shared)?;
        }

        let pd = self.config.pd;
        let mut payload = Span::EMPTY;
        if !wqe.opcode.returns_data() {
            payload = wqe.piece(offset, |r| shared.keys.translate(r, pd, access::LOCAL_READ))?;
            payload = payload.part(0, payload.len().min(MAX_PAYLOAD));
        }
        let part = match wqe.datagram {
            // A key with its top bit set stands for the queue pair's own.
            Some((_, qkey)) if qkey >> 31 == 1 => Part::Datagram(self.attributes.qkey),
            Some((_, qkey)) => Part::Datagram(qkey),
            None => Part::Message(self.requester.next_sequence),
        };
        let request = self.request(&wqe, part, offset);

        let sq = &mut self.requester;
        sq.next_offset += payload.len() as u32;
        if wqe.opcode.returns_data() {
            sq.reads_end = Some(end);
        } else if sq.next_offset < wqe.remote.len {
            return Ok(Issue::Packet(request, payload));
        }
        (sq.next, sq.next_offset) = (end, 0);
        sq.next_sequence = sq.next_sequence.wrapping_add(1);
        if wqe.datagram.is_some() {
            sq.accepted = end;
        }
        Ok(Issue::Packet(request, payload))
    }

    fn check_local_memory(&self, wqe: &Wqe, shared: &Shared<'_>) -> Result<(), Violation> {
        let mut needs = access::LOCAL_READ;
        if wqe.opcode.returns_data() {
            require(self.attributes.max_rd_atomic > 0, Violation::ReadsNotNegotiated)?;
            needs = access::LOCAL_WRITE;
        }
        wqe.segments().try_for_each(|segment| match segment {
            Segment::Pointer(range) => {
                shared.keys.translate(range, self.config.pd, needs).map(drop)
            }
            Segment::Inline { .. } => Ok(()),
        })
    }

    fn request(&self, wqe: &Wqe, part: Part, offset: u32) -> Request {
        let index = wqe.raw.index;
        Request {
            to: wqe.datagram.map_or(self.attributes.peer, |(qpn, _)| qpn),
            from: self.number,
            tag: Tag { attempt: self.requester.attempt, index, next_index: self.end_of(index) },
            path: self.attributes.path,
            first_psn: self.attributes.send_psn,
            part,
            offset,
            opcode: wqe.opcode,
            solicited: wqe.solicited(),
            immediate: wqe.immediate,
            remote: wqe.remote,
            operands: wqe.operands,
        }
    }

    /// Calls for more of the oldest READ's data.
    ///
    /// This comes last, so that whatever is allowed to overtake the READ does.
    fn fetch(&mut self) -> Option<(Request, Span)> {
        let sq = &self.requester;
        if sq.oldest == sq.accepted || sq.called_for - sq.arrived >= READ_WINDOW {
            return None;
        }
        let offset = sq.called_for;
        let wqe = self.decode(sq.oldest).ok().filter(|wqe| offset < wqe.remote.len)?;
        self.requester.called_for = wqe.remote.len.min(offset + MAX_PAYLOAD as u32);
        Some((self.request(&wqe, Part::Fetch, offset), Span::EMPTY))
    }

    pub(crate) fn absorb(
        &mut self,
        response: &Response,
        payload: &[u8],
        shared: &mut Shared<'_>,
        host: &mut dyn Host,
    ) {
        let Response { tag, answer, .. } = *response;
        let sq = &self.requester;
        if tag.attempt != sq.attempt || self.state() != State::ReadyToSend || !sq.in_flight() {
            return;
        }
        let stored = match answer {
            Answer::Data => self.store_result(payload, shared),
            Answer::Original(value) => self.store_result(&value.to_ne_bytes(), shared),
            _ => Ok(()),
        };
        match (stored, answer) {
            (Err(violation), _) => self.reject(tag.index, violation, host),
            (_, Answer::Data) => {}
            (_, Answer::Done | Answer::Original(_)) => {
                let sq = &mut self.requester;
                sq.accepted = tag.next_index;
                sq.accepted_sequence = sq.accepted_sequence.wrapping_add(1);
                (sq.retries, sq.rnr_retries) = (0, 0);
            }
            (_, Answer::Refused(syndrome)) => self.fail(tag.index, syndrome),
            (_, Answer::NotReady(timer)) => self.retry_not_ready(timer, shared, host),
            // After a refusal the responder drops what follows; that is no second failure.
            (_, Answer::Dropped) if self.failed_by(tag.index) => {}
            (_, Answer::Dropped) => self.retry_unanswered(host),
        }
        self.retire(shared, host);
    }

    fn failed_by(&self, index: u16) -> bool {
        let sq = &self.requester;
        let distance = |index: u16| index.wrapping_sub(sq.oldest);
        sq.failure.is_some_and(|(failed, _)| distance(failed) <= distance(index))
    }

    fn store_result(&mut self, mut bytes: &[u8], shared: &Shared<'_>) -> Result<(), Violation> {
        let wqe = self.decode(self.requester.oldest)?;
        let (config, sq) = (&self.config, &mut self.requester);
        let fits = wqe.remote.len <= shared.scatter_limit(config.send_cq);
        if config.scatter_results && wqe.signalled() && fits {
            sq.short_result.insert([0; 64])[..bytes.len()].copy_from_slice(bytes);
            sq.arrived = wqe.remote.len;
            return Ok(());
        }
        while !bytes.is_empty() {
            let translate = |range| shared.keys.translate(range, config.pd, access::LOCAL_WRITE);
            let piece = wqe.piece(sq.arrived, translate)?;
            require(piece.len() > 0, Violation::WrongLength)?;
            let (now, later) = bytes.split_at(piece.len().min(bytes.len()));
            shared.place(piece, 0, now);
            sq.arrived += now.len() as u32;
            bytes = later;
        }
        Ok(())
    }

    fn retry_not_ready(&mut self, timer: u8, shared: &mut Shared<'_>, host: &mut dyn Host) {
        shared.counters.rnr_naks += 1;
        let (sq, limit) = (&mut self.requester, self.attributes.rnr_retry);
        if limit != RETRY_FOR_EVER && sq.rnr_retries >= limit {
            host.violation(Violation::MissingReceive, self.number);
            return self.fail(self.requester.accepted, syndrome::RNR_RETRIES_EXHAUSTED);
        }
        sq.rnr_retries = sq.rnr_retries.saturating_add(1);
        self.start_over(rnr_delay(timer), host);
    }

    pub(crate) fn retry_unanswered(&mut self, host: &dyn Host) {
        let (sq, timeout) = (&mut self.requester, self.attributes.timeout);
        if timeout != 0 && sq.retries >= self.attributes.retry_count {
            return self.fail(self.requester.oldest, syndrome::RETRIES_EXHAUSTED);
        }
        sq.retries = sq.retries.saturating_add(1);
        self.start_over(4096 << if timeout == 0 { 14 } else { timeout & 31 }, host);
    }

    /// Goes back to the first WQE that was not accepted, after `delay` nanoseconds.
    fn start_over(&mut self, delay: u64, host: &dyn Host) {
        let sq = &mut self.requester;
        sq.attempt = sq.attempt.wrapping_add(1);
        (sq.next, sq.next_offset, sq.next_sequence) = (sq.accepted, 0, sq.accepted_sequence);
        sq.called_for = sq.arrived;
        // Accepted WQEs linger only behind an unfinished READ.
        sq.reads_end = (sq.oldest != sq.accepted).then_some(sq.accepted);
        sq.resume_at = Some(host.now().unwrap_or(0) + delay);
    }

    fn retire(&mut self, shared: &mut Shared<'_>, host: &mut dyn Host) {
        while self.state() == State::ReadyToSend {
            let (sq, index) = (&self.requester, self.requester.oldest);
            if let Some((_, syndrome)) = sq.failure.filter(|&(failed, _)| failed == index) {
                self.complete_in_error(syndrome, shared, host);
                self.attributes.state = State::Error;
            } else if index == sq.accepted {
                return;
            } else {
                match self.decode(index) {
                    Ok(wqe) if wqe.opcode.returns_data() && sq.arrived < wqe.remote.len => return,
                    Ok(wqe) => self.complete(&wqe, shared, host),
                    // The driver has overwritten a WQE that it did not own.
                    Err(violation) => self.reject(index, violation, host),
                }
            }
        }
    }

    fn complete(&mut self, wqe: &Wqe, shared: &mut Shared<'_>, host: &mut dyn Host) {
        let (end, len) = (self.end_of(wqe.raw.index), wqe.remote.len);
        shared.counters.requests += 1;
        shared.counters.bytes += u64::from(len);
        if wqe.signalled() {
            let mut cqe = self.cqe(Kind::Requester, wqe.raw.index).send_opcode(wqe.opcode as u8);
            if wqe.opcode.returns_data() {
                cqe = cqe.byte_count(len);
            }
            if let Some(result) = self.requester.short_result.take() {
                cqe = cqe.scatter(&result, len as usize);
            }
            shared.complete(self.config.send_cq, &cqe, host);
            self.requester.freed = end;
        }
        let sq = &mut self.requester;
        (sq.oldest, sq.called_for, sq.arrived) = (end, 0, 0);
        sq.reads_end = sq.reads_end.filter(|&reads_end| reads_end != end);
    }

    fn complete_in_error(&mut self, syndrome: u8, shared: &mut Shared<'_>, host: &mut dyn Host) {
        let index = self.requester.oldest;
        let (opcode, end) = (self.raw_wqe(index).opcode(), self.end_of(index));
        let cqe = self.cqe(Kind::RequesterError, index).send_opcode(opcode).syndrome(syndrome);
        shared.complete(self.config.send_cq, &cqe, host);
        (self.requester.oldest, self.requester.freed) = (end, end);
    }

    pub(crate) fn flush_sends(&mut self, shared: &mut Shared<'_>, host: &mut dyn Host) {
        while !self.requester.is_idle() {
            self.complete_in_error(syndrome::FLUSHED, shared, host);
        }
    }
}

enum Issue {
    Packet(Request, Span),
    /// The WQE needs no packet.
    Settled,
    /// The WQE must wait for earlier ones.
    Wait,
}

/// Decodes `min_rnr_timer` to nanoseconds: 10 µs, 20, 30, 40, 60, 80, 120 and so on; 0 is longest.
fn rnr_delay(timer: u8) -> u64 {
    match timer & 31 {
        0 => 10_000 << 16,
        1 => 10_000,
        even if even % 2 == 0 => 10_000 << (even / 2),
        odd => 15_000 << (odd / 2),
    }
}
