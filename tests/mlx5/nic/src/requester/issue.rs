//! Turns WQEs into packets.

use crate::dma::Span;
use crate::nic::Shared;
use crate::packet::{MAX_PAYLOAD, Part, Request, Tag};
use crate::wqe::{Opcode, Segment, Wqe, require};
use crate::{Host, Qp, State, Violation, access};

/// Bytes of a READ that may be called for and not yet have arrived.
const READ_WINDOW: u32 = 8 * MAX_PAYLOAD as u32;

enum Issue {
    Packet(Request, Span),
    /// The WQE needs no packet.
    Settled,
    /// The WQE must wait for earlier ones.
    Wait,
}

impl Qp {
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
}
