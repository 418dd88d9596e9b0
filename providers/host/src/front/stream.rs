//! A channel as a stream of bytes.

#![forbid(unsafe_code)]

#[cfg(feature = "embedded-io")]
mod embedded;

use std::io::{self, BufRead, IoSlice, Read, Write};

use crate::connection::Obstacle;
use crate::{Channel, Error, Message, Receiver, Result, Sender};

/// A channel that implements [`Read`], [`BufRead`] and [`Write`], and so forgets the boundaries
/// of messages. With the feature `embedded-io`, it has that crate's traits too.
///
/// Each write is sent at once, as with `TCP_NODELAY`: wrap it in a `BufWriter` to gather small
/// ones. Dropping it waits, for at most 5 s, until the peer's device has what was written. Unlike a
/// socket's drop, that is not a clean end: [`close`](Self::close) it.
///
/// ```
/// use std::io::{self, BufRead};
/// use immring::{Channel, Config, Stream};
///
/// let (a, b) = Channel::pair(&Config::new())?;
/// let (mut writer, reader) = (Stream::new(a), Stream::new(b));
/// io::copy(&mut &b"one\ntwo\n"[..], &mut writer)?;
/// writer.channel().shutdown()?;
/// assert_eq!(reader.lines().collect::<io::Result<Vec<_>>>()?, ["one", "two"]);
/// # Ok::<(), io::Error>(())
/// ```
#[derive(Debug)]
pub struct Stream {
    channel: Channel,
    rest: Rest,
}

/// The reading half of a [split](Stream::split) stream.
#[derive(Debug)]
pub struct StreamReader {
    receiver: Receiver,
    rest: Rest,
}

impl Stream {
    /// Wraps a channel.
    pub fn new(channel: Channel) -> Self {
        channel.connection.deliver_on_drop(true);
        Self { channel, rest: Rest::default() }
    }

    /// The channel, for timeouts, shutdown and counters. Receiving from it skips what the stream
    /// has taken but not handed out.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// Halves for two threads. The [`Sender`] implements [`Write`].
    pub fn split(self) -> (Sender, StreamReader) {
        let (sender, receiver) = self.channel.split();
        (sender, StreamReader { receiver, rest: self.rest })
    }

    /// See [`Channel::close`].
    ///
    /// # Errors
    ///
    /// As there. Bytes that the stream has taken but not handed out count as unread.
    pub fn close(self) -> Result<()> {
        self.rest.check_empty()?;
        self.channel.close()
    }
}

impl StreamReader {
    /// See [`Receiver::close`].
    ///
    /// # Errors
    ///
    /// As there. Bytes that the stream has taken but not handed out count as unread.
    pub fn close(self) -> Result<()> {
        self.rest.check_empty()?;
        self.receiver.close()
    }
}

macro_rules! impl_reading {
    ($type:ty, $source:ident) => {
        impl Read for $type {
            #[inline]
            fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
                while self.rest.is_empty() && !out.is_empty() {
                    let Some(message) = self.$source.recv()? else { break };
                    if let count @ 1.. = self.rest.take(&message, out) {
                        return Ok(count);
                    }
                }
                Ok(self.rest.read(out))
            }
        }

        /// The buffer is a private copy, since the peer can write to the ring.
        impl BufRead for $type {
            fn fill_buf(&mut self) -> io::Result<&[u8]> {
                while self.rest.is_empty() {
                    let Some(message) = self.$source.recv()? else { break };
                    self.rest.take(&message, &mut []);
                }
                Ok(self.rest.bytes())
            }

            fn consume(&mut self, count: usize) {
                self.rest.consume(count);
            }
        }
    };
}

macro_rules! impl_writing {
    ($type:ty $(, $sink:ident)?) => {
        impl Write for $type {
            #[inline]
            fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
                let sink = &*self;
                $(let sink = &sink.$sink;)?
                let chunk = first_chunk(bytes, sink.max_message());
                if !chunk.is_empty() {
                    sink.send(chunk)?;
                }
                Ok(chunk.len())
            }

            fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
                let sink = &*self;
                $(let sink = &sink.$sink;)?
                match first_parts(parts, sink.max_message()) {
                    Ok((parts, len)) => Ok(sink.send_vectored(parts).map(|()| len)?),
                    Err(long) => self.write(long),
                }
            }

            fn flush(&mut self) -> io::Result<()> {
                let sink = &*self;
                $(let sink = &sink.$sink;)?
                Ok(sink.flush()?)
            }
        }
    };
}

impl_reading!(Stream, channel);
impl_reading!(StreamReader, receiver);
impl_writing!(Stream, channel);
impl_writing!(Sender);

/// As much of `bytes` as one message carries.
#[inline]
pub(super) fn first_chunk(bytes: &[u8], max_message: usize) -> &[u8] {
    &bytes[..bytes.len().min(max_message)]
}

/// As many whole parts as one message carries, and their length. If that is no byte at all, the next
/// part, to be written by itself.
pub(super) fn first_parts<'a>(
    parts: &'a [IoSlice<'a>],
    max_message: usize,
) -> Result<(&'a [IoSlice<'a>], usize), &'a [u8]> {
    let (mut count, mut len) = (0, 0);
    while let Some(part) = parts.get(count).filter(|part| part.len() <= max_message - len) {
        (count, len) = (count + 1, len + part.len());
    }
    if len > 0 {
        Ok((&parts[..count], len))
    } else {
        Err(parts.get(count).map_or(&[], |part| part))
    }
}

/// The part of the last message that did not fit the reader's buffer.
#[derive(Debug, Default)]
pub(super) struct Rest {
    copy: Vec<u8>,
    consumed: usize,
}

impl Rest {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.consumed == self.copy.len()
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.copy[self.consumed..]
    }

    pub(super) fn consume(&mut self, count: usize) {
        self.consumed += count.min(self.bytes().len());
    }

    pub(super) fn read(&mut self, out: &mut [u8]) -> usize {
        let count = out.len().min(self.bytes().len());
        out[..count].copy_from_slice(&self.bytes()[..count]);
        self.consumed += count;
        count
    }

    /// Copies what fits to `out`, and keeps the rest in place of the empty old one.
    #[inline(always)]
    pub(super) fn take(&mut self, message: &Message<'_>, out: &mut [u8]) -> usize {
        let count = message.copy_to(0, out);
        if count < message.len() {
            self.copy.resize(message.len() - count, 0);
            self.consumed = 0;
            message.copy_to(count, &mut self.copy);
        }
        count
    }

    pub(super) fn check_empty(&self) -> Result<()> {
        if self.is_empty() { Ok(()) } else { Err(Error::from(Obstacle::Unread).during("close")) }
    }
}
