//! A channel's two directions, for two threads.

#![forbid(unsafe_code)]
#![allow(clippy::missing_errors_doc, reason = "each call has those of its namesake on `Channel`")]

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;
use std::time::Duration;

use immring_core::Stats;

use super::channel::total_len;
use super::shared::{Line, Locked, SharedChannel};
use super::wait::Clocks;
use crate::connection::transfer::{Collector, Finished, Rejected, Transfer, TransferId};
use crate::connection::{Attempt, Call, Connection, Obstacle};
use crate::reactor::Sources;
use crate::transport::waker;
use crate::{Channel, Domain, Result, SharedMessage, SharedSlot};

impl Channel {
    /// Splits the channel into halves that can be used on different threads. Each call on them
    /// takes a lock, which is never held while waiting. Timeouts carry over. Threads that
    /// wait to send, or to receive, are served in the order in which they came.
    ///
    /// ```
    /// # let (channel, peer) = immring::Channel::pair(&immring::Config::new())?;
    /// # let peer = std::thread::spawn(move || { drop(peer.recv()?); peer.close() });
    /// let (sender, receiver) = channel.split();
    /// let sending = std::thread::spawn(move || {
    ///     sender.send(b"hello")?;
    ///     sender.shutdown()
    /// });
    /// while let Some(message) = receiver.recv()? {
    ///     println!("{} bytes", message.len());
    /// }
    /// receiver.close()?;
    /// # sending.join().unwrap()?;
    /// # peer.join().unwrap()?;
    /// # Ok::<(), immring::Error>(())
    /// ```
    pub fn split(self) -> (Sender, Receiver) {
        let halves = Arc::new(Halves {
            interrupt: waker(self.connection.subscription.watcher(Sources::CONNECTION)),
            shared: SharedChannel::new(self),
            shut_down: AtomicBool::new(false),
            receiving: AtomicBool::new(true),
        });
        (Sender(halves.clone()), Receiver(halves))
    }
}

/// The flags change only under the channel's lock.
#[derive(Debug)]
struct Halves {
    shared: SharedChannel,
    interrupt: Waker,
    shut_down: AtomicBool,
    receiving: AtomicBool,
}

impl Halves {
    /// [`block`](Self::block), for an attempt that is worth inlining.
    #[inline(always)]
    fn block_rarely<'a, T>(
        &'a self,
        call: Call,
        line: impl FnOnce() -> Line,
        attempt: impl Fn(&Locked<'a>) -> Attempt<T> + Copy,
    ) -> Result<T> {
        match self.shared.at_once(attempt) {
            Some(value) => Ok(value),
            None => self.block(call, line(), attempt),
        }
    }

    #[inline(never)]
    fn block<'a, T>(
        &'a self,
        clocks: impl Into<Clocks>,
        line: Line,
        mut attempt: impl FnMut(&Locked<'a>) -> Attempt<T>,
    ) -> Result<T> {
        let (mut turn, mut clocks) = (self.shared.turn(line), clocks.into());
        let attempt = |locked: &Locked<'a>, is_turn| match if is_turn {
            attempt(locked)
        } else {
            Err(Obstacle::WouldBlock)
        } {
            Ok(value) => {
                locked.channel.succeeded(&clocks);
                Ok(Ok(value))
            }
            Err(obstacle) => locked.channel.plan_pause(obstacle, &mut clocks).map(Err),
        };
        self.shared.waiters.block(
            turn.place(),
            || self.shared.lock_for_call(),
            attempt,
            &self.interrupt,
        )
    }
}

/// The sending half of a [split](Channel::split) channel. Its methods and errors are those of
/// [`Channel`].
///
/// Dropping it without a [`shutdown`](Self::shutdown) cuts the channel, both ways.
#[derive(Debug)]
pub struct Sender(Arc<Halves>);

impl Sender {
    /// See [`Channel::send`].
    #[inline]
    pub fn send(&self, message: &[u8]) -> Result<()> {
        self.0.block_rarely(
            Call::Send,
            || self.0.shared.line_for(message.len()),
            #[inline(always)]
            |it| it.send(message),
        )
    }

    /// See [`Channel::try_send`].
    pub fn try_send(&self, message: &[u8]) -> Result<()> {
        self.0.shared.lock()?.channel.try_send(message)
    }

    /// See [`Channel::send_vectored`].
    pub fn send_vectored(&self, parts: &[IoSlice<'_>]) -> Result<()> {
        self.0.block(Call::Send, self.0.shared.line_for(total_len(parts)), |it| {
            it.send_vectored(parts)
        })
    }

    /// See [`Channel::try_send_vectored`].
    pub fn try_send_vectored(&self, parts: &[IoSlice<'_>]) -> Result<()> {
        self.0.shared.lock()?.channel.try_send_vectored(parts)
    }

    /// See [`Channel::reserve`].
    pub fn reserve(&self, len: usize) -> Result<SharedSlot<'_>> {
        self.0.block(Call::Reserve, self.0.shared.line_for(len), |it| it.reserve_shared(len))
    }

    /// See [`Channel::try_reserve`].
    pub fn try_reserve(&self, len: usize) -> Result<SharedSlot<'_>> {
        let channel = self.0.shared.lock()?;
        channel.once(Call::Reserve, || channel.reserve_shared(len))
    }

    /// See [`Channel::flush`].
    pub fn flush(&self) -> Result<()> {
        self.0.block(Call::Flush, Line::Unordered, |it| it.flush())
    }

    /// See [`Channel::try_flush`].
    pub fn try_flush(&self) -> Result<()> {
        self.0.shared.lock()?.channel.try_flush()
    }

    /// See [`Channel::domain`]. It makes buffers too.
    pub fn domain(&self) -> Domain {
        self.0.shared.domain.clone()
    }

    /// See [`Channel::start`].
    pub fn start(
        &self,
        transfer: Transfer,
        message: Option<&[u8]>,
    ) -> Result<TransferId, Rejected> {
        transfer.offer(|offered| {
            self.0.block(Call::Start, Line::Start, |it| {
                it.start(offered, message, Collector::InOrder)
            })
        })
    }

    /// See [`Channel::try_start`].
    pub fn try_start(
        &self,
        transfer: Transfer,
        message: Option<&[u8]>,
    ) -> Result<TransferId, Rejected> {
        match self.0.shared.lock() {
            Ok(locked) => locked.channel.try_start(transfer, message),
            Err(error) => Err(Rejected { error, transfer }),
        }
    }

    /// See [`Channel::cancel`].
    pub fn cancel(&self, id: TransferId) -> bool {
        // Whoever waits in `finish` gets no completion for it.
        self.0.shared.lock().is_ok_and(|it| it.cancel(id).then(|| it.subscription.wake()).is_some())
    }

    /// See [`Channel::finish`].
    pub fn finish(&self) -> Result<Option<Finished>> {
        self.0.block(Call::Finish, Line::Unordered, |it| it.finish())
    }

    /// See [`Channel::try_finish`].
    pub fn try_finish(&self) -> Result<Option<Finished>> {
        self.0.shared.lock()?.channel.try_finish()
    }

    /// See [`Channel::shutdown`].
    pub fn shutdown(&self) -> Result<()> {
        self.0.block(Call::Shutdown, Line::Unordered, |channel| {
            self.begin_shutdown(channel)?;
            channel.shutdown()
        })
    }

    /// Shuts down, and waits until the channel has closed cleanly. The [`Receiver`] must read to
    /// the end meanwhile; once it is gone, an unread message is an error.
    pub fn close(self) -> Result<()> {
        self.0.block(Call::Close, Line::Unordered, |channel| {
            self.begin_shutdown(channel)?;
            match channel.close() {
                Err(Obstacle::Unread) if self.0.receiving.load(Relaxed) => {
                    Err(Obstacle::WouldBlock)
                }
                result => result,
            }
        })
    }

    /// See [`Channel::set_send_timeout`].
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        if let Ok(locked) = self.0.shared.lock() {
            locked.channel.set_send_timeout(timeout);
        }
    }

    /// See [`Channel::max_message`].
    pub fn max_message(&self) -> usize {
        self.0.shared.max_message
    }

    /// The counters of the whole channel.
    pub fn stats(&self) -> Stats {
        self.0.shared.stats()
    }

    fn begin_shutdown(&self, channel: &Connection) -> Attempt<()> {
        channel.begin_shutdown()?;
        if !self.0.shut_down.swap(true, Relaxed) {
            channel.subscription.wake();
        }
        Ok(())
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let mut probed = false;
        if self.0.shared.lock().is_ok_and(|it| it.owes_delivery()) {
            _ = self.0.block(Clocks::for_delivery(), Line::Unordered, |it| it.deliver(&mut probed));
        }
        let Ok(channel) = self.0.shared.lock() else { return };
        channel.deliver_on_drop(false);
        if !self.0.shut_down.load(Relaxed) {
            channel.cut(Obstacle::Stopped);
        }
    }
}

/// The receiving half of a [split](Channel::split) channel. Its methods and errors are those of
/// [`Channel`].
#[derive(Debug)]
pub struct Receiver(Arc<Halves>);

impl Receiver {
    /// See [`Channel::recv`].
    #[inline]
    pub fn recv(&self) -> Result<Option<SharedMessage<'_>>> {
        self.0.block_rarely(
            Call::Receive,
            || Line::Receive,
            #[inline(always)]
            |it| it.recv_shared(),
        )
    }

    /// See [`Channel::try_recv`].
    pub fn try_recv(&self) -> Result<Option<SharedMessage<'_>>> {
        let locked = self.0.shared.lock()?;
        locked.once(Call::Receive, || locked.recv_shared())
    }

    /// Waits until the [`Sender`] has shut down and the channel has closed cleanly, or has
    /// failed. Call it after the end of the peer's messages.
    pub fn close(&self) -> Result<()> {
        self.0.block(Call::Close, Line::Unordered, |channel| {
            if self.0.shut_down.load(Relaxed) {
                channel.close()
            } else {
                channel.poll().and(Err(Obstacle::WouldBlock))
            }
        })
    }

    /// See [`Channel::domain`].
    pub fn domain(&self) -> Domain {
        self.0.shared.domain.clone()
    }

    /// See [`Channel::set_recv_timeout`].
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        if let Ok(locked) = self.0.shared.lock() {
            locked.channel.set_recv_timeout(timeout);
        }
    }

    /// The counters of the whole channel.
    pub fn stats(&self) -> Stats {
        self.0.shared.stats()
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let Ok(channel) = self.0.shared.lock() else { return };
        self.0.receiving.store(false, Relaxed);
        channel.subscription.wake();
    }
}
