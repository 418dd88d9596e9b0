//! The conformance suite, run on each provider.

mod broken;
mod mlx5;
mod plain;
mod shm;
mod sim;
mod soft;
