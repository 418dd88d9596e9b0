//! Queues that libibverbs created, whoever drives them afterwards.

mod syndromes;

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::{io, mem};

use immring_core::provider::{Capabilities, Fault, Status};
use rdma_core_sys::{self as sys, ibv_cq, ibv_qp, ibv_qp_attr, ibv_qp_attr_mask};

use self::syndromes::{Syndrome, Syndromes};
use crate::channel::count_events;
use crate::{
    CompletionChannel, Context, DriverKind, Error, ProtectionDomain, Result, Watch, WriteOrder,
    ordering, os,
};

/// Owns a completion queue of libibverbs', with its channel.
#[derive(Debug)]
pub struct LibraryCq {
    cq: NonNull<ibv_cq>,
    channel: CompletionChannel,
    watch: Watch,
    syndromes: Syndromes,
}

// SAFETY: libibverbs lets any threads take events from a queue, or destroy it.
unsafe impl Send for LibraryCq {}
// SAFETY: as above.
unsafe impl Sync for LibraryCq {}

impl LibraryCq {
    /// Creates a queue with `ibv_create_cq`.
    ///
    /// # Errors
    ///
    /// [`Error::DeviceLimit`] for too many entries, [`Error::LockedMemory`], [`Error::Os`] if the
    /// kernel refuses, or [`Error::Forked`] in a forked child.
    pub fn new(context: &Arc<Context>, entries: u32) -> Result<Arc<Self>> {
        context.device().check_cq(entries)?;
        let channel = CompletionChannel::new(context)?;
        let (create, count) = (context.verbs().ibv_create_cq, entries.max(1) as i32);
        let vector = context.next_vector() as i32;
        // SAFETY: the context and its channel are live.
        let cq = unsafe { create(context.as_ptr(), count, null_mut(), channel.as_ptr(), vector) };
        let Some(cq) = NonNull::new(cq) else {
            let source = io::Error::last_os_error();
            return Err(Error::pinning("create a completion queue", count as usize * 64, source));
        };
        // SAFETY: the queue was just created on that channel.
        Ok(unsafe { Self::from_raw(cq, channel) })
    }

    /// Takes over a queue.
    ///
    /// # Safety
    ///
    /// The queue is live, was created on `channel`, and has no other owner.
    pub unsafe fn from_raw(cq: NonNull<ibv_cq>, channel: CompletionChannel) -> Arc<Self> {
        let watch = Watch::for_library(channel.context(), cq.as_ptr());
        Arc::new(Self { cq, channel, watch, syndromes: Syndromes::default() })
    }

    /// libibverbs' object, valid for as long as `self`.
    #[inline]
    pub fn as_ptr(&self) -> *mut ibv_cq {
        self.cq.as_ptr()
    }

    /// How many entries it holds.
    pub fn capacity(&self) -> u32 {
        // SAFETY: the queue is live, and is never resized.
        unsafe { (*self.as_ptr()).cqe as u32 }
    }

    /// Its channel's descriptor.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    /// Its asynchronous failures.
    pub fn watch(&self) -> &Watch {
        &self.watch
    }

    /// Keeps the syndrome of a failure that was polled, for [`LibraryQp::vendor_syndrome`]. That of a
    /// flush explains nothing, and is left out.
    #[cold]
    #[inline(never)]
    pub fn note_failure(&self, queue_pair: u32, status: Status, vendor_syndrome: u32) {
        if !matches!(status, Status::Flushed | Status::Malformed) {
            self.syndromes.note(queue_pair, vendor_syndrome);
        }
    }

    /// Reads, acknowledges and counts the waiting events, without blocking.
    ///
    /// # Errors
    ///
    /// [`Error::Os`] if the kernel refuses, or [`Error::Forked`] in a forked child.
    pub fn take_events(&self) -> Result<u32> {
        count_events(|| self.take_event())
    }

    /// The same for at most one, and returns whether there was one.
    ///
    /// # Errors
    ///
    /// As for [`take_events`](Self::take_events).
    pub fn take_event(&self) -> Result<bool> {
        let context = self.channel.context();
        context.generation().check()?;
        let verbs = context.verbs();
        let (mut cq, mut cookie) = (null_mut(), null_mut());
        // SAFETY: the channel is live, and serves only this queue.
        if unsafe { (verbs.ibv_get_cq_event)(self.channel.as_ptr(), &mut cq, &mut cookie) } == 0 {
            // SAFETY: the queue is live. Destroying it would wait for ever without this.
            unsafe { (verbs.ibv_ack_cq_events)(self.as_ptr(), 1) };
            return Ok(true);
        }
        self.channel.no_event(io::Error::last_os_error())
    }
}

impl Drop for LibraryCq {
    fn drop(&mut self) {
        let context = self.channel.context();
        if context.generation().is_current() {
            // SAFETY: the queue is ours, and each of its queue pairs held it.
            let code =
                context.destroy(|| unsafe { (context.verbs().ibv_destroy_cq)(self.as_ptr()) });
            os::warn_if_leaked("completion queue", code);
        }
    }
}

/// Owns a queue pair of libibverbs', and keeps its completion queue and domain alive.
#[derive(Debug)]
pub struct LibraryQp {
    /// `None` once destroyed.
    qp: Option<NonNull<ibv_qp>>,
    number: u32,
    syndrome: Syndrome,
    watch: Watch,
    cq: Arc<LibraryCq>,
    domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs does not tie a queue pair to a thread.
unsafe impl Send for LibraryQp {}

impl LibraryQp {
    /// Takes over a queue pair.
    ///
    /// # Safety
    ///
    /// It is live, has no other owner, and was created on `cq`, in `domain` or in a parent domain
    /// of it that outlives the result.
    pub unsafe fn from_raw(
        qp: NonNull<ibv_qp>,
        domain: &Arc<ProtectionDomain>,
        cq: &Arc<LibraryCq>,
    ) -> Self {
        // SAFETY: the queue pair is live.
        let number = unsafe { (*qp.as_ptr()).qp_num };
        Self {
            qp: Some(qp),
            number,
            syndrome: cq.syndromes.join(number),
            watch: Watch::for_library(domain.context(), qp.as_ptr()),
            cq: cq.clone(),
            domain: domain.clone(),
        }
    }

    /// libibverbs' object, or null once it is destroyed.
    #[inline]
    pub fn as_ptr(&self) -> *mut ibv_qp {
        self.qp.map_or(null_mut(), NonNull::as_ptr)
    }

    /// The number that the peer and the completions know it by.
    #[inline]
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Its asynchronous failures.
    pub fn watch(&self) -> &Watch {
        &self.watch
    }

    /// The vendor's code for its first failure, once that has been [noted](LibraryCq::note_failure).
    pub fn vendor_syndrome(&self) -> Option<u32> {
        self.syndrome.get()
    }

    /// Calls `ibv_modify_qp`.
    ///
    /// # Errors
    ///
    /// [`Error::Os`] if the kernel refuses, or [`Error::Forked`] in a forked child.
    pub fn modify(&mut self, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        const ACTION: &str = "change a queue pair's state";
        let context = self.domain.context();
        context.generation().check()?;
        let Some(qp) = self.qp else {
            return Err(Error::os(ACTION, io::ErrorKind::NotConnected.into()));
        };
        // SAFETY: the queue pair is live, and the call may write to this copy of `attr`.
        let code =
            unsafe { (context.verbs().ibv_modify_qp)(qp.as_ptr(), &mut { *attr }, mask as _) };
        let resets = mask & sys::IBV_QP_STATE != 0 && attr.qp_state == sys::IBV_QPS_RESET;
        match os::check(ACTION, code) {
            Err(error) if resets && context.has_stopped_for_good(error.raw_os_error()) => Ok(()),
            outcome => outcome,
        }
    }

    /// Whether the device promises to place each incoming WRITE in order. Ask once connected.
    pub fn places_in_order(&self) -> bool {
        let context = self.domain.context();
        let (Some(qp), Some(query)) = (self.qp, context.verbs().ibv_query_qp_data_in_order) else {
            return false;
        };
        // The answer does not hold for a relaxed key.
        context.device().write_order != WriteOrder::Relaxed
            && context.generation().is_current()
            // SAFETY: the queue pair is live, and this process's.
            && unsafe { query(qp.as_ptr(), sys::IBV_WR_RDMA_WRITE, 0) } == 1
    }

    /// Which of [`Capabilities::IN_ORDER_PLACEMENT`] and [`Capabilities::UNORDERED_WRITES`] the
    /// device reports, for memory that is not [relaxed](crate::Usage::RELAXED). Ask once connected.
    pub fn placement(&self) -> Capabilities {
        let context = self.domain.context();
        let can_ask =
            context.device().kind == DriverKind::Mlx5 && context.generation().is_current();
        // SAFETY: the queue pair is live, this process's, and on an mlx5 device.
        let ask =
            |qp: NonNull<_>| unsafe { ordering::places_out_of_order(qp.as_ptr(), self.number) };
        let unordered = context.device().write_order == WriteOrder::Relaxed
            || self.qp.filter(|_| can_ask).is_some_and(ask);
        let mut placement = Capabilities::empty();
        placement.set(Capabilities::IN_ORDER_PLACEMENT, self.places_in_order());
        placement.set(Capabilities::UNORDERED_WRITES, unordered);
        placement
    }

    /// Destroys it, after which the device touches none of its memory. Repeating does nothing.
    ///
    /// # Errors
    ///
    /// [`Fault::Stop`] if the kernel refuses, or in a forked child.
    pub fn destroy(&mut self) -> Result<(), Fault> {
        let Some(qp) = self.qp else { return Ok(()) };
        let context = self.domain.context();
        if !context.generation().is_current() {
            return Err(Fault::Stop(libc::EACCES));
        }
        // SAFETY: the queue pair is ours, and is forgotten after success.
        os::status(context.destroy(|| unsafe { (context.verbs().ibv_destroy_qp)(qp.as_ptr()) }))
            .map_err(|error| Fault::Stop(error.raw_os_error().unwrap_or(libc::EIO)))?;
        self.qp = None;
        Ok(())
    }
}

impl Drop for LibraryQp {
    fn drop(&mut self) {
        if !self.domain.context().generation().is_current() {
            return;
        }
        self.cq.syndromes.leave(self.number, &self.syndrome);
        if let Err(error) = self.destroy() {
            tracing::warn!(%error, "leaking a queue pair, with its completion queue and domain");
            mem::forget((self.cq.clone(), self.domain.clone()));
        }
    }
}
