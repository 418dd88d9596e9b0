//! Flow-controlled message channels over RDMA.
//!
//! A [`Channel`] is to RDMA what a `TcpStream` is to TCP, except that it keeps the boundaries of
//! messages. [`Channel::connect`] and [`Listener`] pick the device and its provider from the
//! address; [`Channel::pair`] needs no device at all.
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
//! | Move large buffers without copying | [`transfer`] |

mod channel;
mod config;
mod connect;
mod device;
mod error;
mod handover;
mod hub;
pub mod latest;
mod os;
mod shared;
mod split;
mod stream;
#[cfg(feature = "tokio")]
pub mod tokio;
pub mod transfer;

pub use channel::{Channel, Interest, Message};
pub use config::{Config, Wait};
pub use connect::{Connecting, Listener};
pub use device::Provider;
pub use error::{Error, ErrorKind, Result};
pub use handover::{Handover, NotHandedOver};
pub use hub::{ChannelId, Event, Hub};
pub use immring_core::{Mode, Notify, Slot, Stats};
pub use immring_verbs::{Bootstrap, Mtu};
pub use shared::{SharedMessage, SharedSlot};
pub use split::{Receiver, Sender};
pub use stream::{Stream, StreamReader};
