//! Many links on one completion queue, in the caller's memory.
//!
//! Whichever link polls sorts the queue's entries into an inbox for each, and lists those that got
//! any. So no completion is lost, and idle links are never looked at.
//!
//! [`SharedQueue`] is all that firmware needs. [`Inboxes`] is the sorting by itself, for those who
//! have several queues or can allocate.
//!
//! ```
//! use immring_core::demux::{Member, Ready, SharedQueue};
//! use immring_core::provider::{CompletionQueue, QueuePair};
//! use immring_core::{Error, Link};
//!
//! /// Each link's tag is its index.
//! fn serve<Q: QueuePair, C: CompletionQueue>(
//!     queue: &SharedQueue<'_, C>,
//!     links: &[Link<Q, Member<'_, C>>],
//!     wait_for_interrupt: fn(),
//! ) -> Result<(), Error> {
//!     let mut is_armed = false;
//!     loop {
//!         while let Some(ready) = queue.next_ready() {
//!             match ready {
//!                 Ready::Link(tag) => while let Ok(Some(_message)) = links[tag].try_recv() {},
//!                 Ready::Stray(stray) => return Err(Error::Stray { queue: stray.queue }),
//!             }
//!         }
//!         if is_armed {
//!             wait_for_interrupt();
//!             queue.event_received();
//!         } else {
//!             queue.arm()?;
//!         }
//!         is_armed = !is_armed;
//!     }
//! }
//! ```

mod inboxes;
mod shared;

pub use self::inboxes::{Entry, Inbox, Inboxes, Table};
pub use self::shared::{JoinError, Member, Ready, Shareable, SharedQueue};
