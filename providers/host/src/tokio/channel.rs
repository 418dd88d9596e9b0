//! The asynchronous channel.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use immring_core::{Error as LinkError, Stats};
use tokio::io::unix::AsyncFd;
use tokio::net::{ToSocketAddrs, lookup_host};
use tokio::task::{coop, spawn_blocking};

use super::wakers::Wakers;
use super::{reactor_error, register};
use crate::channel::{Attempt, pinned};
use crate::config::polled_cannot_wake;
use crate::connect::{no_address, unresolved};
use crate::os::{Deadline, Poller};
use crate::shared::{Locked, SharedChannel};
use crate::{Config, Connecting, Error, Result, SharedMessage, SharedSlot};

/// An asynchronous [`Channel`](crate::Channel). It is `Sync`: share it in an `Arc` to send and
/// receive in different tasks.
#[derive(Debug)]
pub struct Channel {
    descriptor: AsyncFd<Arc<Poller>>,
    channel: SharedChannel,
    wakers: Arc<Wakers>,
    wake_all: Waker,
}

impl Channel {
    /// Hands a channel to the current runtime.
    ///
    /// # Panics
    ///
    /// Outside a runtime with I/O enabled, as tokio's own sockets do.
    pub fn from_std(channel: crate::Channel) -> Result<Self> {
        channel.check_process()?;
        if channel.recv_mode().is_polled() {
            return Err(polled_cannot_wake());
        }
        let descriptor = register(channel.events.poller.clone())?;
        let wakers = Arc::<Wakers>::default();
        Ok(Self {
            descriptor,
            channel: SharedChannel::new(channel),
            wake_all: wakers.clone().into(),
            wakers,
        })
    }

    /// See [`Channel::connect`](crate::Channel::connect).
    pub async fn connect(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        config.require_wakeups()?;
        let mut result = Err(no_address());
        for address in lookup_host(address).await.map_err(unresolved)? {
            result = dial(address, config).await;
            if result.is_ok() {
                break;
            }
        }
        Self::from_std(result?)
    }

    /// See [`Channel::pair`](crate::Channel::pair).
    pub fn pair(config: &Config) -> Result<(Self, Self)> {
        let (a, b) = crate::Channel::pair(config)?;
        Ok((Self::from_std(a)?, Self::from_std(b)?))
    }

    /// Sends one message. If this is cancelled, none of it has been queued.
    pub async fn send(&self, message: &[u8]) -> Result<()> {
        poll_fn(|context| self.poll_send(context, message)).await
    }

    /// Reserves room for a message. If this is cancelled, nothing is reserved.
    pub async fn reserve(&self, len: usize) -> Result<SharedSlot<'_>> {
        poll_fn(|context| self.poll(context, "reserve", |channel| channel.attempt_reserve(len)))
            .await
    }

    /// Sends all committed messages. If this is cancelled, the rest stay committed.
    pub async fn flush(&self) -> Result<()> {
        poll_fn(|context| self.poll_flush(context)).await
    }

    /// Takes the next message, or `None` at the clean end. If this is cancelled, no message has
    /// been taken.
    pub async fn recv(&self) -> Result<Option<SharedMessage<'_>>> {
        poll_fn(|context| self.poll_recv(context)).await
    }

    /// See [`Channel::shutdown`](crate::Channel::shutdown). Once polled, the direction stays
    /// ended even if this is cancelled, and it can be repeated.
    pub async fn shutdown(&self) -> Result<()> {
        poll_fn(|context| self.poll_shutdown(context)).await
    }

    /// See [`Channel::try_close`](crate::Channel::try_close). It can be cancelled and repeated,
    /// like [`shutdown`](Self::shutdown). Drop the channel once it has succeeded.
    pub async fn close(&self) -> Result<()> {
        poll_fn(|context| self.poll(context, "close", |channel| channel.attempt_close())).await
    }

    /// The longest message, in either direction.
    pub fn max_message(&self) -> usize {
        self.channel.max_message
    }

    /// The peer's address. A simulated channel has none.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.channel.lock().ok()?.peer_addr()
    }

    /// The counters.
    pub fn stats(&self) -> Stats {
        self.channel.stats()
    }

    pub(super) fn poll_send(&self, context: &mut Context<'_>, message: &[u8]) -> Poll<Result<()>> {
        self.poll(context, "send", |channel| channel.link.try_send(message))
    }

    pub(super) fn poll_flush(&self, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll(context, "flush", |channel| channel.link.try_flush())
    }

    pub(super) fn poll_recv(
        &self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<SharedMessage<'_>>>> {
        self.poll(context, "receive", Locked::attempt_recv)
            .map(|received| received?.ok_or_else(pinned))
    }

    pub(super) fn poll_shutdown(&self, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll(context, "shut down", |channel| channel.link.try_shutdown())
    }

    pub(super) fn peer_has_shut_down(&self) -> bool {
        self.channel.lock().is_ok_and(|channel| channel.link.peer_has_shut_down())
    }

    /// Returns `Pending` only after an attempt that was made while the queue was armed.
    fn poll<'a, T>(
        &'a self,
        context: &mut Context<'_>,
        action: &'static str,
        mut attempt: impl FnMut(&Locked<'a>) -> Attempt<T>,
    ) -> Poll<Result<T>> {
        // Without this, a task whose messages never run out would never let another run.
        let budget = ready!(coop::poll_proceed(context));
        let channel = self.channel.lock()?;
        loop {
            match attempt(&channel) {
                Err(LinkError::WouldBlock) => {}
                result => {
                    budget.made_progress();
                    return Poll::Ready(
                        result.map_err(|obstacle| channel.explain(action, obstacle)),
                    );
                }
            }
            if !channel.arm_queue()? {
                self.wakers.add(context.waker());
                let readable =
                    self.descriptor.poll_read_ready(&mut Context::from_waker(&self.wake_all));
                ready!(readable).map_err(reactor_error)?.clear_ready();
                channel.attend(Deadline::Now)?;
            }
        }
    }
}

/// The steps run on the blocking pool, since one of siw's waits in the kernel for TCP to connect.
async fn dial(address: SocketAddr, config: &Config) -> Result<crate::Channel> {
    let mut connecting = register(Connecting::start(address, config)?)?;
    loop {
        let step = spawn_blocking(move || (connecting.get_mut().try_finish(), connecting));
        let result;
        (result, connecting) = step.await.map_err(|cause| Error::os("connect", cause))?;
        match result {
            Err(error) if error.would_block() => {
                connecting.readable().await.map_err(reactor_error)?.clear_ready()
            }
            result => return result,
        }
    }
}
