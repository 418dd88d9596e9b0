//! immring's provider for the Linux soft-iWARP driver, siw.
//!
//! [`QueuePair`] and [`CompletionQueue`] fill and read the rings that the kernel maps into a
//! process, without std or an allocator. What needs a system call goes through [`Doorbell`].

#![no_std]

mod completion_queue;
mod description;
mod progress;
mod queue_pair;
mod ring;

pub use completion_queue::CompletionQueue;
pub use description::{BadDescription, CompletionQueueDescription, QueuePairDescription, Ring};
pub use progress::Progress;
pub use queue_pair::{Doorbell, QueuePair};
