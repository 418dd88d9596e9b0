//! The C library and the C example.

#![allow(clippy::undocumented_unsafe_blocks)]

mod any_device;
mod interface;
mod rdma_device;
mod service;

use immring::{Channel, Config, ErrorKind};

const C_LIBRARY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../providers/c");

#[test]
fn a_channel_that_cannot_be_handed_over_goes_on() {
    let (channel, peer) = Channel::pair(&Config::new()).unwrap();
    let refusal = channel.hand_over().unwrap_err();
    assert_eq!(refusal.error.kind(), ErrorKind::Unsupported);
    refusal.channel.send(b"still here").unwrap();
    assert_eq!(peer.recv().unwrap().unwrap().to_vec(), b"still here");
}
