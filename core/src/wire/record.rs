//! A message in the ring: a header, the payload, and padding.

/// Records start and end on multiples of this.
pub(crate) const UNIT: u32 = 8;
pub(crate) const HEADER: u32 = 8;
/// The last byte of every header and, in the trailer form, of the whole record.
pub(crate) const PRESENT: u8 = 1;

/// The ring bytes that a payload of `len` takes.
#[inline(always)]
pub(crate) const fn size(len: u32, trailer: bool) -> u32 {
    len.wrapping_add(HEADER + UNIT - 1 + trailer as u32) & !(UNIT - 1)
}

#[inline(always)]
pub(crate) const fn header(len: u32) -> [u8; HEADER as usize] {
    ((len as u64) << 32 | PRESENT as u64).to_be_bytes()
}

/// The value of a marker on the given pass over the marker array.
pub(crate) const fn marker(odd_pass: bool) -> u8 {
    1 + odd_pass as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn golden_header() {
        assert_eq!(header(0x0001_0203), [0, 1, 2, 3, 0, 0, 0, 1]);
    }

    #[test]
    fn a_trailer_shares_the_padding_when_there_is_some() {
        assert_eq!([0, 1, 7, 8, 9].map(|len| size(len, false)), [8, 16, 16, 16, 24]);
        assert_eq!([0, 1, 7, 8, 9].map(|len| size(len, true)), [16, 16, 16, 24, 24]);
    }
}
