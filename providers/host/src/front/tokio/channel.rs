//! The asynchronous channel.

#![allow(clippy::missing_errors_doc, reason = "each call has those of its blocking namesake")]

use std::future::poll_fn;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};

use immring_core::Stats;
use tokio::io::unix::AsyncFd;
use tokio::net::{ToSocketAddrs, lookup_host};
use tokio::task::{coop, spawn_blocking};

use super::{reactor_error, register};
use crate::address::{as_text, collect, resolve};
use crate::connection::{Attempt, Call, Obstacle};
use crate::front::channel::total_len;
use crate::front::shared::{Line, Locked, Place, SharedChannel, Waiters};
use crate::reactor::Reactor;
use crate::{AbortHandle, Config, Connecting, Error, Result, SharedMessage, SharedSlot};

/// An asynchronous [`Channel`](crate::Channel), with the same errors. It is `Sync`: share it in an
/// `Arc` to send and receive in different tasks.
#[derive(Debug)]
pub struct Channel {
    descriptor: AsyncFd<Arc<Reactor>>,
    pub(super) shared: SharedChannel,
    /// tokio keeps one waker for each descriptor. This is that one, so tasks never displace each
    /// other, and a cancelled one takes no wake-up with it.
    wake_first: Waker,
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.wake_first();
    }
}

impl Channel {
    /// Hands a channel to the current runtime.
    ///
    /// # Panics
    ///
    /// Outside a runtime with I/O enabled, as tokio's own sockets do.
    pub fn from_std(channel: crate::Channel) -> Result<Self> {
        channel.connection.check_wakeable()?;
        let descriptor = register(channel.connection.reactor().clone())?;
        let shared = SharedChannel::new(channel);
        Ok(Self { descriptor, wake_first: shared.waiters.clone().into(), shared })
    }

    /// Takes the channel back from the runtime, with its timeouts, messages and transfers.
    pub fn into_std(self) -> crate::Channel {
        self.shared.into_inner()
    }

    /// See [`Channel::connect`](crate::Channel::connect).
    pub async fn connect(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        config.require_wakeups()?;
        let addresses = match as_text(&address).map(str::to_owned) {
            Some(text) if text.parse::<SocketAddr>().is_ok() => resolve(&text, None)?,
            Some(text) => spawn_blocking(move || resolve(&text, None))
                .await
                .map_err(|cause| Error::os("resolve the address", cause))??,
            None => collect(lookup_host(address).await)?,
        };
        let mut result = Err(Error::WOULD_BLOCK);
        for address in addresses {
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
    #[inline]
    pub async fn send(&self, message: &[u8]) -> Result<()> {
        self.wait(
            Call::Send,
            self.shared.line_for(message.len()),
            #[inline(always)]
            |it| it.send(message),
        )
        .await
    }

    /// The same for a message that is made of several parts.
    pub async fn send_vectored(&self, parts: &[IoSlice<'_>]) -> Result<()> {
        self.wait(Call::Send, self.shared.line_for(total_len(parts)), |it| it.send_vectored(parts))
            .await
    }

    /// Reserves room for a message. If this is cancelled, nothing is reserved.
    pub async fn reserve(&self, len: usize) -> Result<SharedSlot<'_>> {
        self.wait(Call::Reserve, self.shared.line_for(len), |it| it.reserve_shared(len)).await
    }

    /// Sends all committed messages. If this is cancelled, the rest stay committed.
    pub async fn flush(&self) -> Result<()> {
        self.wait(Call::Flush, Line::Unordered, |it| it.flush()).await
    }

    /// Takes the next message, or `None` at the clean end. If this is cancelled, no message has
    /// been taken.
    #[inline]
    pub async fn recv(&self) -> Result<Option<SharedMessage<'_>>> {
        self.wait(
            Call::Receive,
            Line::Receive,
            #[inline(always)]
            |it| it.recv_shared(),
        )
        .await
    }

    /// See [`Channel::shutdown`](crate::Channel::shutdown). Once polled, the direction stays
    /// ended even if this is cancelled, and it can be repeated.
    pub async fn shutdown(&self) -> Result<()> {
        self.wait(Call::Shutdown, Line::Unordered, |it| it.shutdown()).await
    }

    /// See [`Channel::try_close`](crate::Channel::try_close). It can be cancelled and repeated,
    /// like [`shutdown`](Self::shutdown). Drop the channel once it has succeeded.
    pub async fn close(&self) -> Result<()> {
        self.wait(Call::Close, Line::Unordered, |it| it.close()).await
    }

    /// See [`Channel::abort_handle`](crate::Channel::abort_handle).
    pub fn abort_handle(&self) -> Result<AbortHandle> {
        Ok(self.shared.lock()?.channel.abort_handle())
    }

    /// The longest message, in either direction.
    pub fn max_message(&self) -> usize {
        self.shared.max_message
    }

    /// The peer's address. A simulated channel has none.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.shared.lock().ok()?.channel.peer_addr()
    }

    /// The counters.
    pub fn stats(&self) -> Stats {
        self.shared.stats()
    }

    #[inline(always)]
    pub(super) fn wait<'a, T>(
        &'a self,
        call: Call,
        line: Line,
        mut attempt: impl FnMut(&Locked<'a>) -> Attempt<T>,
    ) -> impl Future<Output = Result<T>> {
        let mut turn = self.shared.turn(line);
        poll_fn(
            #[inline(always)]
            move |context| self.poll(context, call, turn.place(), &mut attempt),
        )
    }

    #[inline(always)]
    pub(super) fn poll<'a, T>(
        &'a self,
        context: &mut Context<'_>,
        call: Call,
        place: &mut Place,
        attempt: &mut impl FnMut(&Locked<'a>) -> Attempt<T>,
    ) -> Poll<Result<T>> {
        // Without this, a task whose messages never run out would never let another run.
        let budget = ready!(coop::poll_proceed(context));
        let result = match self.shared.at_once(
            #[inline(always)]
            |locked| reaping(locked, attempt),
        ) {
            Some(value) => Ok(value),
            None => ready!(self.poll_in_line(context, call, place, attempt)),
        };
        self.shared.waiters.leave(place);
        budget.made_progress();
        Poll::Ready(result)
    }

    #[inline(never)]
    fn poll_in_line<'a, T>(
        &'a self,
        context: &mut Context<'_>,
        call: Call,
        place: &mut Place,
        attempt: &mut impl FnMut(&Locked<'a>) -> Attempt<T>,
    ) -> Poll<Result<T>> {
        let locked = self.shared.lock_for_call()?;
        let attempt = || match reaping(&locked, attempt) {
            Err(Obstacle::WouldBlock) if call == Call::Receive => {
                locked.check_unpinned().err().map(Err)
            }
            Err(Obstacle::WouldBlock) => None,
            result => Some(result.map_err(|obstacle| locked.conclude(call, obstacle))),
        };
        let readable = || {
            let readable =
                self.descriptor.poll_read_ready(&mut Context::from_waker(&self.wake_first));
            readable.map_ok(|mut guard| guard.clear_ready()).map_err(reactor_error)
        };
        self.shared.waiters.poll(place, &locked, attempt, readable, context.waker())
    }
}

/// The slices of dropped futures go home as soon as any call finds them done.
#[inline(always)]
fn reaping<'a, T>(
    locked: &Locked<'a>,
    attempt: &mut impl FnMut(&Locked<'a>) -> Attempt<T>,
) -> Attempt<T> {
    let value = attempt(locked)?;
    locked.reap();
    Ok(value)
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
                connecting.readable_mut().await.map_err(reactor_error)?.clear_ready()
            }
            result => return result,
        }
    }
}
