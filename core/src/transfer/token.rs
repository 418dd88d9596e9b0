//! The description of a grant that travels to the peer.

#![forbid(unsafe_code)]

use core::ops::{Bound, RangeBounds};

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Refusal;
use crate::provider::{Access, Remote};

const VERSION: u8 = 1;
const RIGHTS: Access = Access::REMOTE_WRITE.union(Access::REMOTE_READ).union(Access::REMOTE_ATOMIC);

/// Names memory that one end has opened to its peer. It is valid on that channel only, until
/// the grant is revoked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Token {
    start: Remote,
    len: u64,
    rights: Access,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
    version: u8,
    rights: u8,
    reserved: [u8; 2],
    key: U32,
    addr: U64,
    len: U64,
}

impl Token {
    /// The length of a token in a message.
    pub const BYTES: usize = size_of::<Wire>();

    /// Describes a registration of `len` bytes with the given remote rights.
    pub const fn new(start: Remote, len: u64, rights: Access) -> Self {
        Self { start, len, rights: rights.intersection(RIGHTS) }
    }

    /// The size of the grant in bytes.
    pub const fn size(&self) -> u64 {
        self.len
    }

    /// A token for part of the grant, whose offsets count from the start of that part.
    ///
    /// It keeps a well-behaved peer within the part. The device still honours the key for the
    /// whole grant, so it does not confine a hostile one.
    ///
    /// # Errors
    ///
    /// [`Refusal::OutsideGrant`] if the range does not lie within this token's, or runs backwards.
    pub fn part(&self, range: impl RangeBounds<u64>) -> Result<Self, Refusal> {
        let start = match range.start_bound() {
            Bound::Included(&start) => Some(start),
            Bound::Excluded(start) => start.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(end) => end.checked_add(1),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => Some(self.len),
        };
        let (start, end) = start.zip(end).ok_or(Refusal::OutsideGrant)?;
        let len = end.checked_sub(start).ok_or(Refusal::OutsideGrant)?;
        Ok(Self { start: self.locate(start, len, Access::empty())?, len, ..*self })
    }

    /// The form that travels in a message.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        zerocopy::transmute!(Wire {
            version: VERSION,
            rights: self.rights.bits(),
            reserved: [0; 2],
            key: self.start.key.into(),
            addr: self.start.addr.into(),
            len: self.len.into(),
        })
    }

    /// Reads exactly what [`to_bytes`](Self::to_bytes) made.
    ///
    /// # Errors
    ///
    /// [`Refusal::MalformedToken`] for another length or version, or a range that wraps.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Refusal> {
        let wire = Wire::read_from_bytes(bytes).map_err(|_| Refusal::MalformedToken)?;
        if wire.version != VERSION || wire.addr.get().checked_add(wire.len.get()).is_none() {
            return Err(Refusal::MalformedToken);
        }
        let start = Remote { addr: wire.addr.get(), key: wire.key.get() };
        Ok(Self::new(start, wire.len.get(), Access::from_bits_truncate(wire.rights)))
    }

    #[inline(always)]
    pub(super) fn covers(&self, offset: u64, len: u64) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.len)
    }

    /// The place of `len` bytes at `offset`, for a request that is posted without a link.
    ///
    /// # Errors
    ///
    /// If the grant lacks the `needed` rights, or does not cover the bytes.
    #[inline(always)]
    pub fn locate(&self, offset: u64, len: u64, needed: Access) -> Result<Remote, Refusal> {
        if !self.rights.contains(needed) {
            Err(Refusal::NotGranted)
        } else if !self.covers(offset, len) {
            Err(Refusal::OutsideGrant)
        } else {
            Ok(self.start.offset(offset))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: [u8; 24] =
        [1, 6, 0, 0, 9, 10, 11, 12, 1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 0, 0, 0, 0, 0x10, 0];
    const START: Remote = Remote { addr: 0x0102_0304_0506_0708, key: 0x090a_0b0c };

    #[test]
    fn golden_token() {
        let token = Token::new(
            START,
            4096,
            Access::REMOTE_READ | Access::REMOTE_WRITE | Access::LOCAL_WRITE,
        );
        assert_eq!(token.to_bytes(), GOLDEN);
        assert_eq!(Token::from_bytes(&GOLDEN), Ok(token));
        assert_eq!(Token::from_bytes(&GOLDEN[..23]), Err(Refusal::MalformedToken));
        assert_eq!(Token::from_bytes(&[0xff; 24]), Err(Refusal::MalformedToken));
    }

    #[test]
    fn ranges_and_rights_are_checked() {
        let token = Token::new(START, 4096, Access::REMOTE_READ);
        assert_eq!(token.locate(96, 4000, Access::REMOTE_READ), Ok(START.offset(96)));
        assert_eq!(token.locate(97, 4000, Access::REMOTE_READ), Err(Refusal::OutsideGrant));
        assert_eq!(token.locate(u64::MAX, 2, Access::REMOTE_READ), Err(Refusal::OutsideGrant));
        assert_eq!(token.locate(0, 1, Access::REMOTE_WRITE), Err(Refusal::NotGranted));
    }
}
