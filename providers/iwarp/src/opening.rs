//! MPA's request and reply, which come before any frame.

#![forbid(unsafe_code)]

use core::ops::Range;

use immring_core::Role;

use crate::failure::Mismatch;
use crate::queues::READ_DEPTH;
use crate::wire::take;

const REQUEST_KEY: &[u8; 16] = b"MPA ID Req Frame";
const REPLY_KEY: &[u8; 16] = b"MPA ID Rep Frame";
/// The key, the flags and revision, and the length of the private data.
const HEADER: usize = 20;
/// With the two READ depths, which start the private data.
const ENHANCED_HEADER: usize = 24;
/// With as much private data as this end sends or looks at.
const KEPT: usize = ENHANCED_HEADER + 8;
const MAX_PRIVATE_DATA: usize = 512;

const MARKERS: u8 = 0x80;
const CRC: u8 = 0x40;
const REJECTED: u8 = 0x20;
const ENHANCED: u8 = 0x10;

/// The bits of a READ depth. All of them mean that it is not stated.
const DEPTH: u16 = 0x3fff;
// Beside the inbound depth:
const PEER_TO_PEER: u16 = 0x8000;
const READY_BY_SEND: u16 = 0x4000;
// Beside the outbound depth:
const READY_BY_WRITE: u16 = 0x8000;
const READY_BY_READ: u16 = 0x4000;

/// What the request and the reply settle.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Terms {
    pub(crate) crc: bool,
    /// How many READs and atomics the peer takes at once.
    pub(crate) read_depth: u32,
    /// Whether the peer's first message is an empty SEND that takes no receive.
    pub(crate) ready_by_send: bool,
    pub(crate) private_data: Option<[u8; 8]>,
}

/// A request or a reply.
#[derive(Clone, Copy, Debug)]
struct Offer {
    flags: u8,
    revision: u8,
    inbound: u16,
    outbound: u16,
}

#[derive(Debug)]
pub(crate) struct Opening {
    role: Role,
    wants_crc: bool,
    private_data: Option<[u8; 8]>,
    ours: [u8; KEPT],
    unsent: Range<usize>,
    /// The rest of the private data is counted and dropped.
    theirs: [u8; KEPT],
    received: usize,
}

impl Opening {
    pub(crate) fn new(role: Role, wants_crc: bool, private_data: Option<[u8; 8]>) -> Self {
        let (ours, theirs) = ([0; KEPT], [0; KEPT]);
        let mut opening =
            Self { role, wants_crc, private_data, ours, unsent: 0..0, theirs, received: 0 };
        if role == Role::Connector {
            let flags = ENHANCED | if wants_crc { CRC } else { 0 };
            let depth = READ_DEPTH as u16;
            opening.say(REQUEST_KEY, Offer { flags, revision: 2, inbound: depth, outbound: depth });
        }
        opening
    }

    pub(crate) fn unsent(&self) -> &[u8] {
        self.ours.get(self.unsent.clone()).unwrap_or_default()
    }

    pub(crate) fn sent(&mut self, bytes: usize) {
        self.unsent.start += bytes;
    }

    /// Takes the peer's request or reply from the front of `bytes`, and returns the terms once it
    /// is all here.
    pub(crate) fn collect(
        &mut self,
        bytes: &mut &[u8],
        can_check_crc: impl FnOnce() -> bool,
    ) -> Result<Option<Terms>, Mismatch> {
        let key = if self.role == Role::Connector { REPLY_KEY } else { REQUEST_KEY };
        let has_header = self.fill(HEADER, bytes);
        // A stranger may be waiting for an answer to fewer bytes than a header has.
        if !self.theirs.iter().zip(key).take(self.received).all(|(found, key)| found == key) {
            return Err(Mismatch::Stranger);
        }
        if !has_header {
            return Ok(None);
        }
        let [flags, revision] = self.word(16).to_be_bytes();
        let flags = if revision == 2 { flags } else { flags & !ENHANCED };
        let header = if flags & ENHANCED != 0 { ENHANCED_HEADER } else { HEADER };
        let len = HEADER + usize::from(self.word(18));
        if !(header..=HEADER + MAX_PRIVATE_DATA).contains(&len) {
            return Err(Mismatch::PrivateData);
        }
        if !self.fill(len, bytes) {
            return Ok(None);
        }
        let [inbound, outbound] =
            if header > HEADER { [self.word(20), self.word(22)] } else { [DEPTH; 2] };
        let private_data =
            self.theirs.get(header..len.min(KEPT)).and_then(<[u8]>::first_chunk).copied();
        let terms = self.settle(Offer { flags, revision, inbound, outbound }, can_check_crc)?;
        Ok(Some(Terms { private_data, ..terms }))
    }

    fn settle(
        &mut self,
        theirs: Offer,
        can_check_crc: impl FnOnce() -> bool,
    ) -> Result<Terms, Mismatch> {
        let crc = self.wants_crc || theirs.flags & CRC != 0;
        let verdict = if self.role == Role::Connector && theirs.flags & REJECTED != 0 {
            Err(Mismatch::Rejected)
        } else if !matches!(theirs.revision, 1 | 2) {
            Err(Mismatch::Revision(theirs.revision))
        } else if theirs.flags & MARKERS != 0 {
            Err(Mismatch::Markers)
        } else if crc && !can_check_crc() {
            Err(Mismatch::Crc)
        } else {
            Ok(())
        };
        let read_depth = match theirs.inbound & DEPTH {
            DEPTH => 1,
            depth => READ_DEPTH.min(depth.into()),
        };
        let mut terms = Terms { crc, read_depth, ..Terms::default() };
        if self.role == Role::Acceptor {
            self.reply(theirs, &mut terms, verdict.is_ok());
        }
        verdict?;
        let too_deep = (READ_DEPTH as u16 + 1..DEPTH).contains(&(theirs.outbound & DEPTH));
        if self.role == Role::Connector && too_deep {
            return Err(Mismatch::ReadDepth);
        }
        Ok(terms)
    }

    fn reply(&mut self, request: Offer, terms: &mut Terms, accepted: bool) {
        let mut reply = Offer {
            flags: request.flags & ENHANCED
                | if terms.crc { CRC } else { 0 }
                | if accepted { 0 } else { REJECTED },
            revision: request.revision.clamp(1, 2),
            inbound: (request.outbound & DEPTH).min(READ_DEPTH as u16),
            outbound: terms.read_depth as u16,
        };
        if request.inbound & PEER_TO_PEER != 0 {
            // The peer opens with an empty message, of one kind that both ends name.
            reply.inbound |= PEER_TO_PEER;
            if request.outbound & (READY_BY_WRITE | READY_BY_READ) == READY_BY_READ {
                reply.outbound |= READY_BY_READ;
            } else if request.outbound & READY_BY_WRITE == 0 && request.inbound & READY_BY_SEND != 0
            {
                reply.inbound |= READY_BY_SEND;
                terms.ready_by_send = true;
            } else {
                reply.outbound |= READY_BY_WRITE;
            }
        }
        self.say(REPLY_KEY, reply);
    }

    fn say(&mut self, key: &[u8; 16], offer: Offer) {
        let depths = [offer.inbound, offer.outbound].map(u16::to_be_bytes);
        let depths = if offer.flags & ENHANCED != 0 { depths.as_flattened() } else { &[] };
        let private_data = self.private_data.as_slice().as_flattened();
        let len = depths.len() + private_data.len();
        let parts = [key, &[offer.flags, offer.revision, 0, len as u8][..], depths, private_data];
        self.ours.iter_mut().zip(parts.into_iter().flatten()).for_each(|(to, from)| *to = *from);
        self.unsent = 0..HEADER + len;
    }

    fn word(&self, at: usize) -> u16 {
        self.theirs.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |it| u16::from_be_bytes(*it))
    }

    /// Returns whether `len` bytes have now arrived.
    fn fill(&mut self, len: usize, bytes: &mut &[u8]) -> bool {
        let taken = take(bytes, len.saturating_sub(self.received));
        self.theirs.iter_mut().skip(self.received).zip(taken).for_each(|(to, from)| *to = *from);
        self.received += taken.len();
        self.received >= len
    }
}
