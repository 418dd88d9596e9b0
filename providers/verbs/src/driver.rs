//! What a provider adds to the core traits to run under an operating system.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{fmt, iter};

use immring_core::provider::{CompletionQueue, QueuePair};
use rdma_core_sys::{ibv_qp_attr, ibv_qp_attr_mask};

use crate::{Context, Device, ProtectionDomain, Result, Watch};

/// Creates a provider's queues. Both functions refuse a device that the provider cannot drive.
///
/// # Safety
///
/// A channel trusts its completions to say when the device is done with memory. So each queue is
/// new and has had nothing posted, a queue pair belongs to the `domain` and reports to the `cq`
/// that it was created with, and nothing else reports to that queue. No method of [`DeviceCq`] or
/// [`DeviceQp`] polls, posts, or calls back into the link that owns the queue.
pub unsafe trait Driver {
    /// The provider's name, as users see it.
    const NAME: &'static str;
    /// Its completion queue.
    type Cq: DeviceCq;
    /// Its queue pair.
    type Qp: DeviceQp;

    /// Says beforehand whether it would refuse the device, so that another can be chosen.
    ///
    /// # Errors
    ///
    /// Why it would.
    fn check(device: &Device) -> Result<()> {
        let _ = device;
        Ok(())
    }

    /// Creates a completion queue of at least `entries`, with a channel of its own.
    ///
    /// # Errors
    ///
    /// [`Error::DeviceLimit`](crate::Error::DeviceLimit) for too many entries, or why the driver
    /// refused.
    fn create_cq(context: &Arc<Context>, entries: u32) -> Result<Self::Cq>;

    /// Creates a reliable queue pair with one segment per receive, which reports to `cq` and keeps
    /// it and `domain` alive. Many may share a completion queue.
    ///
    /// It has at least the depths in `sizes`, or the error names the device's limit. Receives may
    /// be posted once connection set-up says so.
    ///
    /// # Errors
    ///
    /// [`Error::DeviceLimit`](crate::Error::DeviceLimit) for too deep a queue, or why the driver
    /// refused.
    fn create_qp(
        domain: &Arc<ProtectionDomain>,
        cq: &Self::Cq,
        sizes: QueueSizes,
    ) -> Result<Self::Qp>;

    /// [`create_qp`](Self::create_qp) without the borrow of `cq`. A hub can then go on polling that,
    /// while another thread waits for the device. Only one thread at a time may post to the queue
    /// pairs that are made in this way for one `cq`, or doorbells can be lost.
    fn qp_maker(cq: &Self::Cq) -> Option<QpMaker<Self::Qp>> {
        let _ = cq;
        None
    }
}

/// Creates queue pairs that report to one completion queue. See [`Driver::qp_maker`].
pub type QpMaker<Qp> = Box<dyn Fn(&Arc<ProtectionDomain>, QueueSizes) -> Result<Qp> + Send>;

/// A completion queue that a thread can sleep on.
pub trait DeviceCq: CompletionQueue + fmt::Debug + Send + Any {
    /// Becomes readable when the queue, once armed, gets an entry.
    fn event_fd(&self) -> BorrowedFd<'_>;

    /// Reads, acknowledges and counts the waiting events, without blocking. Call it after a
    /// wake-up and before arming again.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if the kernel refuses, or
    /// [`Error::Forked`](crate::Error::Forked) in a forked child.
    fn take_events(&mut self) -> Result<u32>;

    /// The same, but it may stop at the first. One arming makes one event, so that saves a caller who
    /// arms once for each wake-up the read that finds no more.
    ///
    /// # Errors
    ///
    /// As for [`take_events`](Self::take_events).
    fn take_event(&mut self) -> Result<()> {
        self.take_events().map(drop)
    }

    /// How many entries it holds.
    fn capacity(&self) -> u32;

    /// Its asynchronous failures.
    fn watch(&self) -> &Watch;
}

/// A queue pair that can be connected. Its [`id`](QueuePair::id) is its number on the device, and
/// dropping it stops it.
pub trait DeviceQp: QueuePair + fmt::Debug + Send + Any {
    /// Changes the attributes in `mask`, as `ibv_modify_qp` does.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if the kernel refuses, or
    /// [`Error::Forked`](crate::Error::Forked) in a forked child.
    fn modify(&mut self, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()>;

    /// Called once it is ready to send: the time to ask the device about in-order placement.
    fn established(&mut self) {}

    /// The vendor's code for its first failure, once that has been polled.
    fn vendor_syndrome(&self) -> Option<u32> {
        None
    }

    /// Its asynchronous failures.
    fn watch(&self) -> &Watch;
}

/// The sizes asked of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct QueueSizes {
    /// Unfinished requests, at least.
    pub send_depth: u32,
    /// Posted receives, at least.
    pub recv_depth: u32,
    /// The longest inline payload wished for. A device may grant less.
    pub max_inline: u32,
    /// The longest gather list wished for: see [`with_gather`](Self::with_gather).
    pub(crate) max_gather: u32,
}

/// No device here takes a longer list.
pub(crate) const MAX_GATHER: u32 = 32;

impl QueueSizes {
    /// Gathers the sizes.
    pub const fn new(send_depth: u32, recv_depth: u32, max_inline: u32) -> Self {
        Self { send_depth, recv_depth, max_inline, max_gather: 1 }
    }

    /// Wishes for gather lists of this many spans, up to 32. [`QueuePair::shapes`] says what was
    /// granted. Each span takes the room of 16 inline bytes, so that wish may rise too.
    #[must_use]
    pub fn with_gather(self, spans: u32) -> Self {
        let max_gather = spans.clamp(1, MAX_GATHER);
        let room = if max_gather > 1 { 16 * max_gather } else { 0 };
        Self { max_gather, max_inline: self.max_inline.max(room), ..self }
    }

    /// Refuses depths that are too large for `device`.
    ///
    /// # Errors
    ///
    /// [`Error::DeviceLimit`](crate::Error::DeviceLimit), with the limit.
    pub fn check(self, device: &Device) -> Result<()> {
        let limit = device.limits.max_qp_wr.into();
        device.check("send queue entries", self.send_depth.into(), limit)?;
        device.check("receive queue entries", self.recv_depth.into(), limit)
    }

    /// The inline sizes to try in turn, as no device states its limit: the wish, each power of
    /// two below it down to 16, then zero.
    pub fn inline_attempts(self) -> impl Iterator<Item = u32> {
        iter::successors(Some(self.max_inline), |&size| match size {
            0 => None,
            1..=16 => Some(0),
            _ => Some(1 << (size - 1).ilog2()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::QueueSizes;

    #[test]
    fn inline_attempts_descend_to_zero() {
        let attempts = |wish| QueueSizes::new(1, 1, wish).inline_attempts().collect::<Vec<_>>();
        assert_eq!(attempts(220), [220, 128, 64, 32, 16, 0]);
        assert_eq!(attempts(64), [64, 32, 16, 0]);
        assert_eq!(attempts(0), [0]);
    }
}
