//! Waiting for any of several things, here or in the application's event loop.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use bitflags::bitflags;
use immring_core::Error as LinkError;

use super::{Channel, pinned};
use crate::Result;
use crate::config::polled_cannot_wake;
use crate::os::Deadline;

bitflags! {
    /// Calls that would not block. One that would fail counts as ready.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Interest: u8 {
        /// [`Channel::try_recv`].
        const READABLE = 1;
        /// [`Channel::try_flush`], and the [`Channel::try_send`] or [`Channel::try_reserve`] that
        /// was last refused.
        const WRITABLE = 2;
        /// [`Channel::try_finish`], with a transfer to report.
        const FINISHED = 4;
        /// [`Channel::try_close`], once that has been called.
        const CLOSED = 8;
    }
}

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
        let attempt = || match self.ready(interest) {
            ready if !ready.is_empty() => Ok(Some(ready)),
            _ if interest == Interest::READABLE && self.link.is_pinned() => Ok(None),
            _ => Err(LinkError::WouldBlock),
        };
        self.block("wait", &Cell::new(timeout), attempt)?.ok_or_else(pinned)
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
    pub fn arm(&self, interest: Interest) -> Result<Interest> {
        self.check_process()?;
        if self.recv_mode().is_polled() {
            return Err(polled_cannot_wake());
        }
        self.attend(Deadline::Now)?;
        self.arm_queue()?;
        Ok(self.ready(interest))
    }

    /// The checks that take completions come first, so that none changes an answer already given.
    fn ready(&self, interest: Interest) -> Interest {
        if self.link.poll().is_err() {
            return interest;
        }
        let blocks = |attempt: Result<(), LinkError>| attempt == Err(LinkError::WouldBlock);
        let flushed = interest.contains(Interest::WRITABLE) && !blocks(self.link.try_flush());
        let mut ready = Interest::empty();
        ready.set(
            Interest::CLOSED,
            interest.contains(Interest::CLOSED)
                && self.closing.get()
                && !blocks(self.attempt_close()),
        );
        ready.set(Interest::WRITABLE, flushed && self.link.is_writable(self.refused_len.get()));
        ready.set(Interest::READABLE, self.link.is_readable());
        ready.set(Interest::FINISHED, self.link.has_finished());
        ready & interest
    }
}

/// See [`Channel::arm`].
impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
