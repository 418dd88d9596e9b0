//! The shared-memory transport, with its sockets and its thread.

use immring::Transport;
use immring_conformance::transport::TransportHarness;
use immring_core::provider::Capabilities;

#[test]
fn shm_conforms() {
    let capabilities = Capabilities::IMMEDIATE | Capabilities::ATOMICS | Capabilities::ACKNOWLEDGED;
    let network = Transport::SHM.network();
    immring_conformance::run(&mut TransportHarness::new(network, "127.0.0.1:0", capabilities));
}
