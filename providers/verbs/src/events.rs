//! Asynchronous events: failures that a device reports outside its completion queues.
//!
//! They arrive on one descriptor per context, which many threads share. Whoever reads an event
//! leaves it with the [`Watch`] of the queue concerned, and wakes that queue's owner.

use std::collections::HashMap;
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use rdma_core_sys as sys;

use crate::{Context, Error, Result, os};

/// A failure that ends a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum AsyncFailure {
    #[error("the completion queue overflowed or became unreachable")]
    CompletionQueue,
    #[error("the device ended the connection")]
    QueuePair,
    #[error("the peer sent an invalid request")]
    InvalidRequest,
    #[error("the peer used a key or range that it has no access to")]
    Access,
    #[error("the device failed or was removed")]
    Device,
}

/// Receives the asynchronous failures of one queue.
#[derive(Debug)]
pub struct Watch(Observer);

/// Reads what a [`Watch`] receives, without borrowing the queue that owns it.
#[derive(Clone, Debug)]
pub struct Observer {
    context: Arc<Context>,
    handle: u64,
    serial: u64,
}

impl Observer {
    /// See [`Watch::failure`]. Once the queue is gone, only the device's failure is left.
    pub fn failure(&self) -> Option<AsyncFailure> {
        let mut table = self.context.watchers.lock();
        let own = table.slot(self).and_then(|slot| slot.failure);
        own.or(table.device_failed.then_some(AsyncFailure::Device))
    }
}

impl Watch {
    /// For a queue that will be created by a raw kernel command, with [`handle`](Self::handle) as
    /// its `user_handle`.
    pub(crate) fn new(context: &Arc<Context>) -> Self {
        let serial = next_serial();
        // Odd, unlike the addresses that libibverbs uses as handles.
        Self::register(context, serial << 1 | 1, serial)
    }

    pub(crate) fn for_library<T>(context: &Arc<Context>, object: *mut T) -> Self {
        Self::register(context, object.expose_provenance() as u64, next_serial())
    }

    fn register(context: &Arc<Context>, handle: u64, serial: u64) -> Self {
        let slot = Slot { serial, failure: None, waker: None };
        context.watchers.lock().slots.insert(handle, slot);
        Self(Observer { context: context.clone(), handle, serial })
    }

    /// The number by which the kernel's events name the queue.
    pub(crate) fn handle(&self) -> u64 {
        self.0.handle
    }

    /// The queue's device.
    pub fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    /// The first failure that [`Context::dispatch_events`] has seen, on any thread.
    pub fn failure(&self) -> Option<AsyncFailure> {
        self.0.failure()
    }

    /// A second way to ask for [`failure`](Self::failure).
    pub fn observer(&self) -> Observer {
        self.0.clone()
    }

    pub(crate) fn fail_completion_queue(&self) {
        self.0.context.watchers.report(self.0.handle, AsyncFailure::CompletionQueue);
    }

    /// Has `waker` woken at the queue's first failure, and at the device's. An owner that sleeps
    /// needs this, because another thread may take the event from the shared descriptor.
    pub fn set_waker(&self, waker: Waker) {
        let mut table = self.0.context.watchers.lock();
        let overdue = table.device_failed.then(|| waker.clone());
        let replaced = table.slot(&self.0).and_then(|slot| slot.waker.replace(waker));
        // A waker may own a watch, whose destructor takes the lock.
        drop(table);
        drop(replaced);
        overdue.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !self.0.context.generation().is_current() {
            return;
        }
        let mut table = self.0.context.watchers.lock();
        let removed = table.slot(&self.0).is_some().then(|| table.slots.remove(&self.0.handle));
        drop(table);
        drop(removed);
    }
}

fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

#[derive(Default)]
pub(crate) struct Watchers(Mutex<Table>);

#[derive(Default)]
struct Table {
    slots: HashMap<u64, Slot>,
    device_failed: bool,
    /// The kernel has said that the device is dead, which it does once nothing of it runs.
    had_last_event: bool,
}

struct Slot {
    /// Tells the watch of a destroyed queue from that of a new one at the same address.
    serial: u64,
    failure: Option<AsyncFailure>,
    waker: Option<Waker>,
}

impl Watchers {
    fn lock(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn device_failed(&self) -> bool {
        self.lock().device_failed
    }

    pub(crate) fn had_last_event(&self) -> bool {
        self.lock().had_last_event
    }

    /// Returns whether that is news.
    pub(crate) fn fail_device(&self) -> bool {
        let mut table = self.lock();
        if std::mem::replace(&mut table.device_failed, true) {
            return false;
        }
        let wakers: Vec<_> = table.slots.values().filter_map(|slot| slot.waker.clone()).collect();
        drop(table);
        wakers.into_iter().for_each(Waker::wake);
        true
    }

    fn report(&self, handle: u64, failure: AsyncFailure) {
        let mut table = self.lock();
        let Some(slot) = table.slots.get_mut(&handle).filter(|it| it.failure.is_none()) else {
            return;
        };
        slot.failure = Some(failure);
        let waker = slot.waker.clone();
        drop(table);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Table {
    fn slot(&mut self, watch: &Observer) -> Option<&mut Slot> {
        self.slots.get_mut(&watch.handle).filter(|slot| slot.serial == watch.serial)
    }
}

impl Context {
    /// Reads every waiting asynchronous event, without blocking, and passes each failure to the
    /// [`Watch`] of its queue.
    ///
    /// # Errors
    ///
    /// If the descriptor cannot be read.
    pub fn dispatch_events(&self) -> Result<()> {
        self.read_events(|event_type, failure| {
            tracing::debug!(
                device = self.device().name,
                event_type,
                ?failure,
                "asynchronous event"
            );
        })
    }

    /// Logging runs the application's code, which not every caller can allow.
    pub(crate) fn read_events(
        &self,
        log: impl Fn(sys::ibv_event_type, Option<AsyncFailure>),
    ) -> Result<()> {
        self.generation().check()?;
        // `ibv_get_async_event` would take the handle of a raw queue for a pointer.
        while let Some(record) = os::read_record::<16>(self.async_fd())
            .map_err(|source| Error::os("read the device's events", source))?
        {
            let [handle @ .., a, b, c, d, _, _, _, _] = record;
            let event_type = u32::from_ne_bytes([a, b, c, d]);
            log(event_type, self.dispatch(u64::from_ne_bytes(handle), event_type));
        }
        if self.watches_node && !self.has_node() {
            self.note_removal();
        }
        Ok(())
    }

    fn dispatch(&self, handle: u64, event_type: sys::ibv_event_type) -> Option<AsyncFailure> {
        let failure = match event_type {
            sys::IBV_EVENT_CQ_ERR => Some(AsyncFailure::CompletionQueue),
            sys::IBV_EVENT_QP_FATAL => Some(AsyncFailure::QueuePair),
            sys::IBV_EVENT_QP_REQ_ERR => Some(AsyncFailure::InvalidRequest),
            sys::IBV_EVENT_QP_ACCESS_ERR => Some(AsyncFailure::Access),
            sys::IBV_EVENT_DEVICE_FATAL => Some(AsyncFailure::Device),
            _ => None,
        };
        match failure {
            Some(AsyncFailure::Device) => {
                self.watchers.lock().had_last_event = true;
                self.note_removal();
            }
            Some(failure) => self.watchers.report(handle, failure),
            None => {}
        }
        if handle & 1 == 0 {
            let mut event = sys::ibv_async_event { event_type, ..Default::default() };
            event.element.qp = with_exposed_provenance_mut(handle as usize);
            // SAFETY: an even handle of a queue is libibverbs' object, whose destruction waits
            // for this call. The call ignores the handle in events of a port or device.
            unsafe { (self.verbs().ibv_ack_async_event)(&mut event) };
        }
        failure
    }
}
