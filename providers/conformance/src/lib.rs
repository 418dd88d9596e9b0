//! One suite that every provider passes.
//!
//! Implement [`Harness`] and [`End`] for the provider, and call [`run`] from a test.

mod cases;
pub mod device;
mod harness;
mod pages;
mod pair;
mod peer;
mod suite;

pub use harness::{End, Expected, Harness, Keys, Shape};
pub use suite::{run, run_case};
