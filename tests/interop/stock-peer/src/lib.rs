//! A C program on stock libibverbs and librdmacm. `peer.c` describes what it does.

use std::process::Command;

/// The command that runs the peer.
///
/// # Panics
///
/// If it could not be compiled.
pub fn command() -> Command {
    let failure = include_str!(concat!(env!("OUT_DIR"), "/failure"));
    assert!(failure.is_empty(), "peer.c needs gcc, libibverbs-dev and librdmacm-dev: {failure}");
    Command::new(concat!(env!("OUT_DIR"), "/peer"))
}
