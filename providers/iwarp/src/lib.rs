//! iWARP on any byte stream, without std, an allocator, a clock or a socket.
//!
//! A [`Connection`] speaks MPA, DDP and RDMAP (RFC 5044, 5041, 5040 and 6581), with the
//! immediates and atomics of RFC 7306. It works only inside its caller's calls, on what those lend
//! it: a [`Stream`], the [`Memory`] that keys open, and scratch space. Put them behind a
//! [`Device`], and [`open`] yields the two provider traits. With the feature `embedded-io`,
//! `EmbeddedIo` makes a stream of anything that has that crate's traits.
//!
//! ```
//! use core::{cell::RefCell, mem::MaybeUninit};
//! use immring_core::Role;
//! use immring_iwarp::{Connection, Device, Io, KeySlot, KeyTable, Options, Slot, Stream};
//!
//! struct Nic<S> {
//!     connection: RefCell<Connection<[Slot; 16]>>,
//!     keys: RefCell<KeyTable<[KeySlot; 4]>>,
//!     socket: RefCell<S>,
//! }
//!
//! // SAFETY: it always lends the same connection, and calls nothing else.
//! unsafe impl<S: Stream> Device for Nic<S> {
//!     type Slots = [Slot; 16];
//!
//!     fn with<R>(&self, call: impl FnOnce(&mut Connection<Self::Slots>) -> R) -> R {
//!         call(&mut self.connection.borrow_mut())
//!     }
//!
//!     fn with_io<R>(&self, call: impl FnOnce(&mut Connection<Self::Slots>, Io<'_>) -> R) -> R {
//!         let (mut socket, keys) = (self.socket.borrow_mut(), self.keys.borrow());
//!         let mut scratch = MaybeUninit::<[u8; 1024]>::uninit();
//!         self.with(|connection| call(connection, Io::new(&mut *socket, &*keys, &mut scratch)))
//!     }
//! }
//!
//! fn accept<S: Stream>(socket: S) {
//!     let connection = Connection::new(Role::Acceptor, [Slot::EMPTY; 16], Options::default());
//!     let keys = KeyTable::new([KeySlot::EMPTY; 4]);
//!     let nic = Nic { connection: connection.into(), keys: keys.into(), socket: socket.into() };
//!     let (queue_pair, completions) = immring_iwarp::open(&nic);
//!     // Register a link's memory in `nic.keys`, and pass both queues to `immring_core::Setup`.
//! }
//! ```

#![no_std]

mod atomic;
mod batch;
mod connection;
#[cfg(feature = "embedded-io")]
mod embedded;
mod failure;
mod handles;
mod io;
mod keys;
mod opening;
mod queues;
mod receive;
mod transmit;
mod wire;

pub use connection::{Connection, Options};
#[cfg(feature = "embedded-io")]
pub use embedded::EmbeddedIo;
pub use failure::{Breach, Failure, Mismatch, Terminate};
pub use handles::{Device, IwarpCompletionQueue, IwarpQueuePair, open};
pub use io::{Closed, Io, Span, Stream};
pub use keys::{Denied, KeySlot, KeyTable, Memory};
pub use queues::Slot;
pub use wire::MAX_FRAME;
