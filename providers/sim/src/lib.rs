//! A deterministic in-memory RDMA device, without std or an allocator.
//!
//! A [`Fabric`] is two connected queue pairs and the link between them. It does whatever verbs
//! allows and its [`Options`] ask for, and names every breach of the rules as a [`Violation`].
//!
//! ```
//! use core::cell::RefCell;
//! use immring_core::provider::{Access, CompletionQueue, Event, Flags, QueuePair, Source};
//! use immring_sim::{Fabric, Options, Side, open};
//!
//! let mut inbox = [0u8; 5];
//! let fabric = RefCell::new(Fabric::new(Options::default())?);
//! let (mut sender, _) = open(&fabric, Side::A);
//! let (mut receiver, mut completions) = open(&fabric, Side::B);
//! // SAFETY: `inbox` outlives the fabric, and is left alone until the receive completes.
//! unsafe {
//!     let start = inbox.as_mut_ptr();
//!     let region = fabric.borrow_mut().register(Side::B, start, 5, Access::LOCAL_WRITE)?;
//!     receiver.post_recv(region.local(0, 5));
//!     sender.send(Source::Inline(b"hello"), Flags::empty());
//! }
//! sender.ring()?;
//! assert_eq!(completions.poll().map(|done| done.event), Some(Event::Received(5)));
//! assert_eq!(&inbox, b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![no_std]
#![warn(clippy::missing_errors_doc)]

mod delivery;
mod dice;
mod endpoint;
mod fabric;
mod handles;
mod memory;
mod options;
mod placement;
mod report;
mod schedule;
mod send_queue;

pub use fabric::{Fabric, Side};
pub use handles::{SharedFabric, SimCompletionQueue, SimQueuePair, open};
pub use memory::{Keys, Region};
pub use options::{Options, Transport};
pub use report::{Counters, Error, Violation};
