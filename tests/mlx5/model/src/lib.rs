//! Runs unmodified libibverbs and libmlx5 on a model of the kernel and the NIC.
//!
//! [`Options::start`] gives a [`Fabric`], whose commands see the device `mlx5_0`
//! and reach each other. [`Options::run_test`] runs one test that way, and hands
//! it the [`Model`] to step and inspect. See `docs/mlx5-model.md`.

mod client;
mod contract;
mod launch;
mod sysfs;
mod transitions;

pub use client::{Counter, Model, Queue, Region};
pub use contract::Port;
pub use launch::{Fabric, Options};
pub use transitions::transitions;
