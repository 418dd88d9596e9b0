//! Channels for the tokio runtime, which must have its I/O driver enabled.
//!
//! ```
//! use immring::Config;
//! use immring::tokio::Channel;
//!
//! # tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
//! let (client, server) = Channel::pair(&Config::new())?;
//! client.send(b"ping").await?;
//! assert_eq!(server.recv().await?.unwrap().to_vec(), b"ping");
//! tokio::try_join!(client.close(), server.close())?;
//! # Ok::<(), immring::Error>(()) })?;
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! # Cancel safety
//!
//! Every future of an open channel, and [`Listener::accept`], takes effect only in the poll that
//! completes it, or else can be repeated. Dropping one, as `select!` and `timeout` do, loses and
//! repeats nothing; [`Channel::transfer`] says where its memory goes. Dropping [`Channel::connect`] gives the attempt up.
//!
//! Tasks that wait to send, or to receive, are served in the order in which they came. As with
//! tokio's own channels, a future that has begun to wait holds up those behind it until it is
//! polled or dropped.
//!
//! Polled mode is refused, since it cannot wake a task. The settings for waiting and the
//! channel's own timeouts do not apply: use `tokio::time::timeout`.

mod channel;
mod listener;
mod stream;
mod transfer;

use std::os::fd::AsRawFd;
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use self::channel::Channel;
pub use self::listener::Listener;
pub use self::stream::Stream;
use crate::reactor::Reactor;
use crate::{Connecting, Error, Result};

/// Owns one descriptor, the same for its whole life.
trait OneDescriptor: AsRawFd {}
impl OneDescriptor for Arc<Reactor> {}
impl OneDescriptor for Connecting {}
impl OneDescriptor for crate::Listener {}

fn register<T: OneDescriptor>(source: T) -> Result<AsyncFd<T>> {
    // SAFETY: the source keeps its descriptor open, and never changes it.
    unsafe { AsyncFd::register_with_interest(source, Interest::READABLE) }
        .map_err(|refused| reactor_error(refused.into()))
}

fn reactor_error(cause: std::io::Error) -> Error {
    Error::os("wait through tokio", cause)
}
