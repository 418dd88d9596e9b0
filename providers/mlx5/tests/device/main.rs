//! Plays the device against plain memory. These tests need no libmlx5, and run on any CPU.

mod bench;
mod completions;
mod descriptions;
mod doorbells;
mod requests;
