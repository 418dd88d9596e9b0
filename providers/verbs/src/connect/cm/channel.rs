//! The descriptor on which rdma_cm's events arrive.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use rdma_core_sys::{self as sys, Rdmacm};

use crate::{Error, Generation, Result, os};

#[derive(Debug)]
pub(super) struct Channel {
    pub(super) raw: NonNull<sys::rdma_event_channel>,
    pub(super) cm: &'static Rdmacm,
    pub(super) generation: Generation,
}

// SAFETY: librdmacm lets any threads use a channel at once.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

impl Channel {
    pub(super) fn new() -> Result<Arc<Self>> {
        // librdmacm needs libibverbs, whose absence should be blamed on the right package.
        let cm = sys::ibverbs().and_then(|_| sys::rdmacm())?;
        // SAFETY: the call has no preconditions.
        let Some(raw) = NonNull::new(unsafe { (cm.rdma_create_event_channel)() }) else {
            let source = io::Error::last_os_error();
            let exhausted = matches!(source.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
            if !exhausted && crate::device_names()?.is_empty() {
                return Err(Error::NoDevice);
            }
            return Err(Error::os("open /dev/infiniband/rdma_cm (of module rdma_ucm)", source));
        };
        let channel = Self { raw, cm, generation: Generation::current() };
        os::set_nonblocking(channel.as_fd())?;
        Ok(Arc::new(channel))
    }

    /// The caller has to acknowledge it soon: destroying its identifier waits for that.
    pub(super) fn next_event(&self) -> Result<Option<*mut sys::rdma_cm_event>> {
        let mut event = null_mut();
        // SAFETY: the channel is live, and `event` is writable.
        match os::status(unsafe { (self.cm.rdma_get_cm_event)(self.raw.as_ptr(), &mut event) }) {
            Ok(()) => Ok(Some(event)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(Error::os("read an rdma_cm event", error)),
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel holds the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: the channel is ours, and each of its identifiers held it.
            unsafe { (self.cm.rdma_destroy_event_channel)(self.raw.as_ptr()) };
        }
    }
}
