//! The public API, on the simulated device and on real ones.

#[macro_use]
mod rig;

mod addresses;
mod allocation;
#[cfg(feature = "tokio")]
mod asynchronous;
mod census;
mod channel;
mod choosing;
mod closing;
mod dead_peers;
mod descriptors;
mod driver;
mod errors;
mod field_cases;
mod floors;
mod fork;
mod hub;
mod isolation;
mod kernel_bugs;
mod latest;
mod limits;
mod lines;
mod listener;
mod regions;
mod server;
mod serving;
mod shm;
mod split;
mod spy;
mod stopping;
mod support;
mod syndrome;
#[cfg(feature = "tokio")]
mod transfer_futures;
mod transfers;
mod transfers_refused;
mod two_hosts;
mod waiting;
#[cfg(feature = "tokio")]
mod wake_cost;
