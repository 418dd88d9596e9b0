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
    ours: [u8; ENHANCED_HEADER],
    unsent: Range<usize>,
    /// The rest of the private data is counted and dropped.
    theirs: [u8; ENHANCED_HEADER],
    received: usize,
}

impl Opening {
    pub(crate) fn new(role: Role, wants_crc: bool) -> Self {
        let blank = [0; ENHANCED_HEADER];
        let mut opening =
            Self { role, wants_crc, ours: blank, unsent: 0..0, theirs: blank, received: 0 };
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
        let [.., flags, revision, high, low, _, _, _, _] = self.theirs;
        let flags = if revision == 2 { flags } else { flags & !ENHANCED };
        let len = HEADER + usize::from(u16::from_be_bytes([high, low]));
        if len > HEADER + MAX_PRIVATE_DATA || (flags & ENHANCED != 0 && len < ENHANCED_HEADER) {
            return Err(Mismatch::PrivateData);
        }
        if !self.fill(len, bytes) {
            return Ok(None);
        }
        let [.., a, b, c, d] = self.theirs;
        let depths =
            if flags & ENHANCED != 0 { [[a, b], [c, d]] } else { [DEPTH.to_be_bytes(); 2] };
        let [inbound, outbound] = depths.map(u16::from_be_bytes);
        self.settle(Offer { flags, revision, inbound, outbound }, can_check_crc).map(Some)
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
        let mut terms = Terms { crc, read_depth, ready_by_send: false };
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
        let len = if offer.flags & ENHANCED != 0 { ENHANCED_HEADER } else { HEADER };
        let words = [
            [offer.flags, offer.revision],
            ((len - HEADER) as u16).to_be_bytes(),
            offer.inbound.to_be_bytes(),
            offer.outbound.to_be_bytes(),
        ];
        self.ours[..16].copy_from_slice(key);
        self.ours[16..].copy_from_slice(words.as_flattened());
        self.unsent = 0..len;
    }

    /// Returns whether `len` bytes have now arrived.
    fn fill(&mut self, len: usize, bytes: &mut &[u8]) -> bool {
        let taken = take(bytes, len.saturating_sub(self.received));
        self.theirs.iter_mut().skip(self.received).zip(taken).for_each(|(to, from)| *to = *from);
        self.received += taken.len();
        self.received >= len
    }
}
