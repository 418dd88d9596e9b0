//! A channel's two directions, for two threads.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, PoisonError};
use std::time::Duration;
use std::{hint, thread};

use immring_core::{Error as LinkError, Stats};

use crate::channel::{Attempt, Pause, pinned};
use crate::os::{Deadline, Poller, wait_readable};
use crate::shared::{Locked, SharedChannel};
use crate::{Channel, Result, SharedMessage, SharedSlot};

impl Channel {
    /// Splits the channel into halves that can be used on different threads. Each call on them
    /// takes a lock, which is never held while waiting. Timeouts carry over.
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
            poller: self.events.poller.clone(),
            channel: SharedChannel::new(self),
            sleeping: AtomicBool::new(false),
            woken: Condvar::new(),
            shut_down: AtomicBool::new(false),
            receiving: AtomicBool::new(true),
        });
        (Sender(halves.clone()), Receiver(halves))
    }
}

/// The flags change only under the channel's lock.
#[derive(Debug)]
struct Halves {
    channel: SharedChannel,
    poller: Arc<Poller>,
    /// Whether a thread sleeps on the descriptor. It alone takes the events, and then wakes the
    /// others, so none can swallow another's wake-up.
    sleeping: AtomicBool,
    woken: Condvar,
    shut_down: AtomicBool,
    receiving: AtomicBool,
}

impl Halves {
    fn block<'a, T>(
        &'a self,
        action: &'static str,
        timeout: fn(&Channel) -> Option<Duration>,
        mut attempt: impl FnMut(&Locked<'a>) -> Attempt<T>,
    ) -> Result<T> {
        let mut channel = self.channel.lock()?;
        let mut patience = None;
        loop {
            let obstacle = match attempt(&channel) {
                Ok(value) => return Ok(value),
                Err(obstacle) => obstacle,
            };
            match channel.plan_pause(action, obstacle, timeout(&channel), &mut patience)? {
                Pause::None => {}
                // On a busy machine, yielding would give away a whole time slice.
                Pause::BriefSpin => {
                    drop(channel);
                    hint::spin_loop();
                    channel = self.channel.lock()?;
                }
                Pause::Spin => {
                    // The lock is not fair, so the other half needs a moment to take it.
                    drop(channel);
                    thread::yield_now();
                    channel = self.channel.lock()?;
                }
                Pause::Sleep(deadline) => channel = self.sleep(channel, deadline)?,
            }
        }
    }

    fn sleep<'a>(&'a self, mut channel: Locked<'a>, deadline: Deadline) -> Result<Locked<'a>> {
        if self.sleeping.swap(true, Relaxed) {
            channel.guard = match deadline.left() {
                None => self.woken.wait(channel.guard).unwrap_or_else(PoisonError::into_inner),
                Some(left) => {
                    self.woken
                        .wait_timeout(channel.guard, left)
                        .unwrap_or_else(PoisonError::into_inner)
                        .0
                }
            };
            return Ok(channel);
        }
        drop(channel);
        let slept = wait_readable(&*self.poller, deadline);
        let channel = self.channel.lock()?;
        self.sleeping.store(false, Relaxed);
        self.woken.notify_all();
        slept.and_then(|()| channel.attend(Deadline::Now)).map(|()| channel)
    }
}

fn send_timeout(channel: &Channel) -> Option<Duration> {
    channel.send_timeout.get()
}

/// The sending half of a [split](Channel::split) channel. Its methods are those of [`Channel`].
///
/// Dropping it without a [`shutdown`](Self::shutdown) cuts the channel, both ways.
#[derive(Debug)]
pub struct Sender(Arc<Halves>);

impl Sender {
    /// See [`Channel::send`].
    pub fn send(&self, message: &[u8]) -> Result<()> {
        self.0.block("send", send_timeout, |channel| channel.link.try_send(message))
    }

    /// See [`Channel::try_send`].
    pub fn try_send(&self, message: &[u8]) -> Result<()> {
        self.0.channel.lock()?.try_send(message)
    }

    /// See [`Channel::reserve`].
    pub fn reserve(&self, len: usize) -> Result<SharedSlot<'_>> {
        self.0.block("reserve", send_timeout, |channel| channel.attempt_reserve(len))
    }

    /// See [`Channel::try_reserve`].
    pub fn try_reserve(&self, len: usize) -> Result<SharedSlot<'_>> {
        let channel = self.0.channel.lock()?;
        channel.once("reserve", || channel.attempt_reserve(len))
    }

    /// See [`Channel::flush`].
    pub fn flush(&self) -> Result<()> {
        self.0.block("flush", send_timeout, |channel| channel.link.try_flush())
    }

    /// See [`Channel::try_flush`].
    pub fn try_flush(&self) -> Result<()> {
        self.0.channel.lock()?.try_flush()
    }

    /// See [`Channel::shutdown`].
    pub fn shutdown(&self) -> Result<()> {
        self.0.block("shut down", send_timeout, |channel| {
            self.begin_shutdown(channel)?;
            channel.link.try_shutdown()
        })
    }

    /// Shuts down, and waits until the channel has closed cleanly. The [`Receiver`] must read to
    /// the end meanwhile; once it is gone, an unread message is an error.
    pub fn close(self) -> Result<()> {
        self.0.block("close", send_timeout, |channel| {
            self.begin_shutdown(channel)?;
            match channel.attempt_close() {
                Err(LinkError::Unread) if self.0.receiving.load(Relaxed) => {
                    Err(LinkError::WouldBlock)
                }
                result => result,
            }
        })
    }

    /// See [`Channel::set_send_timeout`].
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        if let Ok(channel) = self.0.channel.lock() {
            channel.set_send_timeout(timeout);
        }
    }

    /// See [`Channel::max_message`].
    pub fn max_message(&self) -> usize {
        self.0.channel.max_message
    }

    /// The counters of the whole channel.
    pub fn stats(&self) -> Stats {
        self.0.channel.stats()
    }

    fn begin_shutdown(&self, channel: &Channel) -> Attempt<()> {
        channel.link.shutdown()?;
        if !self.0.shut_down.swap(true, Relaxed) {
            channel.events.bell.ring();
        }
        Ok(())
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let Ok(channel) = self.0.channel.lock() else { return };
        if !self.0.shut_down.load(Relaxed) {
            channel.abort(LinkError::Stopped);
        }
    }
}

/// The receiving half of a [split](Channel::split) channel. Its methods are those of [`Channel`].
#[derive(Debug)]
pub struct Receiver(Arc<Halves>);

impl Receiver {
    /// See [`Channel::recv`].
    pub fn recv(&self) -> Result<Option<SharedMessage<'_>>> {
        self.0
            .block("receive", |channel| channel.recv_timeout.get(), Locked::attempt_recv)?
            .ok_or_else(pinned)
    }

    /// See [`Channel::try_recv`].
    pub fn try_recv(&self) -> Result<Option<SharedMessage<'_>>> {
        self.0.channel.lock()?.try_recv()
    }

    /// Waits until the [`Sender`] has shut down and the channel has closed cleanly, or has
    /// failed. Call it after the end of the peer's messages.
    pub fn close(&self) -> Result<()> {
        self.0.block("close", send_timeout, |channel| {
            if self.0.shut_down.load(Relaxed) {
                channel.attempt_close()
            } else {
                channel.link.poll().and(Err(LinkError::WouldBlock))
            }
        })
    }

    /// See [`Channel::set_recv_timeout`].
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        if let Ok(channel) = self.0.channel.lock() {
            channel.set_recv_timeout(timeout);
        }
    }

    /// The counters of the whole channel.
    pub fn stats(&self) -> Stats {
        self.0.channel.stats()
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let Ok(channel) = self.0.channel.lock() else { return };
        self.0.receiving.store(false, Relaxed);
        channel.events.bell.ring();
    }
}
