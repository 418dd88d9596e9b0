//! An asynchronous channel as a stream of bytes.

use std::io::{self, IoSlice};
use std::ops::Deref;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::runtime::Handle;

use super::Channel;
use crate::connection::Call;
use crate::front::shared::{Line, Place};
use crate::front::stream::{Rest, first_chunk, first_parts};
use crate::{ErrorKind, Result};

/// An asynchronous [`Stream`](crate::Stream), for any protocol that runs over tokio's I/O traits.
///
/// `poll_shutdown` completes once the peer's device has every byte and the end of the stream, so
/// the stream can then be dropped as a socket would be. As with a socket, it and `poll_flush`
/// succeed if the peer has shut down and left: only [`close`](Self::close) shows that
/// everything was read. A stream that is dropped earlier waits on tokio's blocking pool, as the
/// blocking one does.
#[derive(Debug)]
pub struct Stream {
    channel: Delivering,
    rest: Rest,
    // Nothing says when a poll is given up, so neither may hold a line up.
    reading: Place,
    writing: Place,
}

/// A channel whose drop blocks no task. It is `None` only then.
#[derive(Debug)]
struct Delivering(Option<Channel>);

impl Deref for Delivering {
    type Target = Channel;

    #[inline]
    fn deref(&self) -> &Channel {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl Drop for Delivering {
    fn drop(&mut self) {
        if let Some(channel) = self.0.take().map(Channel::into_std)
            && channel.connection.owes_delivery()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn_blocking(move || drop(channel));
        }
    }
}

impl Stream {
    /// Wraps a channel.
    pub fn new(channel: Channel) -> Self {
        let [reading, writing] = [Line::Unordered; 2].map(Place::new);
        _ = channel.shared.lock().inspect(|it| it.deliver_on_drop(true));
        Self { channel: Delivering(Some(channel)), rest: Rest::default(), reading, writing }
    }

    /// The channel. Receiving from it skips what the stream has taken but not handed out.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// See [`Channel::close`].
    ///
    /// # Errors
    ///
    /// As for [`Stream::close`](crate::Stream::close).
    pub async fn close(&mut self) -> Result<()> {
        self.rest.check_empty()?;
        self.channel.close().await
    }

    /// Protocols made for sockets drop their stream after a shutdown, and expect no complaint.
    fn unless_peer_left(&self, result: Result<()>) -> io::Result<()> {
        let has_shut_down = || self.channel.shared.lock().is_ok_and(|it| it.peer_has_shut_down());
        match result {
            Err(error) if error.kind() == ErrorKind::Disconnected && has_shut_down() => Ok(()),
            result => Ok(result?),
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { channel, rest, reading, .. } = self.get_mut();
        let mut count =
            rest.read(out.initialize_unfilled_to(out.remaining().min(rest.bytes().len())));
        while count == 0 && out.remaining() > 0 {
            let received =
                channel.poll(context, Call::Receive, reading, &mut |it| it.recv_shared());
            let Some(message) = ready!(received)? else { break };
            count =
                rest.take(&message, out.initialize_unfilled_to(out.remaining().min(message.len())));
        }
        out.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncBufRead for Stream {
    fn poll_fill_buf(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let Self { channel, rest, reading, .. } = self.get_mut();
        while rest.bytes().is_empty() {
            let received =
                channel.poll(context, Call::Receive, reading, &mut |it| it.recv_shared());
            let Some(message) = ready!(received)? else { break };
            rest.take(&message, &mut []);
        }
        Poll::Ready(Ok(rest.bytes()))
    }

    fn consume(self: Pin<&mut Self>, count: usize) {
        self.get_mut().rest.consume(count);
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { channel, writing, .. } = self.get_mut();
        let chunk = first_chunk(bytes, channel.max_message());
        if !chunk.is_empty() {
            ready!(channel.poll(context, Call::Send, writing, &mut |it| it.send(chunk)))?;
        }
        Poll::Ready(Ok(chunk.len()))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let (parts, len) = match first_parts(parts, self.channel.max_message()) {
            Ok(whole) => whole,
            Err(long) => return self.poll_write(context, long),
        };
        let Self { channel, writing, .. } = self.get_mut();
        ready!(channel.poll(context, Call::Send, writing, &mut |it| it.send_vectored(parts)))?;
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let flushed =
            this.channel.poll(context, Call::Flush, &mut this.writing, &mut |it| it.flush());
        flushed.map(|result| this.unless_peer_left(result))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let ended =
            this.channel.poll(context, Call::Shutdown, &mut this.writing, &mut |it| it.shutdown());
        ended.map(|result| this.unless_peer_left(result))
    }
}
