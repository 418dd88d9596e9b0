//! immring's provider for the Linux soft-RoCE driver, rxe.
//!
//! [`QueuePair`] and [`CompletionQueue`] fill and read the rings that the kernel maps into a
//! process, without std or an allocator. What needs a system call goes through [`Doorbell`] and
//! [`Alarm`].
//!
//! With the feature `std`, `Rxe` creates and maps the queues.

#![no_std]

#[cfg(feature = "std")]
extern crate std;

mod completion_queue;
mod description;
#[cfg(feature = "std")]
mod driver;
mod handover;
mod queue_pair;
mod ring;

pub use completion_queue::{Alarm, CompletionQueue};
pub use description::{BadDescription, CompletionQueueDescription, QueuePairDescription, Ring};
#[cfg(feature = "std")]
pub use driver::{MappedCq, MappedQp, Rxe};
pub use handover::{Queues, attach};
pub use queue_pair::{Doorbell, QueuePair};
