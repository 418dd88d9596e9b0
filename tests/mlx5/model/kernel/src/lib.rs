//! A stand-in for the kernel's uverbs and mlx5 drivers, loaded with `LD_PRELOAD`.
//!
//! It intercepts the few C library calls by which libibverbs reaches the kernel,
//! and describes the objects that they create to the NIC of `immring-mlx5-nic`.
//! Each process has its own NIC, joined to the others by sockets.

mod abi;
mod call;
mod commands;
#[allow(unreachable_pub, reason = "the launcher exports part of it")]
mod contract;
mod control;
mod device;
mod events;
mod fabric;
mod hooks;
mod identity;
mod ioctl;
mod modify;
mod process;
mod queues;
mod removal;
mod report;
mod settings;
mod uars;
