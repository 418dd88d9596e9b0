//! What the example programs share. Each runs on bare-metal RISC-V, with no operating system, heap
//! or threads. Run them with `cargo xtask cross firmware`.
//!
//! A product has a host and peers elsewhere, and a real NIC. Here they take turns with the firmware
//! on the one core, and the NIC is a model.

#![no_std]

pub mod echo;
pub mod peer;
pub mod platform;
