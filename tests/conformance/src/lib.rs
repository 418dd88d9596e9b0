//! One suite that every provider passes.

mod harness;

pub use harness::{End, Expected, Harness, Keys, Shape};
