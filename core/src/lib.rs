//! The immring protocols, provider traits and queue layouts, without std or an allocator.

#![no_std]

pub mod layout;
pub mod provider;
