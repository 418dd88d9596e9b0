//! The `immring` crate for C. `include/immring_host.h` is generated from these modules, so their
//! documentation speaks to C programmers.
//!
//! Once released, nothing here changes: a new release adds functions, statuses, settings and flags,
//! and members at the end of a struct that starts with its size. Those must make it longer, and so
//! cannot live in its padding.
//!
//! # Safety
//!
//! Every pointer is null or as the header describes it, and threads keep to the header's rules.

#![allow(clippy::missing_safety_doc, reason = "one contract holds for every function")]

mod arguments;

// In the header's order.
pub mod status;

pub mod config;

pub mod connect;

pub mod channel;

pub mod messages;

pub mod memory;

pub mod transfer;
