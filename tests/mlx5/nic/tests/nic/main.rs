//! Drives the NIC with WQEs written out byte by byte.

mod completions;
mod doorbells;
mod failures;
mod rig;
mod rules;
mod transfers;
