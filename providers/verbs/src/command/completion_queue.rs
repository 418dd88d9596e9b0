//! `CREATE_CQ`, `REQ_NOTIFY_CQ` and `DESTROY_CQ`.

#![forbid(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use super::abi::{CreateCq, DestroyCq, NotifyCq};
use super::{execute, failed};
use crate::{CompletionChannel, Context, Result, Watch, os};

/// Owns a completion queue in the kernel, with its channel.
#[derive(Debug)]
pub struct KernelCq {
    pub(super) handle: u32,
    capacity: u32,
    channel: CompletionChannel,
    watch: Watch,
}

impl KernelCq {
    /// Creates a queue of at least `entries`, and returns it with the driver's response.
    ///
    /// # Errors
    ///
    /// [`Error::DeviceLimit`](crate::Error::DeviceLimit) for too many entries,
    /// [`Error::Os`](crate::Error::Os) if the kernel refuses, or
    /// [`Error::Forked`](crate::Error::Forked) in a forked child.
    pub fn create(context: &Arc<Context>, entries: u32) -> Result<(Arc<Self>, [u8; 16])> {
        context.device().check_cq(entries)?;
        let channel = CompletionChannel::new(context)?;
        let watch = Watch::new(context);
        let created = execute(context, |response| CreateCq {
            response,
            user_handle: watch.handle(),
            entries: entries.max(1),
            vector: context.next_vector(),
            channel: channel.as_fd().as_raw_fd(),
            reserved: 0,
        })
        .map_err(failed("create a completion queue"))?;
        let cq = Self { handle: created.handle, capacity: created.entries, channel, watch };
        Ok((Arc::new(cq), created.driver))
    }

    /// Asks for one wake-up at the next completion.
    ///
    /// # Errors
    ///
    /// The `errno` of the command.
    #[inline]
    pub fn arm(&self) -> Result<(), i32> {
        execute(self.channel.context(), |_| NotifyCq { handle: self.handle, solicited_only: 0 })
    }

    /// How many entries it holds.
    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Where its wake-ups arrive.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    /// Reads and counts the waiting events, without blocking.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if the kernel refuses, or
    /// [`Error::Forked`](crate::Error::Forked) in a forked child.
    pub fn take_events(&self) -> Result<u32> {
        crate::channel::count_events(|| self.take_event())
    }

    /// The same for at most one, and returns whether there was one.
    ///
    /// # Errors
    ///
    /// As for [`take_events`](Self::take_events).
    pub fn take_event(&self) -> Result<bool> {
        self.channel.take_raw_event()
    }

    /// Its asynchronous failures.
    pub fn watch(&self) -> &Watch {
        &self.watch
    }
}

impl Drop for KernelCq {
    fn drop(&mut self) {
        let (context, handle) = (self.channel.context(), self.handle);
        if context.generation().is_current() {
            let result = execute(context, |response| DestroyCq { response, handle, reserved: 0 });
            os::warn_if_leaked("completion queue", result.err().unwrap_or(0));
        }
    }
}
