//! The protocols of `immring-core`, between two endpoints on the simulated device.

mod allocation;
mod bad_peer;
mod channel;
mod field_cases;
mod handshake;
mod latest;
mod polled;
mod properties;
mod transfers;

mod app;
mod rig;
mod rogue;
