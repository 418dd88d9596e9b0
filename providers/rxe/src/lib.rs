//! immring's provider for the Linux soft-RoCE driver, rxe.
//!
//! [`QueuePair`] and [`CompletionQueue`] fill and read the rings that the kernel maps into a
//! process, without std or an allocator. What needs a system call goes through [`Doorbell`] and
//! [`Alarm`].

#![no_std]

mod completion_queue;
mod description;
mod queue_pair;
mod ring;

pub use completion_queue::{Alarm, CompletionQueue};
pub use description::{BadDescription, CompletionQueueDescription, QueuePairDescription, Ring};
pub use queue_pair::{Doorbell, QueuePair};
