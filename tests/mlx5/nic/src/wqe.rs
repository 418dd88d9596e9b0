//! Decodes and checks send WQEs.

use crate::dma::Span;
use crate::keys::Keyed;
use crate::{Transport, Violation};

pub(crate) const BLOCK: usize = 64;
/// `ds` counts these.
pub(crate) const UNIT: usize = 16;

const INLINE: u32 = 1 << 31;
const EXTENDED_ADDRESS: u32 = 1 << 31;
const SOLICITED: u8 = 0x02;
const SIGNALLED: u8 = 0x08;
const RESERVED_FLAGS: u8 = 0x11;
const MAX_MESSAGE: u64 = 1 << 30;
const MAX_GATHER: usize = 30;
const MAX_DATAGRAM: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opcode {
    Nop = 0x00,
    Write = 0x08,
    WriteWithImmediate = 0x09,
    Send = 0x0a,
    SendWithImmediate = 0x0b,
    Read = 0x10,
    CompareSwap = 0x11,
    FetchAdd = 0x12,
}

impl Opcode {
    fn decode(byte: u8, transport: Transport) -> Option<Self> {
        use Opcode::*;
        let known: &[Self] = match transport {
            Transport::Reliable => &[
                Nop,
                Write,
                WriteWithImmediate,
                Send,
                SendWithImmediate,
                Read,
                CompareSwap,
                FetchAdd,
            ],
            Transport::Datagram => &[Nop, Send, SendWithImmediate],
        };
        known.iter().copied().find(|&opcode| opcode as u8 == byte)
    }

    pub(crate) fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendWithImmediate)
    }

    pub(crate) fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    /// Whether the data segments are a destination.
    pub(crate) fn returns_data(self) -> bool {
        self == Self::Read || self.is_atomic()
    }
}

/// A place in the send ring, read with wrap-around.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RawWqe {
    pub(crate) ring: Span,
    pub(crate) index: u16,
}

impl RawWqe {
    /// Up to `len` bytes from `offset`, cut short at the ring's end.
    fn contiguous(self, offset: usize, len: usize) -> Span {
        let start = (usize::from(self.index) * BLOCK + offset) % self.ring.len();
        self.ring.part(start, len.min(self.ring.len() - start))
    }

    pub(crate) fn unit(self, unit: usize) -> Span {
        self.contiguous(unit * UNIT, UNIT)
    }

    pub(crate) fn opcode(self) -> u8 {
        self.unit(0).be32(0) as u8
    }

    pub(crate) fn ds(self) -> usize {
        (self.unit(0).be32(4) & 0x3f) as usize
    }

    /// The blocks that it takes, kept within the posted ones even if `ds` is wrong.
    pub(crate) fn blocks(self, posted: u16) -> u16 {
        (self.ds().div_ceil(BLOCK / UNIT) as u16).max(1).min(posted.wrapping_sub(self.index))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Segment {
    Inline { offset: usize, len: u32 },
    Pointer(Keyed),
}

impl Segment {
    pub(crate) fn len(self) -> u32 {
        match self {
            Self::Inline { len, .. } | Self::Pointer(Keyed { len, .. }) => len,
        }
    }
}

/// A WQE whose shape has been checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wqe {
    pub(crate) raw: RawWqe,
    pub(crate) opcode: Opcode,
    flags: u8,
    pub(crate) immediate: [u8; 4],
    /// The far range. Its length is the message's, for every opcode.
    pub(crate) remote: Keyed,
    /// Swap or addend, then compare.
    pub(crate) operands: [u64; 2],
    /// A datagram's queue pair and Q_Key.
    pub(crate) datagram: Option<(u32, u32)>,
    first_data_unit: usize,
}

impl Wqe {
    pub(crate) fn decode(
        raw: RawWqe,
        posted: u16,
        qpn: u32,
        config: &crate::QpConfig,
    ) -> Result<Self, Violation> {
        let control = raw.unit(0);
        let [modifier, index @ .., opcode] = control.read::<4>(0);
        let [signature, stream @ .., flags] = control.read::<4>(8);
        require(u16::from_be_bytes(index) == raw.index, Violation::WrongWqeCounter)?;
        require(control.be32(4) >> 8 == qpn, Violation::WrongQpNumber)?;
        let reserved = modifier != 0
            || control.be32(4) & 0xc0 != 0
            || (signature != 0 && !config.signatures)
            || stream != [0; 2]
            || flags & RESERVED_FLAGS != 0;
        require(!reserved, Violation::ReservedBits)?;
        let opcode = Opcode::decode(opcode, config.transport).ok_or(Violation::UnknownOpcode)?;
        let covered = usize::from(posted.wrapping_sub(raw.index)) * BLOCK;
        require(raw.ds() * UNIT <= covered, Violation::WrongDs)?;

        let mut wqe = Self {
            raw,
            opcode,
            flags,
            immediate: control.read(12),
            remote: Keyed::default(),
            operands: [0; 2],
            datagram: None,
            first_data_unit: 1,
        };
        wqe.decode_addressing(config.transport)?;
        wqe.remote.len = wqe.measure()?;
        Ok(wqe)
    }

    fn next_header(&mut self, units: usize) -> Result<Span, Violation> {
        let header = self.raw.unit(self.first_data_unit);
        self.first_data_unit += units;
        require(self.first_data_unit <= self.raw.ds(), Violation::WrongDs)?;
        Ok(header)
    }

    fn decode_addressing(&mut self, transport: Transport) -> Result<(), Violation> {
        if self.opcode == Opcode::Nop {
            return require(self.raw.ds() > 0, Violation::WrongDs);
        }
        if transport == Transport::Datagram {
            let destination = self.raw.unit(1).be32(8);
            let vector =
                self.next_header(if destination & EXTENDED_ADDRESS == 0 { 1 } else { 3 })?;
            self.datagram = Some((destination & 0xff_ffff, vector.be32(0)));
        } else if !self.opcode.is_send() {
            let remote = self.next_header(1)?;
            require(remote.be32(12) == 0, Violation::ReservedBits)?;
            self.remote = Keyed { address: remote.be64(0), key: remote.be32(8), len: 0 };
        }
        if self.opcode.is_atomic() {
            let atomic = self.next_header(1)?;
            self.operands = [atomic.be64(0), atomic.be64(8)];
            require(self.raw.ds() == self.first_data_unit + 1, Violation::WrongDs)?;
        }
        require(self.first_data_unit <= self.raw.ds(), Violation::WrongDs)
    }

    /// Checks the data segments and adds up their lengths.
    fn measure(&self) -> Result<u32, Violation> {
        require(self.segments().count() <= MAX_GATHER, Violation::TooManySegments)?;
        let mut total = 0;
        for segment in self.segments() {
            match segment {
                Segment::Inline { offset, len } => {
                    require(!self.opcode.returns_data(), Violation::MisplacedInline)?;
                    require(offset + len as usize <= self.raw.ds() * UNIT, Violation::WrongDs)?;
                }
                Segment::Pointer(range) => require(range.len > 0, Violation::EmptySegment)?,
            }
            total += u64::from(segment.len());
        }
        let limit = if self.datagram.is_some() { MAX_DATAGRAM } else { MAX_MESSAGE };
        let fits = if self.opcode.is_atomic() { total == 8 } else { total <= limit };
        require(fits, Violation::WrongLength)?;
        Ok(total as u32)
    }

    pub(crate) fn segments(&self) -> impl Iterator<Item = Segment> {
        let (raw, mut unit) = (self.raw, self.first_data_unit);
        let end = if self.opcode == Opcode::Nop { 0 } else { raw.ds() };
        core::iter::from_fn(move || {
            if unit >= end {
                return None;
            }
            let (header, start) = (raw.unit(unit), unit * UNIT);
            if header.be32(0) & INLINE == 0 {
                unit += 1;
                return Some(Segment::Pointer(Keyed::from_data_segment(header)));
            }
            let len = header.be32(0) & !INLINE;
            unit += (4 + len as usize).div_ceil(UNIT);
            Some(Segment::Inline { offset: start + 4, len })
        })
    }

    /// The contiguous memory that starts `offset` bytes into the message.
    pub(crate) fn piece(
        &self,
        mut offset: u32,
        translate: impl Fn(Keyed) -> Result<Span, Violation>,
    ) -> Result<Span, Violation> {
        for segment in self.segments() {
            if offset >= segment.len() {
                offset -= segment.len();
                continue;
            }
            let (skip, rest) = (offset as usize, (segment.len() - offset) as usize);
            return Ok(match segment {
                Segment::Inline { offset, .. } => self.raw.contiguous(offset + skip, rest),
                Segment::Pointer(range) => translate(range)?.part(skip, rest),
            });
        }
        Ok(Span::EMPTY)
    }

    pub(crate) fn signalled(&self) -> bool {
        self.flags & SIGNALLED != 0
    }

    pub(crate) fn solicited(&self) -> bool {
        self.flags & SOLICITED != 0
    }

    /// Mode 1, the small fence, orders only local key changes.
    pub(crate) fn fenced(&self) -> bool {
        self.flags >> 5 > 1
    }
}

pub(crate) fn require(holds: bool, otherwise: Violation) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(otherwise) }
}
