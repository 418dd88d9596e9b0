//! The cases, by the part of the provider traits that they test.

pub(crate) mod arming;
pub(crate) mod driver_level;
pub(crate) mod errors;
pub(crate) mod fast_path;
pub(crate) mod operations;
pub(crate) mod ordering;
pub(crate) mod queues;

use immring_core::provider::Flags;

const QUIET: Flags = Flags::empty();
const SIGNALLED: Flags = Flags::SIGNALLED;
