//! Flow-controlled message channels over RDMA, or without it over TCP or shared memory.
//!
//! A [`Channel`] is to RDMA what a `TcpStream` is to TCP, except that it keeps the boundaries of
//! messages. [`Channel::connect`] and [`Listener`] pick the device and its provider from the
//! address. To do without a device, choose another [`Transport`], in the [`Config`] or with the
//! variable `IMMRING_TRANSPORT`. [`Channel::pair`] gives two ends in one process.
//!
//! ```
//! use immring::{Channel, Config};
//!
//! let (client, server) = Channel::pair(&Config::new())?;
//! client.send(b"hello")?;
//! client.shutdown()?;
//! while let Some(message) = server.recv()? {
//!     assert_eq!(message.to_vec(), b"hello");
//! }
//! # Ok::<(), immring::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Send many small messages as one | [`Channel::reserve`] and [`Channel::flush`] |
//! | Use `Read` and `Write` | [`Stream`] |
//! | Send and receive on different threads | [`Channel::split`] |
//! | Wait in your own event loop | [`Channel::arm`] |
//! | Serve many peers on one thread | [`Hub`] |
//! | Use `async` | the `tokio` module, behind the feature of that name |
//! | Publish state, of which only the newest matters | [`latest`] |
//! | Move large buffers, or pages of your own memory, without copying | [`transfer`] |
//! | Bring your own protocol, on a bare queue pair | [`driver`] |
//! | Carry channels on something else | [`transport`] |

#![warn(clippy::missing_errors_doc)]
#![allow(clippy::result_large_err, reason = "a refused transfer comes back without an allocation")]

mod address;
mod config;
mod error;
mod process;

// The four floors. Each uses only those below it.
mod front;

mod connection;

mod reactor;

pub mod transport;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use address::resolve;
pub use config::{Config, Wait};
pub use connection::Interest;
pub use connection::transfer::{Domain, Region};
pub use error::{Error, ErrorKind, Result};
pub use front::abort::AbortHandle;
pub use front::channel::Channel;
pub use front::connect::Connecting;
pub use front::handover::{Handover, NotHandedOver};
pub use front::hub::{ChannelId, Event, Hub, HubHandover, HubNotHandedOver};
pub use front::listener::Listener;
pub use front::message::Message;
pub use front::shared::{SharedMessage, SharedSlot};
pub use front::split::{Receiver, Sender};
pub use front::stream::{Stream, StreamReader};
#[cfg(feature = "tokio")]
pub use front::tokio;
pub use front::{driver, latest, transfer};
pub use immring_core::{Mode, Notify, Slot, Stats};
pub use immring_verbs::{Bootstrap, Limit, Mtu};
pub use transport::Transport;
pub use transport::rdma::Provider;

/// No lock of this crate is held while the application's code runs, so poison means nothing.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
