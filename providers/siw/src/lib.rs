//! immring's provider for the Linux soft-iWARP driver, siw.
//!
//! [`QueuePair`] and [`CompletionQueue`] fill and read the rings that the kernel maps into a
//! process, without std or an allocator. What needs a system call goes through [`Doorbell`].
//!
//! With the feature `std`, `Siw` creates and maps the queues.
//!
//! Plain memory can stand in for the kernel's:
//!
//! ```
//! use immring_core::provider::CompletionQueue as _;
//! use immring_siw::{CompletionQueue, CompletionQueueDescription, Ring};
//!
//! // Four entries of 32 bytes, and the word that arms the queue.
//! let mut mapping = [0u64; 4 * 4 + 1];
//! let ring = Ring { entries: mapping.as_mut_ptr().cast(), slots: 4 };
//! let description = CompletionQueueDescription { ring, polled: 0 };
//! // SAFETY: the memory is an empty ring of that shape, and outlives the queue.
//! let mut queue = unsafe { CompletionQueue::new(description, ()) }?;
//! assert_eq!(queue.poll(), None);
//! queue.arm()?;
//! assert_ne!(mapping[4 * 4], 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![no_std]
#![warn(clippy::missing_errors_doc)]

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
