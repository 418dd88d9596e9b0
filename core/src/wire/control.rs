//! Every SEND after HELLO: returns, and then either a count of bytes written or the records.

use bitflags::bitflags;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::record::UNIT;
use super::{RECEIVE_BYTES, Update};
use crate::error::Violation;

const KIND_CONTROL: u8 = 1;
const KIND_RECORDS: u8 = 2;

/// The longest batch that can travel in the SEND itself.
pub(crate) const MAX_RECORDS: u32 = RECEIVE_BYTES - size_of::<Head>() as u32;

bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Ending: u8 {
        const FIN = 1;
        const FIN_ACK = 2;
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Head {
    kind: u8,
    ending: u8,
    credits: U16,
    freed: U32,
}

impl Head {
    fn new(kind: u8, update: Update, ending: Ending) -> Self {
        // No end posts more than 32,768 receives.
        Self {
            kind,
            ending: ending.bits(),
            credits: U16::new(update.credits as u16),
            freed: update.freed.into(),
        }
    }

    /// What precedes `update.written` bytes of records.
    pub(crate) fn for_records(update: Update) -> Self {
        Self::new(KIND_RECORDS, update, Ending::empty())
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Control {
    head: Head,
    written: U32,
}

impl Control {
    pub(crate) fn new(update: Update, ending: Ending) -> Self {
        Self { head: Head::new(KIND_CONTROL, update, ending), written: update.written.into() }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Parsed<'a> {
    pub(crate) update: Update,
    pub(crate) ending: Ending,
    /// Empty, or the `update.written` bytes that belong in the ring.
    pub(crate) records: &'a [u8],
}

pub(crate) fn parse(bytes: &[u8]) -> Result<Parsed<'_>, Violation> {
    let (head, rest) = Head::read_from_prefix(bytes).map_err(|_| Violation::Control)?;
    let ending = Ending::from_bits(head.ending).ok_or(Violation::Control)?;
    let (written, records) = match (head.kind, rest) {
        (KIND_CONTROL, &[a, b, c, d]) => (u32::from_be_bytes([a, b, c, d]), &[][..]),
        (KIND_RECORDS, [_, ..]) => (rest.len() as u32, rest),
        _ => return Err(Violation::Control),
    };
    let update = Update { written, credits: head.credits.get().into(), freed: head.freed.get() };
    if !update.written.is_multiple_of(UNIT) {
        Err(Violation::BytesWritten)
    } else if !update.freed.is_multiple_of(UNIT) {
        Err(Violation::BytesReturned)
    } else {
        Ok(Parsed { update, ending, records })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UPDATE: Update = Update { written: 0x0102_0308, credits: 0x0405, freed: 0x0607_0810 };
    const GOLDEN: [u8; 12] = [1, 3, 4, 5, 6, 7, 8, 0x10, 1, 2, 3, 8];

    #[test]
    fn golden_control() {
        assert_eq!(Control::new(UPDATE, Ending::all()).as_bytes(), GOLDEN);
        assert_eq!(
            parse(&GOLDEN),
            Ok(Parsed { update: UPDATE, ending: Ending::all(), records: &[] })
        );
    }

    #[test]
    fn golden_records() {
        let bytes = [2, 0, 4, 5, 6, 7, 8, 0x10, 0, 0, 0, 0, 0, 0, 0, 1];
        assert_eq!(Head::for_records(UPDATE).as_bytes(), &bytes[..8]);
        let update = Update { written: 8, ..UPDATE };
        assert_eq!(
            parse(&bytes),
            Ok(Parsed { update, ending: Ending::empty(), records: &bytes[8..] })
        );
    }

    #[test]
    fn malformed_messages_are_named() {
        let with = |at: usize, value| {
            let mut bytes = GOLDEN;
            bytes[at] = value;
            parse(&bytes).unwrap_err()
        };
        assert_eq!(with(0, 3), Violation::Control);
        assert_eq!(with(1, 4), Violation::Control);
        assert_eq!(with(7, 1), Violation::BytesReturned);
        assert_eq!(with(11, 1), Violation::BytesWritten);
        for len in 0..GOLDEN.len() {
            assert_eq!(parse(&GOLDEN[..len]), Err(Violation::Control));
        }
    }
}
