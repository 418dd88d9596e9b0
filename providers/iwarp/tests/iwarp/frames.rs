//! Frames as a peer would write them, without any of the crate's code.

use immring_core::provider::Remote;

pub(crate) const REQUEST: &[u8] = b"MPA ID Req Frame\x10\x02\x00\x04\x00\x20\x00\x20";
pub(crate) const REPLY: &[u8] = b"MPA ID Rep Frame\x10\x02\x00\x04\x00\x20\x00\x20";

/// An MPA request or reply, asking for CRCs.
pub(crate) fn asking_for_crc(opening: &[u8]) -> Vec<u8> {
    let mut bytes = opening.to_vec();
    bytes[16] |= 0x40;
    bytes
}

pub(crate) fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<_> = text.chars().filter_map(|digit| digit.to_digit(16)).collect();
    digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect()
}

/// A segment with its length, its padding and a blank CRC.
pub(crate) fn frame(parts: &[&[u8]]) -> Vec<u8> {
    let segment = parts.concat();
    let mut bytes = [&(segment.len() as u16).to_be_bytes(), &segment[..]].concat();
    bytes.resize(bytes.len().next_multiple_of(4) + 4, 0);
    bytes
}

/// Fills in a frame's CRC, one bit at a time.
pub(crate) fn sealed(mut frame: Vec<u8>) -> Vec<u8> {
    let (covered, crc) = frame.split_last_chunk_mut().unwrap();
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    let sum = covered.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));
    *crc = (!sum).to_le_bytes();
    frame
}

pub(crate) fn place(at: Remote) -> Vec<u8> {
    [&at.key.to_be_bytes()[..], &at.addr.to_be_bytes()].concat()
}

pub(crate) fn tagged(control: u16, to: Remote, payload: &[u8]) -> Vec<u8> {
    frame(&[&control.to_be_bytes(), &place(to), payload])
}

/// `position` is the queue, the message number and the offset.
pub(crate) fn untagged(control: u16, position: [u32; 3], payload: &[u8]) -> Vec<u8> {
    frame(&[
        &control.to_be_bytes(),
        &[0; 4],
        position.map(u32::to_be_bytes).as_flattened(),
        payload,
    ])
}

pub(crate) fn write(to: Remote, payload: &[u8]) -> Vec<u8> {
    tagged(0xc140, to, payload)
}

pub(crate) fn send(number: u32, payload: &[u8]) -> Vec<u8> {
    untagged(0x4143, [0, number, 0], payload)
}

/// Where `read` asks for its answer.
pub(crate) const SINK: Remote = Remote { addr: 0x5000, key: 0x51 };

pub(crate) fn read(number: u32, from: Remote, len: u32) -> Vec<u8> {
    let request = [&place(SINK)[..], &len.to_be_bytes(), &place(from)].concat();
    untagged(0x4141, [1, number, 0], &request)
}

/// `operands` are the value, its mask, the expected value and its mask.
pub(crate) fn atomic(number: u32, operation: u32, at: Remote, operands: [u64; 4]) -> Vec<u8> {
    let (start, operands) = ([operation, 77].map(u32::to_be_bytes), operands.map(u64::to_be_bytes));
    let request = [start.as_flattened(), &place(at), operands.as_flattened()].concat();
    untagged(0x414a, [1, number, 0], &request)
}

/// Cuts a stream into its frames.
pub(crate) fn split(mut stream: &[u8]) -> Vec<&[u8]> {
    let next = || {
        let len = usize::from(u16::from_be_bytes(*stream.first_chunk()?));
        Some(stream.split_off(..(2 + len).next_multiple_of(4) + 4).expect("a frame is cut short"))
    };
    std::iter::from_fn(next).collect()
}

/// The layer and type, and the code, of the Terminate that ends `stream`.
pub(crate) fn terminate(stream: &[u8]) -> [u8; 2] {
    let last = *split(stream).last().expect("nothing was sent");
    assert_eq!(last[2..20], hex("4147 00000000 00000002 00000001 00000000"), "not a Terminate");
    [last[20], last[21]]
}
