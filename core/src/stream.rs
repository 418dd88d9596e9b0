//! A link as a stream of bytes, behind the traits of `embedded-io`.

#![forbid(unsafe_code)]

use core::fmt;
use core::ops::Range;

use embedded_io::{BufRead, ErrorKind, ErrorType, Read, ReadReady, Write, WriteReady};

use crate::error::Error;
use crate::link::{Link, Message};
use crate::provider::{CompletionQueue, QueuePair};
use crate::transfer::Bulk;

/// A link that implements [`Read`], [`BufRead`] and [`Write`], and so forgets the boundaries of
/// messages. Each write is sent at once. It needs the feature `embedded-io`.
///
/// Those traits block, and this crate cannot. So a call that has to wait runs `wait`, and then tries
/// again. That may do nothing, run a network stack, or sleep. An error from it ends the call:
/// [`Error::WouldBlock`] serves as a timeout, and loses nothing. After [`ReadReady`] or
/// [`WriteReady`] has said so, the next read or write does not wait.
///
/// ```
/// use embedded_io::{BufRead, Write};
/// use immring_core::provider::{CompletionQueue, QueuePair};
/// use immring_core::{Error, Link, Stream};
/// # fn wait_for_interrupt() {}
///
/// fn answer<Q: QueuePair, C: CompletionQueue>(link: &Link<Q, C>) -> Result<(), Error> {
///     // Sleep only after an attempt that was made while the link was armed.
///     let mut is_armed = false;
///     let mut stream = Stream::new(link, [0; 64], || {
///         is_armed = !is_armed;
///         if is_armed {
///             return link.arm();
///         }
///         wait_for_interrupt();
///         link.event_received();
///         Ok(())
///     });
///     while let len @ 1.. = stream.fill_buf()?.len() {
///         stream.consume(len);
///         stream.write_all(b"ok\n")?;
///     }
///     stream.close()
/// }
/// ```
pub struct Stream<'a, Q, C, T, W, const BUFFER: usize> {
    link: &'a Link<Q, C, T>,
    wait: W,
    /// A message that has bytes left, from this offset on.
    current: Option<(Message<'a>, usize)>,
    buffer: [u8; BUFFER],
    buffered: Range<usize>,
}

impl<'a, Q, C, T, W, const BUFFER: usize> Stream<'a, Q, C, T, W, BUFFER>
where
    Q: QueuePair,
    C: CompletionQueue,
    T: Bulk,
    W: FnMut() -> Result<(), Error>,
{
    /// Only [`BufRead`] uses `buffer`, since it may not lend bytes that the peer can write. One byte
    /// is enough otherwise.
    pub fn new(link: &'a Link<Q, C, T>, buffer: [u8; BUFFER], wait: W) -> Self {
        const { assert!(BUFFER > 0, "an empty buffer would look like the end of the stream") };
        Self { link, wait, current: None, buffer, buffered: 0..0 }
    }

    /// Waits for [`Link::try_shutdown`].
    ///
    /// # Errors
    ///
    /// As there, or that of `wait`.
    pub fn shutdown(&mut self) -> Result<(), Error> {
        self.block(|stream| stream.link.try_shutdown())
    }

    /// Waits for [`Link::try_close`].
    ///
    /// # Errors
    ///
    /// As there, or that of `wait`. Bytes that the stream has not handed out count as unread.
    pub fn close(&mut self) -> Result<(), Error> {
        if self.has_bytes() {
            return Err(Error::Unread);
        }
        self.block(|stream| stream.link.try_close())
    }

    fn block<R>(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> Result<R, Error>,
    ) -> Result<R, Error> {
        loop {
            match attempt(self) {
                Err(Error::WouldBlock) => (self.wait)()?,
                result => return result,
            }
        }
    }

    fn has_bytes(&self) -> bool {
        !self.buffered.is_empty() || self.current.is_some()
    }

    /// Succeeds once there are bytes, or the stream has ended.
    fn try_fill(&mut self) -> Result<(), Error> {
        while !self.has_bytes() {
            let Some(message) = self.link.try_recv()? else { break };
            self.current = Some((message, 0)).filter(|(message, _)| !message.is_empty());
        }
        Ok(())
    }

    fn buffered(&self) -> &[u8] {
        self.buffer.get(self.buffered.clone()).unwrap_or_default()
    }
}

/// Copies what fits, and gives the message's room back once nothing is left.
fn take(current: &mut Option<(Message<'_>, usize)>, out: &mut [u8]) -> usize {
    let Some((message, offset)) = current else { return 0 };
    let count = message.copy_to(*offset, out);
    *offset += count;
    if *offset == message.len() {
        *current = None;
    }
    count
}

macro_rules! implement {
    ($($trait:ident $methods:tt)*) => {$(
        impl<Q, C, T, W, const BUFFER: usize> $trait for Stream<'_, Q, C, T, W, BUFFER>
        where
            Q: QueuePair,
            C: CompletionQueue,
            T: Bulk,
            W: FnMut() -> Result<(), Error>,
        $methods
    )*};
}

implement! {
    ErrorType {
        type Error = Error;
    }

    Read {
        fn read(&mut self, out: &mut [u8]) -> Result<usize, Error> {
            if !self.buffered.is_empty() || out.is_empty() {
                let count = self.buffered().read(out).unwrap_or(0);
                self.consume(count);
                return Ok(count);
            }
            self.block(Self::try_fill)?;
            Ok(take(&mut self.current, out))
        }
    }

    BufRead {
        fn fill_buf(&mut self) -> Result<&[u8], Error> {
            if self.buffered.is_empty() {
                self.block(Self::try_fill)?;
                self.buffered = 0..take(&mut self.current, &mut self.buffer);
            }
            Ok(self.buffered())
        }

        fn consume(&mut self, count: usize) {
            self.buffered.start += count.min(self.buffered.len());
        }
    }

    ReadReady {
        fn read_ready(&mut self) -> Result<bool, Error> {
            match self.try_fill() {
                Err(Error::WouldBlock) => Ok(false),
                filled => filled.map(|()| true),
            }
        }
    }

    Write {
        fn write(&mut self, bytes: &[u8]) -> Result<usize, Error> {
            // A link that carries no bytes refuses one, since writing none is no answer.
            let chunk = bytes.get(..self.link.max_message().max(1)).unwrap_or(bytes);
            if !chunk.is_empty() {
                self.block(|stream| stream.link.try_send(chunk))?;
            }
            Ok(chunk.len())
        }

        fn flush(&mut self) -> Result<(), Error> {
            self.block(|stream| stream.link.try_flush())
        }
    }

    WriteReady {
        fn write_ready(&mut self) -> Result<bool, Error> {
            self.link.poll()?;
            Ok(self.link.is_writable(self.link.max_message()))
        }
    }
}

impl<Q, C, T, W, const BUFFER: usize> fmt::Debug for Stream<'_, Q, C, T, W, BUFFER> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").finish_non_exhaustive()
    }
}

impl embedded_io::Error for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::WouldBlock => ErrorKind::TimedOut,
            Self::TooLarge { .. } | Self::Refused(_) => ErrorKind::InvalidInput,
            Self::Shutdown => ErrorKind::BrokenPipe,
            Self::Protocol(_) => ErrorKind::InvalidData,
            Self::Disconnected | Self::Device(_) => ErrorKind::ConnectionReset,
            // Not `TimedOut`, which callers take as a reason to try again.
            Self::PeerTimeout | Self::Stopped => ErrorKind::ConnectionAborted,
            _ => ErrorKind::Other,
        }
    }
}
