//! From requests and owed responses to bytes.
//!
//! Nothing is buffered between calls. A [`Cursor`] says how far the stream has got, and the frames
//! from there on follow from it and the queues. So a write lays them out ahead of the cursor, and
//! then moves the cursor by what the stream took.

use immring_core::provider::{Access, Flags, Remote};

use crate::batch::Batch;
use crate::connection::Connection;
use crate::failure::Failure;
use crate::io::{Closed, Io, Span};
use crate::keys::{Memory, Place};
use crate::queues::{Operation, Request, Response, Slot, step};
use crate::wire::{
    CRC_BYTES, Head, Message, Segment, TAGGED_HEADER, UNTAGGED_HEADER, extend_crc, take,
};

/// A payload up to this long is cheaper to copy than to pass as a span of its own.
const MAX_COPIED: usize = 1024;
/// A peer that reads as fast as this end writes must not keep one call going for ever.
const MAX_WRITES: usize = 16;

/// Where a message comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origin {
    Request,
    /// The second message of a WRITE with an immediate.
    Immediate,
    Response,
    Heartbeat,
    Terminate,
}

/// How far the outgoing stream has got.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    /// Requests sent whole.
    pub(crate) requests: u32,
    /// Responses sent whole.
    pub(crate) responses: u32,
    /// Messages sent whole, on each untagged queue.
    numbers: [u32; 4],
    /// The message that has begun, or must come next.
    current: Option<Origin>,
    /// Its payload bytes in whole frames.
    offset: u32,
    /// The bytes sent of the frame after those, and their CRC.
    partial: usize,
    crc: u32,
    /// Requests and responses take turns, so that neither starves.
    is_requests_turn: bool,
    pub(crate) owes_heartbeat: bool,
    has_terminated: bool,
}

struct Frame {
    origin: Origin,
    segment: Segment,
    head: Head,
    /// The message's payload, from this frame's to the end.
    payload: Place,
}

impl Frame {
    fn len(&self) -> usize {
        self.head.as_bytes().len() + usize::from(self.segment.payload) + self.head.trailer_len()
    }
}

impl Cursor {
    fn pass(&mut self, frame: &Frame, has_immediate: bool) {
        (self.partial, self.crc) = (0, 0);
        if !frame.segment.last {
            self.current = Some(frame.origin);
            self.offset += u32::from(frame.segment.payload);
            return;
        }
        (self.current, self.offset) = (None, 0);
        let queue = frame.segment.message.queue();
        if let Some(number) = queue.and_then(|queue| self.numbers.get_mut(queue)) {
            step(number);
        }
        self.is_requests_turn = frame.origin == Origin::Response;
        match frame.origin {
            Origin::Request if has_immediate => self.current = Some(Origin::Immediate),
            Origin::Request | Origin::Immediate => step(&mut self.requests),
            Origin::Response => step(&mut self.responses),
            Origin::Heartbeat => self.owes_heartbeat = false,
            Origin::Terminate => self.has_terminated = true,
        }
    }

    /// The READs and atomics sent, which have a queue to themselves.
    fn questions(&self) -> u32 {
        self.numbers[1]
    }
}

impl<S: AsRef<[Slot]> + AsMut<[Slot]>> Connection<S> {
    /// Whether bytes are waiting for room in the stream. Call [`serve`](Self::serve) when it has
    /// some.
    pub fn has_output(&self) -> bool {
        self.can_write && (!self.opening.unsent().is_empty() || self.origin(&self.sent).is_some())
    }

    /// Writes until the stream is full or nothing is left.
    pub(crate) fn transmit(&mut self, io: &mut Io<'_>) {
        for _ in 0..MAX_WRITES {
            if !self.has_output() {
                break;
            }
            match self.write_once(io) {
                Ok(true) => {}
                Ok(false) => break,
                // Reading goes on: the peer's last bytes may say why.
                Err(Closed) => self.can_write = false,
            }
        }
        if self.failure.is_some() && !self.has_output() {
            self.shut_down(io);
        }
    }

    pub(crate) fn shut_down(&mut self, io: &mut Io<'_>) {
        if core::mem::take(&mut self.can_write) {
            io.stream.shut_down();
        }
    }

    /// Returns whether the stream took all that it was offered.
    fn write_once(&mut self, io: &mut Io<'_>) -> Result<bool, Closed> {
        let mut batch = Batch::new(io.scratch);
        let is_opening = !self.opening.unsent().is_empty();
        let mut ahead = (self.sent, 0);
        if is_opening {
            batch.copy(self.opening.unsent());
        } else if let Err(failure) = self.lay_out(&mut batch, &mut ahead, io.memory) {
            self.abandon_message(failure, io);
            return Ok(true);
        }
        // SAFETY: the spans are scratch space, and memory that `io` still holds open.
        let written = unsafe { io.stream.write(batch.spans()) }?;
        if is_opening {
            self.opening.sent(written);
        } else if written == ahead.1 {
            self.sent = ahead.0;
            self.queues.finish(self.sent.requests);
        } else {
            self.advance(written, batch.gathered());
        }
        Ok(written == batch.len())
    }

    /// Moves `cursor` past the frames that fit whole, and counts their bytes. Fails only for the
    /// first frame. A later one fails when it has become the first.
    fn lay_out(
        &self,
        batch: &mut Batch<'_>,
        (cursor, whole): &mut (Cursor, usize),
        memory: &dyn Memory,
    ) -> Result<(), Failure> {
        while let Some(frame) = self.frame(cursor) {
            match self.check(&frame, memory) {
                // SAFETY: `check` has located the payload.
                Ok(payload) if unsafe { self.append(batch, cursor, &frame, payload) } => {
                    self.pass(cursor, &frame);
                    *whole = batch.len();
                }
                Err(failure) if batch.len() == 0 => return Err(failure),
                _ => break,
            }
        }
        Ok(())
    }

    fn check(&self, frame: &Frame, memory: &dyn Memory) -> Result<*mut u8, Failure> {
        if frame.segment.message.queue() == Some(1) && self.terms().read_depth == 0 {
            return Err(Failure::NoReads);
        }
        frame.payload.locate(memory)
    }

    /// Adds what is unsent of `frame`, and returns whether all of it fitted.
    ///
    /// # Safety
    ///
    /// The frame's payload can be read at `payload`.
    unsafe fn append(
        &self,
        batch: &mut Batch<'_>,
        cursor: &Cursor,
        frame: &Frame,
        payload: *mut u8,
    ) -> bool {
        let (has_crc, start) = (self.terms().crc, batch.gathered().len());
        let mut sent = cursor.partial;
        let mut skip = |len: usize| {
            let skipped = sent.min(len);
            sent -= skipped;
            skipped
        };
        let copy_unsent = |batch: &mut Batch<'_>, mut bytes: &[u8], skipped| {
            take(&mut bytes, skipped);
            batch.copy(bytes)
        };
        let head = frame.head.as_bytes();
        if !copy_unsent(batch, head, skip(head.len())) {
            return false;
        }
        let len = usize::from(frame.segment.payload);
        let skipped = skip(len);
        let span = Span { start: payload.wrapping_add(skipped), len: len - skipped };
        // A CRC must be of the very bytes that are sent, and the application may be changing them.
        let fits = if has_crc || span.len <= MAX_COPIED {
            // SAFETY: passed on to the caller.
            unsafe { batch.copy_span(span) }
        } else {
            batch.refer(span)
        };
        let padding = [0; 3].get(..frame.head.trailer_len() - CRC_BYTES).unwrap_or_default();
        if !fits || !copy_unsent(batch, padding, skip(padding.len())) {
            return false;
        }
        let covered = batch.gathered().get(start..).unwrap_or_default();
        let crc = if has_crc { extend_crc(cursor.crc, covered) } else { 0 };
        copy_unsent(batch, &crc.to_le_bytes(), skip(CRC_BYTES))
    }

    /// Moves the cursor by `written` bytes of a batch. With CRCs, `gathered` is the whole batch.
    fn advance(&mut self, mut written: usize, mut gathered: &[u8]) {
        let mut cursor = self.sent;
        while written > 0
            && let Some(frame) = self.frame(&cursor)
        {
            let unsent = frame.len() - cursor.partial;
            if written < unsent {
                if self.terms().crc {
                    let covered = written.min(unsent.saturating_sub(CRC_BYTES));
                    cursor.crc = extend_crc(cursor.crc, take(&mut gathered, covered));
                }
                cursor.current = Some(frame.origin);
                cursor.partial += written;
                break;
            }
            take(&mut gathered, unsent);
            written -= unsent;
            self.pass(&mut cursor, &frame);
        }
        self.sent = cursor;
        self.queues.finish(cursor.requests);
    }

    /// The next frame's memory has gone. Half a frame can be neither finished nor followed.
    fn abandon_message(&mut self, failure: Failure, io: &mut Io<'_>) {
        if self.failure.is_none() {
            self.inbound.head.clear();
            self.fail(failure);
        }
        if self.sent.partial > 0 {
            self.shut_down(io);
        }
        self.sent.current = Some(Origin::Terminate);
        self.sent.offset = 0;
    }

    fn pass(&self, cursor: &mut Cursor, frame: &Frame) {
        let operation = self.queues.request(cursor.requests).map(|request| request.operation);
        cursor.pass(frame, matches!(operation, Some(Operation::Write(Some(_)))));
    }

    /// Whose frame is next.
    fn origin(&self, cursor: &Cursor) -> Option<Origin> {
        let owes_response = self.queues.response(cursor.responses).is_some();
        if let Some(failure) = self.failure {
            // What the peer asked for before its mistake is still answered.
            return match cursor.current {
                _ if failure.terminate().is_none() || cursor.has_terminated => None,
                current if cursor.partial > 0 => current,
                None | Some(Origin::Response) if owes_response => Some(Origin::Response),
                _ => Some(Origin::Terminate),
            };
        }
        if cursor.current.is_some() || !self.may_speak {
            return cursor.current;
        }
        let can_request =
            self.queues.request(cursor.requests).is_some_and(|it| self.may_start(it, cursor));
        if can_request && (cursor.is_requests_turn || !owes_response) {
            Some(Origin::Request)
        } else if owes_response {
            Some(Origin::Response)
        } else {
            cursor.owes_heartbeat.then_some(Origin::Heartbeat)
        }
    }

    fn may_start(&self, request: &Request, cursor: &Cursor) -> bool {
        let unanswered = cursor.questions().wrapping_sub(self.queues.answered);
        unanswered == 0
            || !(request.flags.contains(Flags::FENCE)
                || (request.has_response() && unanswered >= self.terms().read_depth))
    }

    fn frame(&self, cursor: &Cursor) -> Option<Frame> {
        let origin = self.origin(cursor)?;
        let (message, payload) = self.message(origin, cursor)?;
        let offset = if origin == Origin::Terminate { 0 } else { cursor.offset };
        let payload = payload.skip(offset);
        let (header, number) = match message.queue() {
            Some(queue) => (UNTAGGED_HEADER, cursor.numbers.get(queue)?.wrapping_add(1)),
            None => (TAGGED_HEADER, 0),
        };
        let len = payload.len.min(u32::from(self.max_segment) - header as u32);
        let segment =
            Segment { message, number, offset, payload: len as u16, last: len == payload.len };
        Some(Frame { origin, segment, head: Head::encode(&segment, &self.inbound.head), payload })
    }

    fn message(&self, origin: Origin, cursor: &Cursor) -> Option<(Message, Place)> {
        let bare = |message| (message, Place::NOWHERE);
        Some(match origin {
            Origin::Request | Origin::Immediate => {
                let Request { operation, local, remote, .. } =
                    *self.queues.request(cursor.requests)?;
                let source = Place::local(local, Access::empty());
                match operation {
                    Operation::Write(Some(imm)) if origin == Origin::Immediate => {
                        bare(Message::Immediate(imm))
                    }
                    Operation::Write(_) => (Message::Write(remote), source),
                    Operation::Send => (Message::Send, source),
                    Operation::Read => bare(Message::ReadRequest {
                        sink: Remote { addr: local.addr, key: local.key },
                        len: local.len,
                        source: remote,
                    }),
                    Operation::Atomic(operation) => bare(Message::AtomicRequest {
                        id: cursor.requests,
                        at: remote,
                        operation: operation.into(),
                    }),
                }
            }
            Origin::Response => match self.queues.response(cursor.responses)? {
                Response::Read { sink, len, source } => {
                    (Message::ReadResponse(sink), Place::remote(source, len, Access::REMOTE_READ))
                }
                Response::Atomic { id, earlier } => bare(Message::AtomicResponse { id, earlier }),
            },
            // A NIC may treat STag 0 specially, even for no bytes.
            Origin::Heartbeat => bare(Message::Write(Remote { addr: 0, key: 1 })),
            Origin::Terminate => bare(Message::Terminate(self.failure?.terminate()?)),
        })
    }
}
