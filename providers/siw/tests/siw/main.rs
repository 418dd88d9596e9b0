//! These tests play the kernel against ring memory, by the offsets of `siw-abi.h`.

#![allow(clippy::undocumented_unsafe_blocks, reason = "no device follows these addresses")]

mod completions;
mod kernel;
mod overtaking;
mod requests;
