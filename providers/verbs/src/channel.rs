//! Completion channels.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use rdma_core_sys::ibv_comp_channel;

use crate::{Context, Error, Result, os};

/// A non-blocking descriptor that becomes readable when an armed completion queue gets an entry.
/// It must outlive that queue.
#[derive(Debug)]
pub struct CompletionChannel {
    channel: NonNull<ibv_comp_channel>,
    context: Arc<Context>,
}

// SAFETY: libibverbs lets any threads use a channel at once.
unsafe impl Send for CompletionChannel {}
// SAFETY: as above.
unsafe impl Sync for CompletionChannel {}

impl CompletionChannel {
    /// Creates a channel.
    ///
    /// # Errors
    ///
    /// [`Error::Os`] if the kernel refuses, or [`Error::Forked`] in a forked child.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        context.generation().check()?;
        // SAFETY: the context is open.
        let channel = unsafe { (context.verbs().ibv_create_comp_channel)(context.as_ptr()) };
        let channel = os::created("create a completion channel", channel)?;
        let channel = Self { channel, context: context.clone() };
        os::set_nonblocking(channel.as_fd())?;
        Ok(channel)
    }

    /// Its device.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// libibverbs' object, valid for as long as `self`.
    pub fn as_ptr(&self) -> *mut ibv_comp_channel {
        self.channel.as_ptr()
    }

    /// Reads one waiting event, if there is any, of a queue that was created by a raw kernel command.
    /// A queue of libibverbs' needs [`LibraryCq::take_event`](crate::LibraryCq::take_event).
    pub(crate) fn take_raw_event(&self) -> Result<bool> {
        self.context.generation().check()?;
        let event = os::read_record::<8>(self.as_fd());
        event.map(|event| event.is_some()).or_else(|error| self.no_event(error))
    }

    /// What a failed read means. Once the device has gone, the descriptor stays ready and has no
    /// more events.
    pub(crate) fn no_event(&self, error: io::Error) -> Result<bool> {
        match error.raw_os_error() {
            Some(libc::EAGAIN) => {}
            Some(libc::EIO) => self.context.note_removal(),
            _ => return Err(Error::os("read completion events", error)),
        }
        Ok(false)
    }
}

/// Repeats `take` until it finds no event.
pub(crate) fn count_events(mut take: impl FnMut() -> Result<bool>) -> Result<u32> {
    let mut events = 0;
    while take()? {
        events += 1;
    }
    Ok(events)
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel holds the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).fd) }
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        if self.context.generation().is_current() {
            // SAFETY: the channel is ours, and libibverbs refuses while a queue of its uses it.
            let code = unsafe { (self.context.verbs().ibv_destroy_comp_channel)(self.as_ptr()) };
            os::warn_if_leaked("completion channel", code);
        }
    }
}
