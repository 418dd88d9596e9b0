//! What a link puts in memory for the device and the peer is the same on every CPU.

use std::{ptr, slice};

use immring_mlx5_board::hand_over;

use crate::{MODES, connect};

fn bytes_at(address: u64, len: usize) -> &'static [u8] {
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address as usize), len) }
}

#[test]
#[rustfmt::skip]
fn golden_request_and_record() {
    let (mut board, [sender, receiver]) = connect(MODES[0]);
    sender.try_send(b"immring!").unwrap();
    board.step();
    let (sender, receiver) = (hand_over(sender), hand_over(receiver));

    let record = [&[0, 0, 0, 8,  0, 0, 0, 1], b"immring!"].map(|part| part.as_slice()).concat();
    assert_eq!(bytes_at(receiver.link.exposed.start, 16), record);

    // HELLO took the first block. The immediate announces two units and returns one credit.
    let request = bytes_at(sender.queues.qp.send_ring + 64, 52);
    assert_eq!(request[..16], [0, 0, 1, 0x09,  1, 2, 0, 4,  0, 0, 0, 0,  0, 0, 0x20, 0x20]);
    assert_eq!(request[16..24], [0, 0, 1, 2, 3, 0, 0, 0]);
    assert_eq!(request[24..28], receiver.link.exposed.key.to_be_bytes());
    assert_eq!(request[28..36], [0, 0, 0, 0,  0x80, 0, 0, 16]);
    assert_eq!(request[36..], record);
    assert_eq!(bytes_at(sender.queues.qp.record, 8), [0, 0, 0, 9,  0, 0, 0, 2]);
}
