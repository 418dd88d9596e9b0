//! immring's provider for memory that two processors share: two processes, or two cores of a DPU.
//!
//! Each end has a [`Segment`] that the other writes to, and a *window*: one registration, usually
//! its message ring, that the other has mapped too. A request takes one of two ways:
//!
//! - A [`Port`] copies a WRITE to the peer's window, and a short SEND, straight to where they
//!   belong. It takes no lock, and the peer takes no part.
//! - An [`Engine`] passes all else through the segments in pieces. The peer's engine checks each
//!   against its [`Keys`] and carries it out, as a NIC would.
//!
//! Polling the port runs its engine. To have it run while the application is busy elsewhere, put
//! it behind a [`Lock`] and call [`Engine::serve`] from another thread or an interrupt.
//!
//! Nothing in a segment is trusted. A peer that scribbles on one ends its own connection, with
//! [`Status::BadResponse`].
//!
//! ```
//! use core::ptr::NonNull;
//! use immring_core::Region;
//! use immring_core::provider::{Access, CompletionQueue, Event, Flags, Local, QueuePair, Source};
//! use immring_shm::{Engine, Layout, Port, Receive, Registration, Request, Segment};
//!
//! const LAYOUT: Layout = Layout::SMALLEST;
//! #[repr(align(128))]
//! struct Shared([u8; LAYOUT.bytes()]);
//!
//! let mut shared = [Shared([0; _]), Shared([0; _])];
//! // SAFETY: each is zeroed, aligned and long enough, and outlives both ports.
//! let [a, b] = shared.each_mut().map(|it| unsafe { Segment::new(NonNull::from(&mut it.0).cast(), LAYOUT) });
//!
//! let mut text = *b"hello.....";
//! let region = Region { start: NonNull::from(&mut text).cast(), len: 10, addr: 0, key: 1 };
//! // SAFETY: nothing else touches the text while the ports are in use.
//! let keys = [unsafe { Registration::new(region, Access::LOCAL_WRITE) }];
//! let [mut a, mut b] = [(a, b), (b, a)].map(|(own, peer)| {
//!     let engine = Engine::new(own, &keys[..], (), [Request::EMPTY; 4]);
//!     let mut port = Port::new(0, engine, [Receive::EMPTY; LAYOUT.receives()]).unwrap();
//!     // SAFETY: there is no window.
//!     unsafe { port.connect(peer, None) };
//!     port
//! });
//!
//! // SAFETY: both queues are empty, and both spans are registered.
//! unsafe {
//!     b.post_recv(Local { addr: 5, len: 5, key: 1 });
//!     a.send(Source::Registered(Local { addr: 0, len: 5, key: 1 }), Flags::empty());
//! }
//! a.ring()?;
//! assert_eq!(b.poll().unwrap().event, Event::Received(5));
//! assert_eq!(&text, b"hellohello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![no_std]

mod doorbell;
mod engine;
mod handle;
mod keys;
mod lane;
mod outlet;
mod port;
mod prefetch;
mod requester;
mod responder;
mod segment;

pub use doorbell::{Doorbell, Sleeper};
pub use engine::{Engine, Lock};
pub use handle::{Handle, SharedPort};
pub use keys::{Keys, Registration};
pub use port::{Port, Receive};
pub use requester::Request;
pub use segment::{BadLayout, Layout, Segment};

use immring_core::provider::Status;

/// The failure for anything in a segment that no correct peer would have put there.
const GARBLED: Status = Status::BadResponse;
