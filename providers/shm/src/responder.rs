//! Checking the peer's requests, and carrying them out on this end's memory.

use immring_core::provider::{Access, Local, Status};
use immring_core::racy;

use crate::GARBLED;
use crate::keys::{self, Keys};
use crate::lane::{Consumer, Header, Producer};
use crate::segment::Segment;

/// What must happen before the port can report its oldest notice.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Condition {
    /// The request lane reaches this position.
    Behind(u32),
    /// A long SEND fills this much more of its receive.
    Landing(Local),
}

#[derive(Debug)]
pub(crate) struct Responder {
    pub(crate) requests: Consumer,
    pub(crate) answers: Producer,
    /// How much of the oldest request, if it is a READ, has been answered.
    answered: u32,
    pub(crate) condition: Option<Condition>,
}

impl Responder {
    pub(crate) fn new(own: &Segment) -> Self {
        // Nothing is answered before `connect`.
        let (requests, answers) = (Consumer(own.requests()), Producer(own.answers()));
        Self { requests, answers, answered: 0, condition: None }
    }

    pub(crate) fn connect(&mut self, peer: &Segment) {
        self.answers = Producer(peer.answers());
    }

    /// Whether the port is waiting for a condition that is not met yet.
    pub(crate) fn holds_notice(&self) -> bool {
        self.condition.is_some_and(|condition| match condition {
            Condition::Behind(position) => self.requests.is_pending(position),
            Condition::Landing(rest) => rest.len > 0,
        })
    }

    /// Carries out requests in order, until one has to wait.
    pub(crate) fn respond(&mut self, keys: &impl Keys) -> Result<(), Status> {
        self.requests.refresh()?;
        self.answers.refresh()?;
        while let Some((header, payload)) = self.requests.peek()?
            && self.carry_out(&header, payload, keys)?
        {
            self.requests.pop(&header);
        }
        Ok(())
    }

    /// Returns whether the frame is done with. `header` and `payload` came from the lane.
    fn carry_out(
        &mut self,
        header: &Header,
        payload: *const u8,
        keys: &impl Keys,
    ) -> Result<bool, Status> {
        let len = header.payload;
        match (header.kind, &mut self.condition) {
            (Header::WRITE, _) if len <= header.len => {
                // SAFETY: the payload is in the lane, and no longer than the span.
                unsafe { keys::place(keys, payload, (header.span(), Access::REMOTE_WRITE), len) }?;
                Ok(true)
            }
            (Header::SEND, Some(Condition::Landing(rest))) if rest.len > 0 => {
                if len > rest.len {
                    return Err(GARBLED);
                }
                // SAFETY: as above.
                unsafe { keys::place(keys, payload, (*rest, Access::LOCAL_WRITE), len) }?;
                *rest = keys::skip(*rest, len);
                Ok(true)
            }
            // Only the port knows the receive, and it has yet to come to this one's notice.
            (Header::SEND, _) => Ok(false),
            (Header::READ, _) => self.read(header.span(), keys),
            (Header::FETCH_ADD | Header::COMPARE_SWAP, _) if header.len == WORD => {
                self.atomic(header, keys)
            }
            _ => Err(GARBLED),
        }
    }

    fn read(&mut self, span: Local, keys: &impl Keys) -> Result<bool, Status> {
        while self.answered < span.len {
            let rest = keys::skip(span, self.answered);
            // SAFETY: the lane lends room for no more than it was offered.
            let fill = |to, len| unsafe { keys::fetch(keys, (rest, Access::REMOTE_READ), to, len) };
            let Some(len) = self.answers.push(answer(rest.len), fill)? else { return Ok(false) };
            self.answered += len;
        }
        self.answered = 0;
        Ok(true)
    }

    /// The word is changed only once there is room for the answer.
    fn atomic(&mut self, header: &Header, keys: &impl Keys) -> Result<bool, Status> {
        let change = |word: u64| match header.kind {
            Header::FETCH_ADD => Some(word.wrapping_add(header.operand)),
            _ => (word == header.expected).then_some(header.operand),
        };
        let apply = |at: *mut u8| {
            // SAFETY: `Keys` vouches for the word, which is aligned.
            at.addr().is_multiple_of(WORD as usize).then(|| unsafe { update(at.cast(), change) })
        };
        let fill = |to, _| {
            let earlier = keys.access(header.span(), Access::REMOTE_ATOMIC, apply).flatten();
            let earlier = earlier.ok_or(Status::LocalAccess)?.to_ne_bytes();
            // SAFETY: so short a payload goes in one piece.
            unsafe { racy::copy(earlier.as_ptr(), to, earlier.len()) };
            Ok(())
        };
        Ok(self.answers.push(answer(WORD), fill)?.is_some())
    }
}

const WORD: u32 = 8;

fn answer(payload: u32) -> Header {
    Header { kind: Header::ANSWER, payload, ..Header::default() }
}

/// Returns the word's earlier value. Without 64-bit atomics, that is atomic only among the
/// engines that one thread runs.
///
/// # Safety
///
/// The word is aligned, and valid for reads and writes.
unsafe fn update(word: *mut u64, change: impl Fn(u64) -> Option<u64>) -> u64 {
    cfg_select! {
        target_has_atomic = "64" => {
            use core::sync::atomic::{AtomicU64, Ordering::SeqCst};
            // SAFETY: passed on to the caller.
            let word = unsafe { AtomicU64::from_ptr(word) };
            word.try_update(SeqCst, SeqCst, change).unwrap_or_else(|unchanged| unchanged)
        }
        _ => {
            // SAFETY: passed on to the caller.
            let earlier = unsafe { word.read_volatile() };
            if let Some(new) = change(earlier) {
                // SAFETY: as above.
                unsafe { word.write_volatile(new) };
            }
            earlier
        }
    }
}
