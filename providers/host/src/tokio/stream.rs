//! An asynchronous channel as a stream of bytes.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::Channel;
use crate::stream::{Rest, first_chunk};
use crate::{ErrorKind, Result};

/// An asynchronous [`Stream`](crate::Stream), for any protocol that runs over tokio's I/O traits.
///
/// `poll_shutdown` completes once the peer's device has every byte and the end of the stream, so
/// the stream can then be dropped as a socket would be. As with a socket, it and `poll_flush`
/// succeed if the peer has shut down and left: only [`close`](Self::close) shows that
/// everything was read.
#[derive(Debug)]
pub struct Stream {
    channel: Channel,
    rest: Rest,
}

impl Stream {
    /// Wraps a channel.
    pub fn new(channel: Channel) -> Self {
        Self { channel, rest: Rest::default() }
    }

    /// The channel. Receiving from it skips what the stream has taken but not handed out.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// See [`Channel::close`].
    pub async fn close(&mut self) -> Result<()> {
        self.rest.check_empty()?;
        self.channel.close().await
    }

    /// Protocols made for sockets drop their stream after a shutdown, and expect no complaint.
    fn unless_peer_left(&self, result: Result<()>) -> io::Result<()> {
        match result {
            Err(error)
                if error.kind() == ErrorKind::Disconnected && self.channel.peer_has_shut_down() =>
            {
                Ok(())
            }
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
        let Self { channel, rest } = self.get_mut();
        let mut count =
            rest.read(out.initialize_unfilled_to(out.remaining().min(rest.bytes().len())));
        while count == 0 && out.remaining() > 0 {
            let Some(message) = ready!(channel.poll_recv(context))? else { break };
            count =
                rest.take(&message, out.initialize_unfilled_to(out.remaining().min(message.len())));
        }
        out.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncBufRead for Stream {
    fn poll_fill_buf(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let Self { channel, rest } = self.get_mut();
        while rest.bytes().is_empty() {
            let Some(message) = ready!(channel.poll_recv(context))? else { break };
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
        let chunk = first_chunk(bytes, self.channel.max_message());
        if !chunk.is_empty() {
            ready!(self.channel.poll_send(context, chunk))?;
        }
        Poll::Ready(Ok(chunk.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.channel.poll_flush(context).map(|result| self.unless_peer_left(result))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.channel.poll_shutdown(context).map(|result| self.unless_peer_left(result))
    }
}
