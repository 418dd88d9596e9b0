//! Owned rdma-core objects, connection set-up, and a provider for any NIC.
//!
//! Applications use the `immring` crate. This one is for those who write a provider, by
//! implementing [`Driver`], or who drive one themselves.
//!
//! Every object keeps alive what it was made from, so any order of dropping tears down in the
//! order that devices need. The exception is posted memory: stop the queue pair before dropping
//! the [`Region`]s that its requests name. In a forked child, inherited objects are unusable and
//! dropping them does nothing.
//!
//! ```
//! use immring_verbs::{Context, device_names};
//!
//! match device_names() {
//!     Ok(names) => {
//!         for name in names {
//!             println!("{name}: {:?}", Context::open(&name).map(|context| context.device().kind));
//!         }
//!     }
//!     Err(error) => eprintln!("{error}"),
//! }
//! ```

#![warn(clippy::missing_errors_doc)]

mod channel;
// Shared with the rxe and siw crates, which is why they pin this one's version. Not API.
#[doc(hidden)]
pub mod command;
mod connect;
mod context;
mod device;
mod domain;
mod driver;
mod error;
mod events;
mod fork;
mod interfaces;
mod limits;
mod mapping;
mod ordering;
mod os;
mod plain;
mod port;
mod queues;
mod quirks;
mod region;
mod removal;
// Shared with the host crate. Not API.
#[doc(hidden)]
pub mod threads;

pub use channel::CompletionChannel;
// For the fuzzer. Not API.
#[doc(hidden)]
pub use connect::frame::Frame;
pub use connect::frame::FrameError;
// For the host crate. Not API.
#[doc(hidden)]
pub use connect::interface_addresses;
pub use connect::{Bootstrap, Connection, Listener, Options, SharedEvents};
pub use context::{Context, device_names};
pub use device::{Device, DeviceLimits, DriverKind, Transport};
pub use domain::ProtectionDomain;
pub use driver::{DeviceCq, DeviceQp, Driver, QpMaker, QueueSizes};
pub use error::{Error, Result};
pub use events::{AsyncFailure, Observer, Watch};
pub use fork::{Epoch, Generation};
pub use limits::Limit;
pub use mapping::{Mapping, page_size};
pub use ordering::WriteOrder;
pub use plain::{Plain, PlainCq, PlainQp};
pub use port::{Gid, GidKind, LinkLayer, Mtu, Port, PortState};
pub use queues::{LibraryCq, LibraryQp};
pub use rdma_core_sys as sys;
pub use region::{Region, Usage, fresh_address, locked_memory_limit};
