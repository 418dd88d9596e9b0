//! What is particular to the tcp transport. The suites for any device cover the rest.

mod bad_input;
mod deputy;
#[path = "../../../../../providers/iwarp/tests/iwarp/frames.rs"]
#[allow(dead_code, reason = "the provider's own tests use the rest")]
mod frames;
mod liveness;
mod namespaces;
mod siw;
mod sockets;
mod support;
mod tshark;
