//! Completes WQEs, in order.

use crate::cqe::Kind;
use crate::nic::Shared;
use crate::wqe::Wqe;
use crate::{Host, Qp, State, syndrome};

impl Qp {
    pub(super) fn retire(&mut self, shared: &mut Shared<'_>, host: &mut dyn Host) {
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
