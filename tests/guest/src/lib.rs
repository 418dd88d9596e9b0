//! QEMU guests that run this machine's programs on the kernel's rxe and siw drivers.
//!
//! A guest sees the host's files under a layer in memory, so its writes never reach the host.
//! It has no network, except the private link of [`Guest::boot_pair`].

pub mod cache;
mod guest;
mod image;
mod job;
mod machine;
pub mod packages;
mod qemu;
pub mod tool;
#[path = "agent/wire.rs"]
mod wire;

pub use guest::{Device, Guest, Options, RXE, SIW, inside_guest};
pub use image::PACKAGES;
pub use job::{Job, Stdin, TimedOut};

/// Why this machine cannot do something. Unlike other errors, it says nothing against immring.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(pub String);
