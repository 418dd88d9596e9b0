//! The private data by which a listener lowers the path MTU.
//!
//! On RoCE, rdma_cm takes the dialling port's MTU for the path, whatever the other port's is.

#![forbid(unsafe_code)]

use crate::Mtu;

pub(super) fn encode(mtu: Mtu) -> [u8; 8] {
    let [a, b, c, d] = mtu.bytes().to_be_bytes();
    [b'i', b'm', b't', b'u', a, b, c, d]
}

pub(super) fn decode(data: [u8; 8]) -> Option<Mtu> {
    Mtu::new(u32::from_be_bytes(data.strip_prefix(b"imtu")?.try_into().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tagged_and_possible_mtu_counts() {
        let mtu = Mtu::new(1024).unwrap();
        assert_eq!(&encode(mtu), b"imtu\0\0\x04\0");
        assert_eq!(decode(encode(mtu)), Some(mtu));
        assert_eq!([[0; 8], *b"imtu\0\0\x05\xdc"].map(decode), [None; 2]);
    }
}
