//! immring's provider for the Linux soft-iWARP driver, siw.
//!
//! [`QueuePair`] and [`CompletionQueue`] fill and read the rings that the kernel maps into a
//! process, without std or an allocator. What needs a system call goes through [`Doorbell`].
//!
//! With the feature `std`, `Siw` creates and maps the queues.

#![no_std]

#[cfg(feature = "std")]
extern crate std;

mod completion_queue;
mod description;
#[cfg(feature = "std")]
mod driver;
mod progress;
mod queue_pair;
mod ring;

pub use completion_queue::CompletionQueue;
pub use description::{BadDescription, CompletionQueueDescription, QueuePairDescription, Ring};
#[cfg(feature = "std")]
pub use driver::{MappedCq, MappedQp, Siw};
pub use progress::Progress;
pub use queue_pair::{Doorbell, QueuePair};
