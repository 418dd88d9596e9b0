//! Frames: MPA's length and trailer, around the headers of DDP and RDMAP.

#![forbid(unsafe_code)]

use crc::{CRC_32_ISCSI, Crc, Table};
use immring_core::provider::{Imm, Remote};

use crate::atomic::Masked;
use crate::failure::{Breach, Terminate};

/// The longest frame that a peer can send, with its length, padding and CRC.
pub const MAX_FRAME: usize = frame_len(u16::MAX);

/// The longest segment that RFC 5044 lets a sender use.
pub(crate) const MAX_SEGMENT: u16 = 64_768;
pub(crate) const CRC_BYTES: usize = 4;
pub(crate) const LENGTH_BYTES: usize = 2;
pub(crate) const TAGGED_HEADER: usize = 14;
pub(crate) const UNTAGGED_HEADER: usize = 18;
/// An atomic request, or a Terminate that quotes a READ request.
const MAX_HEAD: usize = 72;

const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;
const DDP_VERSION: u8 = 1;
const RDMAP_VERSION: u8 = 1;

const WRITE: u8 = 0;
const READ_REQUEST: u8 = 1;
const READ_RESPONSE: u8 = 2;
const SEND: u8 = 3;
const SOLICITED_SEND: u8 = 5;
const TERMINATE: u8 = 7;
const IMMEDIATE: u8 = 8;
const SOLICITED_IMMEDIATE: u8 = 9;
const ATOMIC_REQUEST: u8 = 10;
const ATOMIC_RESPONSE: u8 = 11;

const FETCH_ADD: u32 = 0;
const COMPARE_SWAP: u32 = 2;

/// The bytes of a whole frame whose segment has `segment` of them.
pub(crate) const fn frame_len(segment: u16) -> usize {
    (LENGTH_BYTES + segment as usize).next_multiple_of(4) + CRC_BYTES
}

/// Extends the CRC32C of some bytes, which is 0 for none, by `more`.
pub(crate) fn extend_crc(so_far: u32, more: &[u8]) -> u32 {
    // Each lane is 1 KiB of table.
    const LANES: usize = if cfg!(target_os = "none") { 1 } else { 16 };
    static CRC32C: Crc<u32, Table<LANES>> = Crc::<u32, Table<LANES>>::new(&CRC_32_ISCSI);
    let mut digest = CRC32C.digest_with_initial((!so_far).reverse_bits());
    digest.update(more);
    digest.finalize()
}

/// The kind of a message, with all of it that is not payload.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Message {
    Write(Remote),
    ReadResponse(Remote),
    Send,
    Immediate(Imm),
    ReadRequest { sink: Remote, len: u32, source: Remote },
    AtomicRequest { id: u32, at: Remote, operation: Masked },
    AtomicResponse { id: u32, earlier: u64 },
    Terminate(Terminate),
}

impl Message {
    /// The queue that numbers it, unless it is tagged.
    pub(crate) fn queue(&self) -> Option<usize> {
        match self {
            Self::Write(_) | Self::ReadResponse(_) => None,
            Self::Send | Self::Immediate(_) => Some(0),
            Self::ReadRequest { .. } | Self::AtomicRequest { .. } => Some(1),
            Self::Terminate(_) => Some(2),
            Self::AtomicResponse { .. } => Some(3),
        }
    }

    fn opcode(&self) -> u8 {
        match self {
            Self::Write(_) => WRITE,
            Self::ReadResponse(_) => READ_RESPONSE,
            Self::Send => SEND,
            Self::Immediate(_) => IMMEDIATE,
            Self::ReadRequest { .. } => READ_REQUEST,
            Self::AtomicRequest { .. } => ATOMIC_REQUEST,
            Self::AtomicResponse { .. } => ATOMIC_RESPONSE,
            Self::Terminate(_) => TERMINATE,
        }
    }
}

/// One segment of a message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub(crate) message: Message,
    /// The message's number in its queue, unless it is tagged.
    pub(crate) number: u32,
    /// Where the payload goes within the message, or past a tagged message's address.
    pub(crate) offset: u32,
    pub(crate) payload: u16,
    pub(crate) last: bool,
}

/// The bytes of a frame that come before its payload.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Head {
    bytes: [u8; MAX_HEAD],
    len: usize,
}

impl Head {
    pub(crate) const EMPTY: Self = Self { bytes: [0; MAX_HEAD], len: 0 };

    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }

    pub(crate) fn clear(&mut self) {
        self.len = 0;
    }

    /// The padding and CRC behind the payload.
    pub(crate) fn trailer_len(&self) -> usize {
        frame_len(self.segment_len()) - LENGTH_BYTES - usize::from(self.segment_len())
    }

    /// A Terminate quotes `offender`, as far as that has arrived.
    pub(crate) fn encode(segment: &Segment, offender: &Head) -> Self {
        let Segment { message, number, offset, payload, last } = *segment;
        let mut head = Self { len: LENGTH_BYTES, ..Self::EMPTY };
        let tagged = if message.queue().is_none() { TAGGED } else { 0 };
        let last = if last { LAST } else { 0 };
        head.put(&[tagged | last | DDP_VERSION, RDMAP_VERSION << 6 | message.opcode()]);
        if let Some(queue) = message.queue() {
            head.put([0, queue as u32, number, offset].map(u32::to_be_bytes).as_flattened());
        }
        match message {
            Message::Write(to) | Message::ReadResponse(to) => {
                head.put_remote(to.offset(offset.into()));
            }
            Message::Send => {}
            Message::Immediate(imm) => head.put([imm.to_wire(), [0; 4]].as_flattened()),
            Message::ReadRequest { sink, len, source } => {
                head.put_remote(sink);
                head.put(&len.to_be_bytes());
                head.put_remote(source);
            }
            Message::AtomicRequest { id, at, operation } => {
                let Masked { swaps, value, mask, expected, expected_mask } = operation;
                let code = if swaps { COMPARE_SWAP } else { FETCH_ADD };
                head.put([code, id].map(u32::to_be_bytes).as_flattened());
                head.put_remote(at);
                let words = [value, mask, expected, expected_mask];
                head.put(words.map(u64::to_be_bytes).as_flattened());
            }
            Message::AtomicResponse { id, earlier } => {
                head.put(&id.to_be_bytes());
                head.put(&earlier.to_be_bytes());
            }
            Message::Terminate(Terminate { layer, kind, code }) => {
                let (flags, quote) = offender.quote();
                head.put(&[layer << 4 | kind, code, flags, 0]);
                head.put(quote);
            }
        }
        let len = (head.len - LENGTH_BYTES) as u16 + payload;
        [head.bytes[0], head.bytes[1]] = len.to_be_bytes();
        head
    }

    /// Takes the bytes that belong to this head from the front of `bytes`, and returns the
    /// segment once they are all here.
    pub(crate) fn collect(&mut self, bytes: &mut &[u8]) -> Result<Option<Segment>, Breach> {
        // The length and the two control bytes decide how much follows.
        if !self.fill(LENGTH_BYTES + 2, bytes) {
            return Ok(None);
        }
        let headers = self.ddp_len() + self.rdmap_len();
        let payload = self.segment_len().checked_sub(headers as u16).ok_or(Breach::FrameLength)?;
        if !self.fill(LENGTH_BYTES + headers, bytes) {
            return Ok(None);
        }
        self.decode(payload).map(Some)
    }

    fn decode(&self, payload: u16) -> Result<Segment, Breach> {
        let (tagged, last) = (self.is_tagged(), self.bytes[2] & LAST != 0);
        if self.bytes[2] & 3 != DDP_VERSION {
            return Err(Breach::DdpVersion { tagged });
        }
        if self.bytes[3] >> 6 != RDMAP_VERSION {
            return Err(Breach::RdmapVersion);
        }
        let message = self.message().ok_or(Breach::Opcode)?;
        let Some(queue) = message.queue() else {
            return Ok(Segment { message, number: 0, offset: 0, payload, last });
        };
        if self.u32_at(8) != queue as u32 {
            return Err(Breach::Queue);
        }
        if !matches!(message, Message::Send | Message::Terminate(_)) && (payload > 0 || !last) {
            return Err(Breach::FrameLength);
        }
        Ok(Segment { message, number: self.u32_at(12), offset: self.u32_at(16), payload, last })
    }

    fn message(&self) -> Option<Message> {
        Some(match (self.is_tagged(), self.opcode()) {
            (true, WRITE) => Message::Write(self.remote_at(4)),
            (true, READ_RESPONSE) => Message::ReadResponse(self.remote_at(4)),
            (false, SEND | SOLICITED_SEND) => Message::Send,
            (false, IMMEDIATE | SOLICITED_IMMEDIATE) => {
                Message::Immediate(Imm::new(self.u32_at(20)))
            }
            (false, READ_REQUEST) => Message::ReadRequest {
                sink: self.remote_at(20),
                len: self.u32_at(32),
                source: self.remote_at(36),
            },
            (false, ATOMIC_REQUEST) => {
                let swaps = match self.u32_at(20) & 0xf {
                    FETCH_ADD => false,
                    COMPARE_SWAP => true,
                    _ => return None,
                };
                let [value, mask, expected, expected_mask] =
                    [40, 48, 56, 64].map(|at| self.u64_at(at));
                let operation = Masked { swaps, value, mask, expected, expected_mask };
                Message::AtomicRequest { id: self.u32_at(24), at: self.remote_at(28), operation }
            }
            (false, ATOMIC_RESPONSE) => {
                Message::AtomicResponse { id: self.u32_at(20), earlier: self.u64_at(24) }
            }
            (false, TERMINATE) => Message::Terminate(Terminate {
                layer: self.bytes[20] >> 4,
                kind: self.bytes[20] & 0xf,
                code: self.bytes[21],
            }),
            _ => return None,
        })
    }

    /// The headers that a Terminate repeats, and its flags for them.
    fn quote(&self) -> (u8, &[u8]) {
        const LENGTH_AND_DDP: u8 = 0xc0;
        const READ_HEADER: u8 = 0x20;
        let (flags, len) = if !self.is_tagged() && self.opcode() == READ_REQUEST {
            (LENGTH_AND_DDP | READ_HEADER, self.ddp_len() + self.rdmap_len())
        } else {
            (LENGTH_AND_DDP, self.ddp_len())
        };
        self.as_bytes().get(..LENGTH_BYTES + len).map_or((0, &[]), |quote| (flags, quote))
    }

    fn segment_len(&self) -> u16 {
        u16::from_be_bytes([self.bytes[0], self.bytes[1]])
    }

    fn is_tagged(&self) -> bool {
        self.bytes[2] & TAGGED != 0
    }

    fn opcode(&self) -> u8 {
        self.bytes[3] & 0xf
    }

    fn ddp_len(&self) -> usize {
        if self.is_tagged() { TAGGED_HEADER } else { UNTAGGED_HEADER }
    }

    fn rdmap_len(&self) -> usize {
        match (self.is_tagged(), self.opcode()) {
            (false, READ_REQUEST) => 28,
            (false, TERMINATE) => 4,
            (false, IMMEDIATE | SOLICITED_IMMEDIATE) => 8,
            (false, ATOMIC_REQUEST) => 52,
            (false, ATOMIC_RESPONSE) => 12,
            _ => 0,
        }
    }

    /// Returns whether it now has `len` bytes.
    fn fill(&mut self, len: usize, bytes: &mut &[u8]) -> bool {
        self.put(take(bytes, len.saturating_sub(self.len)));
        self.len >= len
    }

    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        if let Some(room) = self.bytes.get_mut(self.len..).and_then(|it| it.get_mut(..bytes.len()))
        {
            room.copy_from_slice(bytes);
            self.len += bytes.len();
        }
    }

    fn put_remote(&mut self, remote: Remote) {
        self.put(&remote.key.to_be_bytes());
        self.put(&remote.addr.to_be_bytes());
    }

    fn u32_at(&self, at: usize) -> u32 {
        self.bytes.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |it| u32::from_be_bytes(*it))
    }

    fn u64_at(&self, at: usize) -> u64 {
        u64::from(self.u32_at(at)) << 32 | u64::from(self.u32_at(at + 4))
    }

    fn remote_at(&self, at: usize) -> Remote {
        Remote { key: self.u32_at(at), addr: self.u64_at(at + 4) }
    }
}

/// Splits up to `most` bytes off the front of `bytes`.
#[inline]
pub(crate) fn take<'a>(bytes: &mut &'a [u8], most: usize) -> &'a [u8] {
    bytes.split_off(..most.min(bytes.len())).unwrap_or_default()
}
