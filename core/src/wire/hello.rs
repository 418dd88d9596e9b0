//! The first SEND of each end.

use bitflags::bitflags;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::error::SetupError;
use crate::params::{Notify, Params, Service, validate_sizes};
use crate::provider::{Capabilities, Remote};

const MAGIC: [u8; 8] = *b"immring\0";
const VERSION: u8 = 1;

bitflags! {
    /// What an end can do and agrees to. Unknown bits belong to later versions.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Offer: u32 {
        const IMM = 1;
        const SEND = 2;
        const POLL = 4;
        /// WRITEs into this end's ring are placed in order.
        const IN_ORDER = 8;
        const ATOMICS = 16;
        /// The ring's key allows READs.
        const READABLE = 32;
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(crate) struct Hello {
    magic: [u8; 8],
    lowest_version: u8,
    highest_version: u8,
    service: u8,
    reserved: u8,
    offer: U32,
    ring_addr: U64,
    ring_key: U32,
    pub(crate) ring_size: U32,
    pub(crate) max_message: U32,
    pub(crate) receives: U32,
    /// From the start of the ring.
    pub(crate) markers_offset: U32,
}

impl Hello {
    pub(crate) fn new(params: &Params, device: Capabilities, ring: Remote) -> Self {
        let mut offer = match params.notify {
            Notify::Auto => Offer::IMM | Offer::SEND,
            Notify::Imm => Offer::IMM,
            Notify::Send => Offer::SEND,
            Notify::Poll => Offer::POLL,
        };
        if !device.contains(Capabilities::IMMEDIATE) {
            offer.remove(Offer::IMM);
        }
        if !device.allow_polling() {
            offer.remove(Offer::POLL);
        }
        offer.set(Offer::IN_ORDER, device.contains(Capabilities::IN_ORDER_PLACEMENT));
        offer.set(Offer::ATOMICS, device.contains(Capabilities::ATOMICS));
        offer.set(Offer::READABLE, params.readable_ring);
        Self {
            magic: MAGIC,
            lowest_version: VERSION,
            highest_version: VERSION,
            service: service_code(params.service),
            reserved: 0,
            offer: offer.bits().into(),
            ring_addr: ring.addr.into(),
            ring_key: ring.key.into(),
            ring_size: params.ring_size.into(),
            max_message: params.max_message.into(),
            receives: params.receives.into(),
            markers_offset: params.offsets().markers.into(),
        }
    }

    /// Ignores trailing bytes, which belong to later versions.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, SetupError> {
        // The versions come first, because they decide how the rest is to be read.
        let &[lowest, highest, ..] = bytes.strip_prefix(&MAGIC).ok_or(SetupError::Stranger)? else {
            return Err(SetupError::MalformedHello);
        };
        if !(lowest..=highest).contains(&VERSION) {
            return Err(SetupError::NoCommonVersion { lowest, highest });
        }
        let (hello, _) = Self::read_from_prefix(bytes).map_err(|_| SetupError::MalformedHello)?;
        validate_sizes(hello.ring_size.get(), hello.max_message.get(), hello.receives.get())
            .map_err(|_| SetupError::MalformedHello)?;
        Ok(hello)
    }

    pub(crate) fn offer(&self) -> Offer {
        Offer::from_bits_truncate(self.offer.get())
    }

    pub(crate) fn ring(&self) -> Remote {
        Remote { addr: self.ring_addr.get(), key: self.ring_key.get() }
    }

    pub(crate) fn is_counterpart_of(&self, service: Service) -> bool {
        self.service
            == service_code(match service {
                Service::Messages => Service::Messages,
                Service::LatestWriter => Service::LatestReader,
                Service::LatestReader => Service::LatestWriter,
            })
    }
}

const fn service_code(service: Service) -> u8 {
    match service {
        Service::Messages => 0,
        Service::LatestWriter => 1,
        Service::LatestReader => 2,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[rustfmt::skip]
    const GOLDEN: [u8; 44] = [
        b'i', b'm', b'm', b'r', b'i', b'n', b'g', 0,
        1, 1, 0, 0,  0, 0, 0, 0x13,
        1, 2, 3, 4, 5, 6, 7, 8,
        9, 10, 11, 12,  0, 0, 0x10, 0,
        0, 0, 4, 0,  0, 0, 0, 8,
        0, 0, 0x14, 0x40,
    ];

    #[test]
    fn golden_hello() {
        let ring = Remote { addr: 0x0102_0304_0506_0708, key: 0x090a_0b0c };
        let hello =
            Hello::new(&Params::new(4096), Capabilities::IMMEDIATE | Capabilities::ATOMICS, ring);
        assert_eq!(hello.as_bytes(), GOLDEN);
        assert_eq!(Hello::parse(&GOLDEN), Ok(hello));
    }

    #[test]
    fn a_later_version_may_add_bits_and_bytes() {
        let mut later = [0xff; 256];
        later[..44].copy_from_slice(&GOLDEN);
        (later[9], later[11], later[12]) = (7, 0xff, 0xff);
        let hello = Hello::parse(&later).unwrap();
        assert_eq!(hello.offer(), Offer::IMM | Offer::SEND | Offer::ATOMICS);
    }

    #[test]
    fn bad_hellos_are_named() {
        assert_eq!(Hello::parse(b"GET / HTTP/1.1\r\n"), Err(SetupError::Stranger));
        assert_eq!(Hello::parse(&GOLDEN[..43]), Err(SetupError::MalformedHello));
        assert_eq!(
            Hello::parse(b"immring\0\x02\x03"),
            Err(SetupError::NoCommonVersion { lowest: 2, highest: 3 })
        );
        for (at, value) in [(31, 1), (34, 0x0c), (39, 2)] {
            let mut bytes = GOLDEN;
            bytes[at] = value;
            assert_eq!(Hello::parse(&bytes), Err(SetupError::MalformedHello));
        }
    }
}
