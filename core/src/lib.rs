//! The immring protocols, provider traits and queue layouts, without std or an allocator.
//!
//! Programs with an operating system use the `immring` crate, which connects and waits for
//! them. This crate is for firmware, and for authors of providers. It has no clock and no
//! globals, and nothing in it blocks.
//!
//! - [`Setup`] exchanges HELLOs over a connected [`provider::QueuePair`], and yields a [`Link`].
//! - [`Link`] sends and receives messages, in memory that the caller sizes with [`Params`].
//! - `Stream`, with the feature `embedded-io`, turns a link into a stream of bytes.
//! - [`latest`] turns a link into a latest-value channel.
//! - [`transfer`] adds bulk READs, WRITEs and atomics, and [`buffers`] makes them safe on static
//!   memory.
//! - [`demux`] puts many links on one completion queue.
//! - [`handover`] moves a live link from a host to firmware.
//! - [`racy`] copies memory that a peer may be writing.
//!
//! ```
//! use immring_core::provider::{CompletionQueue, QueuePair};
//! use immring_core::{Error, Link};
//!
//! /// Returns one message to its sender, if there is one and room for it.
//! fn echo<Q: QueuePair, C: CompletionQueue>(link: &Link<Q, C>) -> Result<(), Error> {
//!     let mut slot = link.try_reserve(link.max_message())?;
//!     if let Some(message) = link.try_recv()? {
//!         message.copy_to(0, &mut slot);
//!         slot.truncate(message.len());
//!         slot.commit();
//!     }
//!     link.try_flush()
//! }
//! ```

#![no_std]
#![cfg_attr(miri, feature(core_intrinsics), allow(internal_features))]
#![warn(clippy::missing_errors_doc)]

pub mod buffers;
pub mod demux;
mod error;
mod flow;
pub mod handover;
pub mod latest;
pub mod layout;
mod link;
mod memory;
mod params;
pub mod provider;
pub mod racy;
mod stats;
#[cfg(feature = "embedded-io")]
mod stream;
mod terms;
pub mod transfer;
mod wire;

pub use error::{Error, SetupError, Violation};
#[cfg(feature = "inspect")]
#[doc(hidden)]
pub use link::Snapshot;
pub use link::{Link, Message, Role, Setup, Slot};
pub use memory::{Memory, Region};
pub use params::{Notify, Params, Service};
pub use stats::Stats;
#[cfg(feature = "embedded-io")]
pub use stream::Stream;
pub use terms::Mode;
