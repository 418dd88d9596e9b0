//! Waiting for any of several things, here or in the application's event loop.

#![forbid(unsafe_code)]

use std::time::Duration;

use super::descriptor;
use super::wait::Clocks;
use crate::connection::{Call, Obstacle};
use crate::{Channel, Interest, Result};

impl Channel {
    /// Blocks until something of `interest` is ready, and returns what is.
    ///
    /// Two ends that both send without receiving fill each other's rings and wait for ever, as
    /// with TCP. Use [`try_send`](Self::try_send), and wait here for readable or writable.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Pinned`](crate::ErrorKind::Pinned), as for [`recv`](Self::recv), if the only
    /// interest is [`Interest::READABLE`]:
    ///
    /// ```
    /// use immring::{Channel, Config, ErrorKind, Interest};
    ///
    /// let (peer, channel) = Channel::pair(&Config::new().ring_size(4096))?;
    /// let mut held = Vec::new();
    /// while peer.try_send(&[0; 1024]).is_ok() {
    ///     held.push(channel.recv()?);
    /// }
    /// # let timeout = Some(std::time::Duration::from_secs(5));
    /// assert_eq!(channel.wait(Interest::READABLE, timeout).unwrap_err().kind(), ErrorKind::Pinned);
    /// # Ok::<(), immring::Error>(())
    /// ```
    pub fn wait(&self, interest: Interest, timeout: Option<Duration>) -> Result<Interest> {
        let call = if interest == Interest::READABLE { Call::Receive } else { Call::Wait };
        let attempt = || Some(self.connection.ready(interest)).filter(|ready| !ready.is_empty());
        self.block(Clocks::with_timeout(call, timeout), || attempt().ok_or(Obstacle::WouldBlock))
    }

    /// Prepares to sleep on the channel's descriptor, and returns what is ready already.
    ///
    /// If that is nothing, the descriptor becomes readable when this changes, or when the channel
    /// needs attention. Make this the **last** call on the channel before each sleep, and call
    /// it again after every wake-up: then none can be lost. Register the descriptor for reading
    /// only, whatever the interest. Level and edge triggering both work.
    ///
    /// ```
    /// use immring::{Channel, Config, Interest};
    /// # let (peer, channel) = Channel::pair(&Config::new())?;
    /// # peer.send(b"hello")?;
    /// # fn sleep_until_readable(_: impl std::os::fd::AsFd) { unreachable!() }
    ///
    /// while channel.arm(Interest::READABLE)?.is_empty() {
    ///     sleep_until_readable(&channel); // epoll, mio, poll ...
    /// }
    /// assert!(channel.try_recv()?.is_some());
    /// # Ok::<(), immring::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`](crate::ErrorKind::Unsupported) in polled mode.
    #[inline]
    pub fn arm(&self, interest: Interest) -> Result<Interest> {
        self.connection.begin_call()?;
        self.connection.ready_or_armed(interest)
    }
}

descriptor! {
    /// See [`Channel::arm`]. The channels of a [`Hub`](crate::Hub) all have the hub's.
    Channel, |channel| channel.connection.reactor()
}
