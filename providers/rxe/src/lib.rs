//! immring's provider for the Linux soft-RoCE driver, rxe.
//!
//! [`QueuePair`] and [`CompletionQueue`] fill and read the rings that the kernel maps into a
//! process, without std or an allocator. What needs a system call goes through [`Doorbell`] and
//! [`Alarm`].
//!
//! With the feature `std`, `Rxe` creates and maps the queues.
//!
//! Plain memory can stand in for the kernel's:
//!
//! ```
//! use immring_core::provider::CompletionQueue as _;
//! use immring_rxe::{Alarm, CompletionQueue, CompletionQueueDescription, Ring};
//!
//! struct NoSleeping;
//! impl Alarm for NoSleeping {
//!     fn arm(&mut self) -> Result<(), i32> {
//!         Err(95)
//!     }
//! }
//!
//! let mut mapping = [0u64; 128];
//! let ring = Ring { header: mapping.as_mut_ptr().cast(), slots: 4, slot_size: 64 };
//! let description = CompletionQueueDescription { ring, polled: 0 };
//! // SAFETY: the memory is an empty ring of that shape, and outlives the queue.
//! let mut queue = unsafe { CompletionQueue::new(description, NoSleeping) }?;
//! assert_eq!(queue.poll(), None);
//! # Ok::<(), immring_rxe::BadDescription>(())
//! ```

#![no_std]
#![warn(clippy::missing_errors_doc)]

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
