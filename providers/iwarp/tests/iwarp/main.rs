//! Connections over pipes in memory, against each other and against literal bytes.

mod bad_input;
mod calls;
mod conformance;
#[cfg(feature = "embedded-io")]
mod embedded;
mod frames;
mod golden;
mod keys;
mod opening;
mod rig;
