//! immring's provider for ConnectX and BlueField queues.
//!
//! [`Mlx5QueuePair`] and [`Mlx5CompletionQueue`] write and read the device's rings themselves,
//! and need neither std nor an allocator. Each attaches to queues that something else created,
//! from a plain description, and reaches the device through a [`Platform`]. With the feature
//! `std`, `Mlx5` creates the queues through libibverbs and libmlx5.
//!
//! Firmware calls [`attach`] with the description of a link that its host has handed over.
//!
//! This crate has run on a model of the device under NVIDIA's libmlx5, never on hardware.
//!
//! Plain memory can stand in for a completion queue:
//!
//! ```
//! use immring_core::provider::CompletionQueue;
//! use immring_mlx5::{CompletionQueueDescription, Mlx5CompletionQueue, Native};
//!
//! #[repr(align(64))]
//! struct Ring([[u8; 64]; 4]);
//! let (mut ring, mut record, mut register) = (Ring([[0xf0; 64]; 4]), [0u32; 2], 0u64);
//! let description = CompletionQueueDescription {
//!     ring: (&raw mut ring).expose_provenance() as u64,
//!     record: (&raw mut record).expose_provenance() as u64,
//!     register: (&raw mut register).expose_provenance() as u64,
//!     number: 7,
//!     entries: 4,
//!     entry_bytes: 64,
//!     ..Default::default()
//! };
//! // SAFETY: the memory is as described, and outlives the queue.
//! let mut queue = unsafe { Mlx5CompletionQueue::attach(&description, Native) }?;
//! assert_eq!(queue.poll(), None);
//! queue.arm()?;
//! assert_eq!(register.to_ne_bytes(), [0, 0, 0, 0, 0, 0, 0, 7]);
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
mod handover;
mod platform;
mod queue_pair;
mod record;
mod send_ring;

pub use completion_queue::Mlx5CompletionQueue;
pub use description::{CompletionQueueDescription, DescriptionError, Field, QueuePairDescription};
#[cfg(feature = "std")]
pub use driver::{HostedCq, HostedQp, Mlx5};
pub use handover::{Mlx5Link, Queues, attach};
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64"))]
pub use platform::Native;
pub use platform::{IndexDoorbell, Platform};
pub use queue_pair::Mlx5QueuePair;
