//! The descriptor on which rdma_cm's events arrive.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, OnceLock};

use rdma_core_sys::{self as sys, Rdmacm};

use crate::{Error, Generation, Result, limits, os};

/// Set once librdmacm has been put to use.
static LIBRARY: OnceLock<&Rdmacm> = OnceLock::new();

/// librdmacm keeps each device open that it has ever used, and so would hold up a removal. Listing
/// the devices makes it close those that have gone, unless none is left.
pub(crate) fn close_removed_devices() {
    let Some(cm) = LIBRARY.get() else { return };
    // SAFETY: the count is optional, and the list is freed once.
    unsafe {
        if let Some(list) = NonNull::new((cm.rdma_get_devices)(null_mut())) {
            (cm.rdma_free_devices)(list.as_ptr());
        }
    }
}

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
        if LIBRARY.get().is_none() {
            limits::require_spare_descriptors()?;
        }
        // librdmacm needs libibverbs, whose absence should be blamed on the right package.
        let cm = sys::ibverbs().and_then(|_| sys::rdmacm())?;
        // SAFETY: the call has no preconditions.
        let Some(raw) = NonNull::new(unsafe { (cm.rdma_create_event_channel)() }) else {
            let action = "open /dev/infiniband/rdma_cm (of module rdma_ucm)";
            let error = limits::unopened(action, "rdma_cm");
            let has_no_device = error.limit().is_none() && crate::device_names()?.is_empty();
            return Err(if has_no_device { Error::NoDevice } else { error });
        };
        _ = LIBRARY.set(cm);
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
            Err(error) => Err(os::command_failed("read an rdma_cm event", error)),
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
