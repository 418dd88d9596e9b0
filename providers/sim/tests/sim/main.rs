//! What the simulator promises beyond the conformance suite.

#![allow(clippy::undocumented_unsafe_blocks, reason = "`End` posts only its own memory")]

mod faults;
mod liberties;
mod rig;
mod strictness;
