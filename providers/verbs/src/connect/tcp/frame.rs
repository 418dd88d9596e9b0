//! The bytes of the TCP bootstrap, as `docs/bootstrap.md` defines them.

use std::net::Ipv6Addr;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{GidKind, Mtu};

const MAGIC: [u8; 4] = *b"IMRB";
const VERSION: u8 = 1;
const MAX_BODY: usize = 1024;

const GREETING: u8 = 1;
const REQUEST: u8 = 2;
const REPLY: u8 = 3;
const READY: u8 = 4;

const NEEDS_GLOBAL_HEADER: u8 = 1;

/// One message. They are listed in the order sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Frame {
    /// The listener's port.
    Greeting(Address),
    /// The dialler's queue pair and port.
    Request(Queue, Address),
    /// The listener's queue pair, which is ready to send.
    Reply(Queue),
    /// The dialler's queue pair is ready to send too.
    Ready,
}

/// How to reach a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub(super) gid: Ipv6Addr,
    pub(super) lid: u16,
    pub(super) mtu: Mtu,
    pub(super) kind: GidKind,
    pub(super) needs_global_header: bool,
    /// Zero if it is not stated.
    pub(super) pkey: u16,
}

/// How to talk to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queue {
    pub(super) number: u32,
    pub(super) first_psn: u32,
    pub(super) read_depth: u8,
}

/// Why bytes are not the frame that was due.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum FrameError {
    #[error("it does not speak immring's TCP bootstrap")]
    Magic,
    #[error("it needs version {0} of the TCP bootstrap, and this is version {VERSION}")]
    Version(u8),
    #[error("it sent a frame with an invalid {0}")]
    Field(&'static str),
    #[error("it sent a frame out of turn")]
    OutOfTurn,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    kind: u8,
    version: u8,
    body_len: U16,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawAddress {
    gid: [u8; 16],
    lid: U16,
    mtu: U16,
    kind: u8,
    flags: u8,
    pkey: U16,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawQueue {
    number: U32,
    first_psn: U32,
    read_depth: u8,
    reserved: [u8; 3],
}

impl Frame {
    /// Reads the frame that starts `bytes`, and gives its length. `None` asks for more bytes.
    ///
    /// # Errors
    ///
    /// What shows that the bytes are no frame.
    pub fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, FrameError> {
        if bytes.iter().zip(MAGIC).any(|(&byte, magic)| byte != magic) {
            return Err(FrameError::Magic);
        }
        let Ok((header, rest)) = Header::read_from_prefix(bytes) else { return Ok(None) };
        let body_len = usize::from(header.body_len.get());
        if body_len > MAX_BODY {
            return Err(FrameError::Field("length"));
        }
        let Some(mut body) = rest.get(..body_len) else { return Ok(None) };
        let body = &mut body;
        // A greeting offers a range of versions. Any other frame has the one chosen.
        let lowest = match header.kind {
            GREETING => take::<[u8; 4]>(body)?[0],
            _ => header.version,
        };
        if !(lowest..=header.version).contains(&VERSION) {
            return Err(FrameError::Version(lowest));
        }
        let frame = match header.kind {
            GREETING => Self::Greeting(Address::parse(body)?),
            REQUEST => Self::Request(Queue::parse(body)?, Address::parse(body)?),
            REPLY => Self::Reply(Queue::parse(body)?),
            READY => Self::Ready,
            _ => return Err(FrameError::Field("kind")),
        };
        Ok(Some((frame, size_of::<Header>() + body_len)))
    }

    /// The bytes to send.
    pub fn to_bytes(self) -> Vec<u8> {
        let (kind, body) = match self {
            Self::Greeting(at) => (GREETING, [&[VERSION, 0, 0, 0], at.raw().as_bytes()].concat()),
            Self::Request(qp, at) => (REQUEST, [qp.raw().as_bytes(), at.raw().as_bytes()].concat()),
            Self::Reply(qp) => (REPLY, qp.raw().as_bytes().to_vec()),
            Self::Ready => (READY, Vec::new()),
        };
        let body_len = U16::new(body.len() as u16);
        [Header { magic: MAGIC, kind, version: VERSION, body_len }.as_bytes(), &body].concat()
    }
}

fn take<T: FromBytes>(body: &mut &[u8]) -> Result<T, FrameError> {
    let (value, rest) = T::read_from_prefix(body).map_err(|_| FrameError::Field("length"))?;
    *body = rest;
    Ok(value)
}

impl Address {
    fn parse(body: &mut &[u8]) -> Result<Self, FrameError> {
        let raw: RawAddress = take(body)?;
        Ok(Self {
            gid: raw.gid.into(),
            lid: raw.lid.get(),
            mtu: Mtu::new(raw.mtu.get().into()).ok_or(FrameError::Field("MTU"))?,
            kind: match raw.kind {
                0 => GidKind::InfiniBand,
                1 => GidKind::RoceV1,
                2 => GidKind::RoceV2,
                _ => return Err(FrameError::Field("GID kind")),
            },
            needs_global_header: raw.flags & NEEDS_GLOBAL_HEADER != 0,
            pkey: raw.pkey.get(),
        })
    }

    fn raw(self) -> RawAddress {
        RawAddress {
            gid: self.gid.octets(),
            lid: self.lid.into(),
            mtu: U16::new(self.mtu.bytes() as u16),
            kind: match self.kind {
                GidKind::InfiniBand => 0,
                GidKind::RoceV1 => 1,
                GidKind::RoceV2 => 2,
            },
            flags: if self.needs_global_header { NEEDS_GLOBAL_HEADER } else { 0 },
            pkey: self.pkey.into(),
        }
    }
}

impl Queue {
    fn parse(body: &mut &[u8]) -> Result<Self, FrameError> {
        let RawQueue { number, first_psn, read_depth, .. } = take(body)?;
        let (number, first_psn) = (number.get(), first_psn.get());
        // Numbers 0 and 1 are the fabric's management queues.
        if !(2..1 << 24).contains(&number) {
            Err(FrameError::Field("queue pair number"))
        } else if first_psn >= 1 << 24 {
            Err(FrameError::Field("packet sequence number"))
        } else if read_depth == 0 {
            Err(FrameError::Field("READ depth"))
        } else {
            Ok(Self { number, first_psn, read_depth })
        }
    }

    fn raw(self) -> RawQueue {
        let Self { number, first_psn, read_depth } = self;
        RawQueue {
            number: number.into(),
            first_psn: first_psn.into(),
            read_depth,
            reserved: [0; 3],
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const ADDRESS: Address = Address {
        gid: Ipv6Addr::new(0, 0, 0, 0, 0, 0xffff, 0xc000, 0x0201),
        lid: 0x0102,
        mtu: Mtu::new(1024).unwrap(),
        kind: GidKind::RoceV2,
        needs_global_header: true,
        pkey: 0,
    };
    const QUEUE: Queue = Queue { number: 0x01_0203, first_psn: 0xab_cdef, read_depth: 16 };

    const GOLDEN: [(Frame, &[u8]); 4] = [
        (
            Frame::Greeting(ADDRESS),
            b"IMRB\x01\x01\0\x1c\x01\0\0\0\
              \0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x01\x01\x02\x04\0\x02\x01\0\0",
        ),
        (
            Frame::Request(QUEUE, ADDRESS),
            b"IMRB\x02\x01\0\x24\0\x01\x02\x03\0\xab\xcd\xef\x10\0\0\0\
              \0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x01\x01\x02\x04\0\x02\x01\0\0",
        ),
        (Frame::Reply(QUEUE), b"IMRB\x03\x01\0\x0c\0\x01\x02\x03\0\xab\xcd\xef\x10\0\0\0"),
        (Frame::Ready, b"IMRB\x04\x01\0\0"),
    ];

    fn edited(golden: usize, edits: &[(usize, u8)]) -> Vec<u8> {
        let mut bytes = GOLDEN[golden].1.to_vec();
        edits.iter().for_each(|&(at, value)| bytes[at] = value);
        bytes
    }

    #[test]
    fn frames_are_the_documented_bytes() {
        for (frame, bytes) in GOLDEN {
            assert_eq!(frame.to_bytes(), bytes);
            assert_eq!(Frame::parse(bytes), Ok(Some((frame, bytes.len()))));
            assert!((0..bytes.len()).all(|cut| Frame::parse(&bytes[..cut]) == Ok(None)));
        }
    }

    #[test]
    fn the_partition_key_ends_an_address() {
        let frame = Frame::Greeting(Address { pkey: 0x8001, ..ADDRESS });
        assert_eq!(frame.to_bytes(), edited(0, &[(34, 0x80), (35, 1)]));
    }

    #[test]
    fn a_later_version_may_add_bytes_and_flags() {
        let mut bytes = edited(0, &[(5, 9), (7, 0x1c + 3), (9, 0xff), (33, 0xff)]);
        bytes.extend(b"newIMRB");
        assert_eq!(Frame::parse(&bytes), Ok(Some((Frame::Greeting(ADDRESS), 39))));
    }

    #[test]
    fn each_fault_is_named() {
        use FrameError::{Field, Magic, Version};
        for (bytes, error) in [
            (b"G".to_vec(), Magic),
            (edited(0, &[(5, 3), (8, 2)]), Version(2)),
            (edited(1, &[(5, 2)]), Version(2)),
            (edited(3, &[(4, 5)]), Field("kind")),
            (edited(3, &[(6, 4), (7, 1)]), Field("length")),
            (edited(2, &[(7, 11)]), Field("length")),
            (edited(2, &[(8, 1)]), Field("queue pair number")),
            (edited(2, &[(9, 0), (10, 0), (11, 1)]), Field("queue pair number")),
            (edited(2, &[(12, 1)]), Field("packet sequence number")),
            (edited(2, &[(16, 0)]), Field("READ depth")),
            (edited(0, &[(31, 1)]), Field("MTU")),
            (edited(0, &[(32, 3)]), Field("GID kind")),
        ] {
            assert_eq!(Frame::parse(&bytes), Err(error), "{bytes:02x?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 4096,
            ..ProptestConfig::default()
        })]

        #[test]
        fn whatever_parses_survives_a_round_trip(
            golden in 0..4usize,
            edits in prop::collection::vec((4..44usize, any::<u8>()), 0..4),
        ) {
            let edits: Vec<_> = edits.into_iter().filter(|e| e.0 < GOLDEN[golden].1.len()).collect();
            let bytes = edited(golden, &edits);
            if let Ok(Some((frame, len))) = Frame::parse(&bytes) {
                prop_assert!(len <= bytes.len());
                prop_assert_eq!(Frame::parse(&frame.to_bytes()).unwrap().unwrap().0, frame);
            }
        }
    }
}
