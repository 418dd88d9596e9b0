//! A latest-value channel: the reader always gets one whole value, the newest delivered.
//!
//! Values take consecutive slots of a link's ring, so no slot is written again before the reader
//! has given it back, and every notify mode works. Set the link up with
//! [`Service::LatestWriter`](crate::Service::LatestWriter) at one end and
//! [`Service::LatestReader`](crate::Service::LatestReader) at the other, with the value's size
//! as the largest message, and use it for nothing else.

#![forbid(unsafe_code)]

use crate::error::Error;
use crate::link::{Link, Message};
use crate::provider::{CompletionQueue, QueuePair};
use crate::transfer::Bulk;

/// The publishing end. `B` has room for the one value that may be waiting for a slot.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Writer<B> {
    buffer: B,
    pending: Option<usize>,
}

impl<B: AsMut<[u8]>> Writer<B> {
    /// `buffer` should be as long as the link's largest message.
    pub const fn new(buffer: B) -> Self {
        Self { buffer, pending: None }
    }

    /// Sends `value` if it can go at once, and otherwise keeps it in place of any older pending
    /// one. Never returns [`Error::WouldBlock`].
    ///
    /// # Errors
    ///
    /// [`Error::Shutdown`] once either end has begun to close.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn publish<Q: QueuePair, C: CompletionQueue, T: Bulk>(
        &mut self,
        link: &Link<Q, C, T>,
        value: &[u8],
    ) -> Result<(), Error> {
        let room = self.buffer.as_mut().len();
        if value.len() > room {
            return Err(Error::TooLarge { max: room.min(link.max_message()) as u32 });
        }
        if link.peer_has_shut_down() {
            self.pending = None;
            link.shutdown()?;
        }
        match link.try_send(value) {
            Ok(()) => self.pending = None,
            Err(Error::WouldBlock) => {
                if let Some(spare) = self.buffer.as_mut().get_mut(..value.len()) {
                    spare.copy_from_slice(value);
                }
                self.pending = Some(value.len());
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Whether the newest value is still waiting for a slot.
    pub const fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// Sends the pending value, if there is one.
    ///
    /// # Errors
    ///
    /// Those of [`Link::try_send`]. The value stays pending.
    pub fn try_flush<Q: QueuePair, C: CompletionQueue, T: Bulk>(
        &mut self,
        link: &Link<Q, C, T>,
    ) -> Result<(), Error> {
        if let Some(value) = self.pending.and_then(|len| self.buffer.as_mut().get(..len)) {
            link.try_send(value)?;
            self.pending = None;
        }
        link.try_flush()
    }

    /// Sends the pending value and closes. Succeeds once the reader has seen the last value.
    ///
    /// # Errors
    ///
    /// Those of [`try_flush`](Self::try_flush) and [`Link::try_close`].
    pub fn try_close<Q: QueuePair, C: CompletionQueue, T: Bulk>(
        &mut self,
        link: &Link<Q, C, T>,
    ) -> Result<(), Error> {
        if self.is_pending() {
            self.try_flush(link)?;
        }
        link.try_close()
    }
}

/// The reading end. `B` holds a private copy of the newest value, out of the peer's reach.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reader<B> {
    buffer: B,
    len: Option<usize>,
}

impl<B: AsRef<[u8]> + AsMut<[u8]>> Reader<B> {
    /// `buffer` should be as long as the link's largest message.
    pub const fn new(buffer: B) -> Self {
        Self { buffer, len: None }
    }

    /// The newest value as of the last refresh, or `None` before the first.
    #[inline]
    pub fn value(&self) -> Option<&[u8]> {
        self.buffer.as_ref().get(..self.len?)
    }

    /// Skips to the newest value delivered, and gives the slots back. `true` means a new value,
    /// and `false` that the writer has closed and there will be none.
    ///
    /// # Errors
    ///
    /// [`Error::WouldBlock`] if nothing has changed.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_refresh<Q: QueuePair, C: CompletionQueue, T: Bulk>(
        &mut self,
        link: &Link<Q, C, T>,
    ) -> Result<bool, Error> {
        let Some(next) = link.try_recv()? else {
            link.shutdown()?;
            return Ok(false);
        };
        if link.is_caught_up() { self.keep(next) } else { self.catch_up(link, next) }?;
        Ok(true)
    }

    #[inline(never)]
    fn catch_up<'a, Q: QueuePair, C: CompletionQueue, T: Bulk>(
        &mut self,
        link: &'a Link<Q, C, T>,
        mut newest: Message<'a>,
    ) -> Result<(), Error> {
        // A failure shows at the next refresh, after this value.
        _ = link.poll();
        // No slot goes back within this loop, so a racing writer cannot prolong it.
        while let Some(newer) = link.take_arrived() {
            newest = newer;
        }
        self.keep(newest)?;
        _ = link.poll();
        if link.peer_has_shut_down() {
            link.shutdown()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn keep(&mut self, value: Message<'_>) -> Result<(), Error> {
        let buffer = self.buffer.as_mut();
        let max = buffer.len() as u32;
        let room = buffer.get_mut(..value.len()).ok_or(Error::TooLarge { max })?;
        self.len = Some(value.copy_to(0, room));
        Ok(())
    }

    /// Asks the writer to stop, and succeeds once it has. Values that arrive until then are
    /// taken as usual.
    ///
    /// # Errors
    ///
    /// Those of [`try_refresh`](Self::try_refresh) and [`Link::try_close`].
    pub fn try_close<Q: QueuePair, C: CompletionQueue, T: Bulk>(
        &mut self,
        link: &Link<Q, C, T>,
    ) -> Result<(), Error> {
        loop {
            match link.try_close() {
                Err(Error::Unread) if link.is_readable() && self.try_refresh(link)? => {}
                result => return result,
            }
        }
    }
}
