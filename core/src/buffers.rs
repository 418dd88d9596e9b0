//! Transfers on static memory, without `unsafe` at each start.
//!
//! A transfer owns its [`Buffer`] for as long as the device may touch it, and gives it back with
//! its outcome, whether that is success or the link's failure. Behind a
//! [`Cache`], the buffer is cleaned and invalidated as needed.

use core::ops::{Deref, DerefMut, Range};
use core::ptr::NonNull;

use heapless::Deque;

use crate::error::Error;
use crate::link::Link;
use crate::provider::{CACHE_LINE, Cache, CompletionQueue, QueuePair};
use crate::transfer::{Operation, Refusal, Token, Transfer, Transfers};

/// Registered memory that no transfer is using.
#[derive(Debug)]
pub struct Buffer {
    /// Not a reference, which would claim the bytes while the device writes them.
    bytes: NonNull<[u8]>,
    addr: u64,
    key: u32,
}

// SAFETY: it stands for a `&'static mut [u8]`.
unsafe impl Send for Buffer {}

impl Buffer {
    /// Takes `bytes`, whose first the device addresses as `addr`.
    ///
    /// # Safety
    ///
    /// With the local key `key`, the device of every link that is given the buffer reaches these
    /// bytes there, or none. No peer can write them.
    pub unsafe fn new(bytes: &'static mut [u8], addr: u64, key: u32) -> Self {
        Self { bytes: bytes.into(), addr, key }
    }

    /// Gives the memory back.
    pub fn into_bytes(mut self) -> &'static mut [u8] {
        // SAFETY: `new` was given it, and no transfer has it.
        unsafe { self.bytes.as_mut() }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: as in `into_bytes`.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `into_bytes`.
        unsafe { self.bytes.as_mut() }
    }
}

/// A transfer that has ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished {
    /// Its buffer. After a failure, any part of a READ may have arrived.
    pub buffer: Buffer,
    /// Success, [`Error::Cancelled`], or the link's failure.
    pub outcome: Result<(), Error>,
}

/// A link, and the buffers of up to `N` of its transfers. It dereferences to the link, for
/// messages. Start and finish all of the link's transfers here.
///
/// Dropping it leaks the buffers that it has.
#[derive(Debug)]
pub struct BufferedLink<Q, C, const N: usize> {
    link: Link<Q, C, Transfers>,
    /// Each with whether the device writes it.
    lent: Deque<(Buffer, bool), N>,
}

impl<Q: QueuePair, C: CompletionQueue, const N: usize> BufferedLink<Q, C, N> {
    /// Gives the link a queue of transfers.
    pub fn new(link: Link<Q, C>, transfers: Transfers) -> Self {
        Self { link: link.with_transfers(transfers), lent: Deque::new() }
    }

    /// Queues a transfer between `range` of `buffer` and the start of the grant, and then `note`,
    /// as [`Link::try_start`] does. [`Token::part`] names a later place.
    ///
    /// # Errors
    ///
    /// Those of `Link::try_start`, with the buffer. [`Error::WouldBlock`] while `N` transfers are
    /// unreported. [`Refusal::OutsideBuffer`], or behind a cache [`Refusal::Misaligned`] unless the
    /// buffer is whole [lines](CACHE_LINE).
    pub fn try_start(
        &mut self,
        operation: Operation,
        buffer: Buffer,
        range: Range<usize>,
        token: Token,
        note: Option<&[u8]>,
    ) -> Result<(), (Error, Buffer)> {
        let started = self.start(operation, &buffer, range, token, note);
        if let Err(error) = started {
            return Err((error, buffer));
        }
        // `start` found room.
        _ = self.lent.push_back((buffer, operation != Operation::Write));
        Ok(())
    }

    fn start(
        &self,
        operation: Operation,
        buffer: &Buffer,
        range: Range<usize>,
        token: Token,
        note: Option<&[u8]>,
    ) -> Result<(), Error> {
        let local_addr = buffer.addr.wrapping_add(range.start as u64);
        let len = buffer.get(range).ok_or(Error::Refused(Refusal::OutsideBuffer))?.len() as u64;
        if self.lent.is_full() {
            return Err(Error::WouldBlock);
        }
        let (start, size) = (buffer.bytes.cast::<u8>().as_ptr(), buffer.bytes.len());
        self.with_cache(|cache| {
            if !(start.addr() | size).is_multiple_of(CACHE_LINE) {
                return Err(Error::Refused(Refusal::Misaligned));
            }
            // SAFETY: the buffer is mapped. Even a READ needs this, or a line that is evicted
            // later would cover what it brought.
            unsafe { cache.clean(start, size) };
            Ok(())
        })
        .unwrap_or(Ok(()))?;
        let transfer =
            Transfer { operation, local_addr, local_key: buffer.key, len, token, offset: 0 };
        // SAFETY: the memory is registered and static, and the caller keeps it until the report.
        unsafe { self.link.try_start(&transfer, note) }
    }

    /// Gives back the buffer of the oldest transfer, with its outcome. `None` means that no
    /// transfer is outstanding.
    ///
    /// # Errors
    ///
    /// [`Error::WouldBlock`] while the transfer goes on. [`Error::Provider`] while the link has
    /// failed and its device has not been [stopped](QueuePair::stop). Each call tries that again.
    pub fn try_finish(&mut self) -> Result<Option<Finished>, Error> {
        // Without a transfer, some outcome was taken from the link itself, and is lost.
        let outcome = self.link.try_finish()?.unwrap_or(Err(Error::Stopped));
        let Some((buffer, is_written)) = self.lent.pop_front() else { return Ok(None) };
        if is_written {
            let (start, size) = (buffer.bytes.cast::<u8>().as_ptr(), buffer.bytes.len());
            // SAFETY: the buffer is whole lines, which nothing has dirtied since they were cleaned.
            self.with_cache(|cache| unsafe { cache.invalidate(start, size) });
        }
        Ok(Some(Finished { buffer, outcome }))
    }

    #[inline(always)]
    fn with_cache<R>(&self, call: impl FnOnce(&dyn Cache) -> R) -> Option<R> {
        // SAFETY: a cache neither uses the queues nor calls back.
        unsafe { self.link.with_queues(|qp, _| qp.cache().map(call)) }
    }
}

impl<Q, C, const N: usize> Deref for BufferedLink<Q, C, N> {
    type Target = Link<Q, C, Transfers>;

    fn deref(&self) -> &Self::Target {
        &self.link
    }
}
