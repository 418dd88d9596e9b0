//! Stopping a channel from outside.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Waker;

use crate::Channel;
#[cfg(doc)]
use crate::ErrorKind;
use crate::reactor::Sources;
use crate::transport::waker;

/// Lets any thread cut a channel. It stays valid when the channel is split, wrapped in a stream or
/// handed to tokio, and does nothing once the channel is gone.
///
/// ```
/// # let (channel, _peer) = immring::Channel::pair(&immring::Config::new())?;
/// let handle = channel.abort_handle();
/// let receiving = std::thread::spawn(move || channel.recv().map(drop));
/// handle.abort();
/// assert_eq!(receiving.join().unwrap().unwrap_err().kind(), immring::ErrorKind::Aborted);
/// # Ok::<(), immring::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct AbortHandle {
    requested: Arc<AtomicBool>,
    waker: Waker,
}

impl AbortHandle {
    /// Releases every blocked call with [`ErrorKind::Aborted`], and never waits itself. If none is
    /// blocked, the channel is cut by the next call that waits or finds nothing to do. The peer sees
    /// a disconnection.
    pub fn abort(&self) {
        self.requested.store(true, SeqCst);
        self.waker.wake_by_ref();
    }
}

impl Channel {
    /// A handle with which another thread can stop the channel.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle {
            requested: self.connection.abort_flag().clone(),
            waker: waker(self.connection.subscription.watcher(Sources::CONNECTION)),
        }
    }
}
