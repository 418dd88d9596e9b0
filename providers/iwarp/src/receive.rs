//! From bytes to placed payloads, completions and owed responses.

use core::sync::atomic::{Ordering, fence};
use core::{mem, slice};

use immring_core::provider::{Access, Event, Remote};
use immring_core::{Role, racy};

use crate::connection::Connection;
use crate::failure::{Breach, Failure};
use crate::io::{Closed, Io, Span, Stream};
use crate::keys::{Memory, Place};
use crate::queues::{Operation, Response, Slot, step};
use crate::wire::{CRC_BYTES, Head, LENGTH_BYTES, Message, Segment, extend_crc, frame_len, take};

/// A payload this long is worth a read of its own, straight into its place.
const LARGE: u16 = 8192;
/// How much is read blind while payloads are large: enough to reach the next one's header.
const LOOKAHEAD: usize = 2048;
/// A peer that writes as fast as this end reads must not keep one call going for ever.
const MAX_READS: usize = 16;

/// How far the incoming stream has got.
#[derive(Debug)]
pub(crate) struct Inbound {
    /// The present frame's. After a breach it is the offender's.
    pub(crate) head: Head,
    /// What is still to come of that frame's payload.
    payload: Place,
    /// What the end of the payload completes.
    ending: Ending,
    /// What is still to come of its padding and CRC.
    trailer: usize,
    /// A segment without payload waits for those. Otherwise a response could reach the peer before
    /// it has finished sending the request.
    bare: Option<Segment>,
    /// Messages received whole, on each untagged queue.
    numbers: [u32; 4],
    /// The bytes of the present SEND, and of the present READ response, in earlier frames.
    send_offset: u32,
    response_offset: u32,
    /// The bytes of a frame that wait for its CRC.
    staged: usize,
    /// Roughly the bytes of small frames since the last large one.
    since_large: usize,
}

#[derive(Clone, Copy, Debug)]
enum Ending {
    Nothing,
    Receive(Event),
    Request,
}

impl Inbound {
    pub(crate) const NEW: Self = Self {
        head: Head::EMPTY,
        payload: Place::NOWHERE,
        ending: Ending::Nothing,
        trailer: 0,
        bare: None,
        numbers: [0; 4],
        send_offset: 0,
        response_offset: 0,
        staged: 0,
        since_large: 0,
    };
}

impl<S: AsRef<[Slot]> + AsMut<[Slot]>> Connection<S> {
    /// Reads until the stream is empty, and returns whether it got that far.
    pub(crate) fn receive(&mut self, io: &mut Io<'_>) -> bool {
        for _ in 0..MAX_READS {
            if self.has_ended() {
                return true;
            }
            match self.read_once(io) {
                Ok(true) => {}
                Ok(false) => return true,
                Err(failure) => self.fail(failure),
            }
        }
        false
    }

    /// Returns whether the stream filled all the room that it was offered.
    fn read_once(&mut self, io: &mut Io<'_>) -> Result<bool, Failure> {
        // With CRCs no payload is ever pending, since whole frames are placed at once.
        let pending = self.inbound.payload;
        let direct = Span { start: pending.locate(io.memory)?, len: pending.len as usize };
        let expects_large = self.inbound.since_large < LOOKAHEAD && !self.terms().crc;
        let len = if expects_large { io.scratch.len().min(LOOKAHEAD) } else { io.scratch.len() };
        let blind = Span { start: io.scratch.as_mut_ptr().cast(), len };
        let spans: &[Span] = if direct.len > 0 { &[direct, blind] } else { &[blind] };
        // SAFETY: the spans are scratch space, and memory that `io` holds open for writing.
        let read = unsafe { io.stream.read(spans) }.map_err(|Closed| Failure::Closed)?;
        let placed = read.min(direct.len);
        if placed > 0 {
            self.placed(placed);
        }
        // SAFETY: the stream has filled this much of the scratch space.
        let mut bytes = unsafe { slice::from_raw_parts(blind.start, read - placed) };
        if self.terms.is_none() {
            self.terms = self.opening.collect(&mut bytes, || !io.stream.staging().is_empty())?;
            self.may_speak = self.terms.is_some() && self.role == Role::Connector;
        }
        if self.terms().crc {
            self.stage(bytes, io.stream, io.memory)?;
        } else {
            self.consume(bytes, io.memory)?;
        }
        Ok(read == direct.len + blind.len)
    }

    /// Holds each frame back until its CRC has been checked. A damaged header could otherwise
    /// overwrite what was delivered before, or set a marker that the application is polling.
    fn stage(
        &mut self,
        mut bytes: &[u8],
        stream: &mut dyn Stream,
        memory: &dyn Memory,
    ) -> Result<(), Failure> {
        let staging = stream.staging();
        while !bytes.is_empty() {
            let staged = self.inbound.staged;
            let len = match staging.first_chunk() {
                Some(&len) if staged >= LENGTH_BYTES => frame_len(u16::from_be_bytes(len)),
                _ => LENGTH_BYTES,
            };
            let frame = staging.get_mut(..len).ok_or(Breach::FrameLength)?;
            let taken = take(&mut bytes, len.saturating_sub(staged));
            let room = frame.get_mut(staged..staged + taken.len()).ok_or(Breach::FrameLength)?;
            room.copy_from_slice(taken);
            self.inbound.staged += taken.len();
            if self.inbound.staged == len
                && let Some((covered, crc)) = frame.split_last_chunk::<CRC_BYTES>()
            {
                if extend_crc(0, covered) != u32::from_le_bytes(*crc) {
                    return Err(Breach::Crc.into());
                }
                self.inbound.staged = 0;
                self.consume(frame, memory)?;
            }
        }
        Ok(())
    }

    fn consume(&mut self, mut bytes: &[u8], memory: &dyn Memory) -> Result<(), Failure> {
        while !bytes.is_empty() {
            let inbound = &mut self.inbound;
            if inbound.payload.len > 0 {
                let to = inbound.payload.locate(memory)?;
                let part = take(&mut bytes, inbound.payload.len as usize);
                // SAFETY: `locate` has opened at least this many bytes for writing.
                unsafe { racy::copy(part.as_ptr(), to, part.len()) };
                self.placed(part.len());
            } else if inbound.trailer > 0 {
                inbound.trailer -= take(&mut bytes, inbound.trailer).len();
                if inbound.trailer == 0 {
                    inbound.bare.take().map_or(Ok(()), |segment| self.begin(segment, memory))?;
                    self.inbound.head.clear();
                }
            } else if let Some(segment) = inbound.head.collect(&mut bytes)? {
                inbound.trailer = inbound.head.trailer_len();
                match segment.payload {
                    0 => inbound.bare = Some(segment),
                    _ => self.begin(segment, memory)?,
                }
            }
        }
        Ok(())
    }

    fn placed(&mut self, bytes: usize) {
        self.inbound.payload = self.inbound.payload.skip(bytes as u32);
        if self.inbound.payload.len > 0 {
            return;
        }
        // Whoever sees a later WRITE, such as a marker, must see this one too.
        fence(Ordering::Release);
        match self.inbound.ending {
            Ending::Nothing => {}
            Ending::Receive(event) => self.queues.fill_receive(event),
            Ending::Request => self.queues.answer(self.sent.requests),
        }
    }

    fn begin(&mut self, segment: Segment, memory: &dyn Memory) -> Result<(), Failure> {
        let is_first = !mem::replace(&mut self.may_speak, true);
        self.check_sequence(&segment)?;
        let is_ready_signal = is_first
            && self.terms().ready_by_send
            && matches!(segment, Segment { message: Message::Send, payload: 0, last: true, .. });
        let (payload, ending) = if is_ready_signal {
            (Place::NOWHERE, Ending::Nothing)
        } else {
            self.execute(segment, memory)?
        };
        payload.locate(memory)?;
        let inbound = &mut self.inbound;
        (inbound.payload, inbound.ending) = (payload, ending);
        inbound.since_large = match segment.payload {
            LARGE.. => 0,
            small => LOOKAHEAD.min(inbound.since_large + frame_len(small)),
        };
        if payload.len == 0 {
            self.placed(0);
        }
        Ok(())
    }

    fn check_sequence(&mut self, segment: &Segment) -> Result<(), Breach> {
        // A Terminate is believed as it comes, and not answered with another.
        if let Message::Terminate(_) = segment.message {
            return Ok(());
        }
        let inbound = &mut self.inbound;
        let Some(queue) = segment.message.queue() else { return Ok(()) };
        let received = inbound.numbers.get_mut(queue).ok_or(Breach::Queue)?;
        if segment.number != received.wrapping_add(1) {
            return Err(Breach::MessageNumber);
        }
        let expected = if queue == 0 { inbound.send_offset } else { 0 };
        if segment.offset != expected || (expected > 0 && !matches!(segment.message, Message::Send))
        {
            return Err(Breach::Offset);
        }
        if segment.last {
            step(received);
        }
        Ok(())
    }

    /// Does what needs no payload. Returns where the payload goes, and what its end completes.
    fn execute(
        &mut self,
        Segment { message, offset, payload, last, .. }: Segment,
        memory: &dyn Memory,
    ) -> Result<(Place, Ending), Failure> {
        let len = u32::from(payload);
        let ending = match message {
            Message::Write(to) => {
                return Ok((Place::remote(to, len, Access::REMOTE_WRITE), Ending::Nothing));
            }
            Message::Send => return Ok(self.place_send(offset, len, last)?),
            Message::ReadResponse(to) => return Ok(self.place_response(to, len, last)?),
            Message::Immediate(imm) => {
                self.queues.receive().ok_or(Breach::NoReceive)?;
                Ending::Receive(Event::Immediate(imm))
            }
            Message::ReadRequest { sink, len, source } => {
                Place::remote(source, len, Access::REMOTE_READ).locate(memory)?;
                self.queues.owe(self.sent.responses, || Response::Read { sink, len, source })?;
                Ending::Nothing
            }
            Message::AtomicRequest { id, at, operation } => {
                let word = Place::remote(at, 8, Access::REMOTE_ATOMIC).locate(memory)?;
                if !word.addr().is_multiple_of(8) {
                    return Err(Breach::Misaligned.into());
                }
                self.queues.owe(self.sent.responses, || {
                    // SAFETY: the word is aligned, and `locate` has opened it for writing.
                    Response::Atomic { id, earlier: unsafe { operation.apply(word.cast()) } }
                })?;
                Ending::Nothing
            }
            Message::AtomicResponse { id, earlier } => {
                let (_, request) = (self.queues.oldest(self.sent.requests))
                    .filter(|(number, it)| {
                        *number == id && matches!(it.operation, Operation::Atomic(_))
                    })
                    .ok_or(Breach::Response)?;
                let into = Place { len: 8, ..Place::local(request.local, Access::LOCAL_WRITE) };
                // SAFETY: `locate` has opened 8 bytes for writing.
                unsafe { racy::copy(earlier.to_ne_bytes().as_ptr(), into.locate(memory)?, 8) };
                Ending::Request
            }
            Message::Terminate(reason) => return Err(Failure::Terminated(reason)),
        };
        Ok((Place::NOWHERE, ending))
    }

    fn place_send(&mut self, offset: u32, len: u32, last: bool) -> Result<(Place, Ending), Breach> {
        let into = self.queues.receive().ok_or(Breach::NoReceive)?;
        let end = offset.checked_add(len).filter(|&end| end <= into.len).ok_or(Breach::TooLong)?;
        self.inbound.send_offset = if last { 0 } else { end };
        let place = Place { len, ..Place::local(into, Access::LOCAL_WRITE).skip(offset) };
        Ok((place, if last { Ending::Receive(Event::Received(end)) } else { Ending::Nothing }))
    }

    /// A response can land only where its request said, so that memory needs no remote right.
    fn place_response(
        &mut self,
        to: Remote,
        len: u32,
        last: bool,
    ) -> Result<(Place, Ending), Breach> {
        let (_, request) = (self.queues.oldest(self.sent.requests))
            .filter(|(_, request)| matches!(request.operation, Operation::Read))
            .ok_or(Breach::Response)?;
        let offset = self.inbound.response_offset;
        let rest = Place::local(request.local, Access::LOCAL_WRITE).skip(offset);
        let is_in_place = len == 0 || (to.key, to.addr) == (rest.key, rest.addr);
        if !is_in_place || len > rest.len || (last && len < rest.len) {
            return Err(Breach::Response);
        }
        self.inbound.response_offset = if last { 0 } else { offset + len };
        Ok((Place { len, ..rest }, if last { Ending::Request } else { Ending::Nothing }))
    }
}
