//! Connections over pipes in memory, against each other and against literal bytes.

mod bad_input;
mod calls;
mod conformance;
mod frames;
mod golden;
mod keys;
mod opening;
mod rig;
