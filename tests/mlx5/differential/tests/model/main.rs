//! The mlx5 provider on the device model, with unmodified libmlx5 as the judge.

mod completions;
mod conformance;
mod faults;
mod library;
mod loopback;
mod no_calls;
mod request;
mod requests;
mod setup;
mod sharing;
