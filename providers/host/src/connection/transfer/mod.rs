//! The memory that transfers move, and the operations that start and finish them.

mod buffer;
mod claims;
mod domain;
mod grant;
mod operations;
mod outcome;
mod pages;
mod region;
mod request;
mod sinks;

pub use immring_core::transfer::{Refusal, Token};

pub use self::buffer::Buffer;
pub use self::domain::Domain;
pub use self::grant::{Grant, Rights, SharedBuffer};
pub(crate) use self::operations::Collector;
pub(super) use self::operations::Started;
pub use self::outcome::{Finished, Rejected, TransferId};
pub use self::region::{Region, Slice};
pub use self::request::Transfer;
