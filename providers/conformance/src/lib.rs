//! One suite that every provider passes.
//!
//! It holds an implementation of the two traits in [`immring_core::provider`] to what they
//! promise: each operation, ordering, signalling, full and wrapping queues, the fast path,
//! wake-ups, refusals, and the driver level.
//!
//! Implement [`End`] for one end of a connection and [`Harness`] for whatever connects two, and
//! call [`run`] from a test. [`run_case`] repeats one case, by the name that `run` printed.
//!
//! ```
//! use immring_conformance::{Harness, run, run_case};
//!
//! fn conforms(mut harness: impl Harness) {
//!     run(&mut harness);
//!     run_case(&mut harness, "write_with_a_revoked_key");
//! }
//! ```
//!
//! The suite drives both ends from the calling thread, and needs only an allocator and a clock
//! from the system. A case is left out only for what [`Expected`] says that the provider lacks.
//! A newer version may have more cases, and so find a fault that an older one missed.
//!
//! # Features
//!
//! Each adds the module of its name, with a ready harness, and needs Linux: `device` for any
//! provider that sits on rdma-core, and `transport` for any transport of the `immring` crate.

mod cases;
#[cfg(feature = "device")]
pub mod device;
mod harness;
mod pages;
mod pair;
mod peer;
mod suite;
#[cfg(feature = "transport")]
pub mod transport;

pub use harness::{End, Expected, Harness, Keys, Shape};
pub use suite::{run, run_case};
