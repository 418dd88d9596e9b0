//! Acts on the responder's answers: stores results and retries.

use crate::nic::Shared;
use crate::packet::{Answer, Response};
use crate::wqe::require;
use crate::{Host, Qp, State, Violation, access, syndrome};

const RETRY_FOR_EVER: u8 = 7;

impl Qp {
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
