//! The protocols of `immring-core`, between two endpoints on the simulated device.

mod allocation;
mod bad_peer;
mod cancelling;
mod channel;
mod field_cases;
mod handover;
mod handshake;
mod latest;
mod nics;
mod pages;
mod polled;
mod properties;
mod transfers;
mod vectored;
mod window;

mod app;
mod rig;
mod rogue;
