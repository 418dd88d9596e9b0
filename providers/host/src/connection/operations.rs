//! What every front can ask of a connection. Each is one attempt, and never waits.

use std::io::IoSlice;

use bitflags::bitflags;
use immring_core::{Message, Slot};

use super::{Attempt, Connection, Obstacle};
use crate::{Error, ErrorKind, Result};

/// An operation, as the application knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    Send,
    Reserve,
    Flush,
    Receive,
    Shutdown,
    Close,
    Wait,
    Start,
    Finish,
    Transfer,
    Publish,
    Read,
}

impl Call {
    /// What follows "cannot" in an error.
    pub(crate) fn action(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Reserve => "reserve",
            Self::Flush => "flush",
            Self::Receive => "receive",
            Self::Shutdown => "shut down",
            Self::Close => "close",
            Self::Wait => "wait",
            Self::Start => "start a transfer",
            Self::Finish => "finish a transfer",
            Self::Transfer => "transfer",
            Self::Publish => "publish",
            Self::Read => "read",
        }
    }
}

bitflags! {
    /// Calls that would not block. One that would fail counts as ready.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Interest: u8 {
        /// [`try_recv`](crate::Channel::try_recv).
        const READABLE = 1;
        /// [`try_flush`](crate::Channel::try_flush), and the [`try_send`](crate::Channel::try_send)
        /// or [`try_reserve`](crate::Channel::try_reserve) that was last refused.
        const WRITABLE = 2;
        /// [`try_finish`](crate::Channel::try_finish), with a transfer to report.
        const FINISHED = 4;
        /// [`try_close`](crate::Channel::try_close), once that has been called.
        const CLOSED = 8;
    }
}

impl Connection {
    #[inline(always)]
    pub(crate) fn send(&self, message: &[u8]) -> Attempt<()> {
        self.link.try_send(message)
    }

    #[inline]
    pub(crate) fn send_vectored(&self, parts: &[IoSlice<'_>]) -> Attempt<()> {
        self.link.try_send_vectored(parts)
    }

    #[inline(always)]
    pub(crate) fn reserve(&self, len: usize) -> Attempt<Slot<'_>> {
        self.link.try_reserve(len)
    }

    /// Has [`Interest::WRITABLE`] stand for a message of `len` bytes.
    #[inline(always)]
    pub(crate) fn await_room(&self, len: usize) {
        self.state.refused_len.set(len);
    }

    #[inline(always)]
    pub(crate) fn flush(&self) -> Attempt<()> {
        self.link.try_flush()
    }

    #[inline(always)]
    pub(crate) fn recv(&self) -> Attempt<Option<Message<'_>>> {
        self.link.try_recv()
    }

    /// Succeeds once [`recv`](Self::recv) would not block.
    pub(crate) fn await_message(&self) -> Attempt<()> {
        // A failure makes the link readable, and is reported behind what was delivered.
        _ = self.link.poll();
        if self.link.is_readable() { Ok(()) } else { Err(Obstacle::WouldBlock) }
    }

    /// Refuses a wait for a message that the peer has no room to send.
    pub(crate) fn check_unpinned(&self) -> Result<()> {
        let reason = "the messages held leave the peer no room for the largest message: drop the oldest, or use a larger ring";
        if self.link.is_pinned() {
            return Err(Error::new(ErrorKind::Pinned, reason).during(Call::Receive.action()));
        }
        Ok(())
    }

    /// Takes all completions, and posts what is due.
    pub(crate) fn poll(&self) -> Attempt<()> {
        self.link.poll()
    }

    /// Ends this direction, without waiting for the peer's device to confirm that.
    pub(crate) fn begin_shutdown(&self) -> Attempt<()> {
        self.link.shutdown()
    }

    pub(crate) fn shutdown(&self) -> Attempt<()> {
        self.link.try_shutdown().inspect(|()| self.deliver_on_drop(false))
    }

    pub(crate) fn deliver_on_drop(&self, delivers: bool) {
        self.state.delivers_on_drop.set(delivers);
    }

    /// Whether a drop must first wait for [`deliver`](Self::deliver).
    pub(crate) fn owes_delivery(&self) -> bool {
        self.state.delivers_on_drop.get()
            && self.generation().is_current()
            && self.stats().messages_sent > 0
            && !(self.has_failed() || self.state.closing.get())
    }

    /// Succeeds once the peer's device has every message, without ending the direction: it answers
    /// a probe only behind them. `probed` starts as false.
    pub(crate) fn deliver(&self, probed: &mut bool) -> Attempt<()> {
        self.link.poll()?;
        self.flush()?;
        // An earlier probe may be ahead of the messages.
        if !*probed && !self.link.is_probing() {
            self.link.probe();
            *probed = true;
        }
        if self.link.is_probing() { Err(Obstacle::WouldBlock) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn peer_has_shut_down(&self) -> bool {
        self.link.peer_has_shut_down()
    }

    pub(crate) fn close(&self) -> Attempt<()> {
        self.state.closing.set(true);
        self.linger(self.link.try_close())
    }

    /// The checks that take completions come first, so that none changes an answer already given.
    pub(crate) fn ready(&self, interest: Interest) -> Interest {
        if self.link.poll().is_err() {
            return interest;
        }
        let blocks = |attempt: Attempt<()>| attempt == Err(Obstacle::WouldBlock);
        let flushed = interest.contains(Interest::WRITABLE) && !blocks(self.flush());
        let closing = interest.contains(Interest::CLOSED) && self.state.closing.get();
        let mut ready = Interest::empty();
        ready.set(Interest::FINISHED, interest.contains(Interest::FINISHED) && self.has_finished());
        ready.set(Interest::CLOSED, closing && !blocks(self.close()));
        ready.set(
            Interest::WRITABLE,
            flushed && self.link.is_writable(self.state.refused_len.get()),
        );
        ready.set(Interest::READABLE, self.link.is_readable());
        ready & interest
    }
}
