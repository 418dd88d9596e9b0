//! A stream that has the traits of `embedded-io`.

use core::fmt;

use embedded_io::{ErrorType, Read, ReadReady, Write, WriteReady};
use immring_core::racy;

use crate::io::{Closed, Span, Stream};

/// A span is no slice, so bytes pass through this much stack.
const CHUNK: usize = 512;

/// Makes a [`Stream`] of anything that has the traits of `embedded-io`, such as a TCP socket or a
/// reliable serial link. It needs the feature `embedded-io`.
///
/// It reads and writes only when the stream says that it is ready. It never flushes, which would
/// block, so what is written has to leave by itself. Those traits cannot end a stream either: do that
/// yourself once the connection [has ended](crate::Connection::has_ended).
pub struct EmbeddedIo<T: ErrorType, B = [u8; 0]> {
    inner: T,
    staging: B,
    can_read: bool,
    can_write: bool,
    error: Option<T::Error>,
}

impl<T: ErrorType> EmbeddedIo<T> {
    /// For a connection without CRCs.
    pub fn new(inner: T) -> Self {
        Self::with_staging(inner, [])
    }
}

impl<T: ErrorType, B> EmbeddedIo<T, B> {
    /// For one that may use them: see [`Stream::staging`].
    pub fn with_staging(inner: T, staging: B) -> Self {
        Self { inner, staging, can_read: true, can_write: true, error: None }
    }

    /// The first error that the stream has given. A connection knows only that it has closed.
    pub fn error(&self) -> Option<&T::Error> {
        self.error.as_ref()
    }

    /// The stream, to be kept going. Reading or writing it would garble the connection.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.inner
    }

    /// Gives the stream back.
    pub fn into_inner(self) -> T {
        self.inner
    }

    /// The count, or `None` if the stream is not ready. An end or an error counts as no bytes.
    fn count(&mut self, outcome: Result<Option<usize>, T::Error>) -> Option<usize> {
        outcome.unwrap_or_else(|error| {
            self.error.get_or_insert(error);
            Some(0)
        })
    }
}

/// Gives `step` each next part of `spans`, with as much stack, until it moves nothing.
fn walk(spans: &[Span], mut step: impl FnMut(*mut u8, &mut [u8]) -> usize) -> usize {
    let (mut chunk, mut total) = ([0; CHUNK], 0);
    for &Span { mut start, mut len } in spans {
        while len > 0 {
            let moved @ 1.. = step(start, &mut chunk[..len.min(CHUNK)]) else { return total };
            (start, len, total) = (start.wrapping_add(moved), len - moved, total + moved);
        }
    }
    total
}

// SAFETY: only the copies touch the spans, and a count is cut to what the stream was offered.
unsafe impl<T, B> Stream for EmbeddedIo<T, B>
where
    T: Read + ReadReady + Write + WriteReady,
    B: AsMut<[u8]>,
{
    unsafe fn read(&mut self, into: &[Span]) -> Result<usize, Closed> {
        let total = walk(into, |start, chunk| {
            if !self.can_read {
                return 0;
            }
            let ready = self.inner.read_ready();
            let read = ready.and_then(|ready| ready.then(|| self.inner.read(chunk)).transpose());
            let count = self.count(read);
            // Once a write has failed, nothing is worth waiting for.
            self.can_read = count.map_or(self.error.is_none(), |count| count > 0);
            let count = count.unwrap_or(0).min(chunk.len());
            // SAFETY: the span can be written, and has as much left as the chunk is long.
            unsafe { racy::copy(chunk.as_ptr(), start, count) };
            count
        });
        if total > 0 || self.can_read { Ok(total) } else { Err(Closed) }
    }

    unsafe fn write(&mut self, from: &[Span]) -> Result<usize, Closed> {
        let total = walk(from, |start, chunk| {
            if !self.can_write {
                return 0;
            }
            let written = self.inner.write_ready().and_then(|ready| {
                let write = || {
                    // SAFETY: the span can be read, and has as much left as the chunk is long.
                    unsafe { racy::copy(start, chunk.as_mut_ptr(), chunk.len()) };
                    self.inner.write(chunk)
                };
                ready.then(write).transpose()
            });
            self.can_write = written.is_ok();
            self.count(written).unwrap_or(0).min(chunk.len())
        });
        if total > 0 || self.can_write { Ok(total) } else { Err(Closed) }
    }

    fn shut_down(&mut self) {
        self.can_write = false;
    }

    fn staging(&mut self) -> &mut [u8] {
        self.staging.as_mut()
    }
}

impl<T: ErrorType, B> fmt::Debug for EmbeddedIo<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EmbeddedIo").field("error", &self.error).finish_non_exhaustive()
    }
}
