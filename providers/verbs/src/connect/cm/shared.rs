//! One descriptor for many established connections.
//!
//! Each makes its handshake on a channel of its own. All that is left to hear afterwards is its end,
//! so no event has to be kept.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use rdma_core_sys::rdma_cm_id;

use super::channel::Channel;
use super::id::Ending;
use crate::Result;

/// Takes rdma_cm's events for any number of connections: see
/// [`Connection::share_events`](crate::Connection::share_events). Its descriptor is readable when
/// [`dispatch`](Self::dispatch) has work.
#[derive(Debug)]
pub struct SharedEvents {
    pub(super) channel: Arc<Channel>,
    /// By the address of the identifier.
    members: Mutex<HashMap<usize, Arc<Member>>>,
}

#[derive(Debug)]
struct Member {
    ending: Mutex<Option<Ending>>,
    waker: Waker,
}

impl Member {
    fn end(&self, how: Ending) {
        let mut ending = lock(&self.ending);
        let was_open = ending.is_none();
        *ending = Some(how).max(*ending);
        drop(ending);
        if was_open {
            self.waker.wake_by_ref();
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl SharedEvents {
    /// Opens one.
    ///
    /// # Errors
    ///
    /// If the machine lacks librdmacm, rdma_cm or a descriptor.
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { channel: Channel::new()?, members: Mutex::default() }))
    }

    /// Reads every waiting event, without blocking, and wakes the connections that have ended.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if they cannot be read, or
    /// [`Error::Forked`](crate::Error::Forked) in a forked child.
    pub fn dispatch(&self) -> Result<()> {
        self.channel.generation.check()?;
        while let Some(event) = self.channel.next_event()? {
            // SAFETY: the event is valid until acknowledged.
            let (id, kind) = unsafe { ((*event).id, (*event).event) };
            // Until then its identifier cannot be freed, so the address is no successor's.
            let member = self.members().get(&id.addr()).cloned();
            // SAFETY: it is acknowledged once, and before a waker could drop its connection.
            unsafe { (self.channel.cm.rdma_ack_cm_event)(event) };
            if let Some((member, ending)) = member.zip(Ending::of(kind)) {
                member.end(ending);
            }
        }
        Ok(())
    }

    fn members(&self) -> MutexGuard<'_, HashMap<usize, Arc<Member>>> {
        lock(&self.members)
    }
}

impl AsFd for SharedEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

/// One identifier's place on [`SharedEvents`].
pub(super) struct Share {
    shared: Arc<SharedEvents>,
    key: usize,
    member: Arc<Member>,
}

impl Share {
    pub(super) fn new(shared: &Arc<SharedEvents>, id: *mut rdma_cm_id, waker: Waker) -> Self {
        let member = Arc::new(Member { ending: None.into(), waker });
        shared.members().insert(id.addr(), member.clone());
        Self { shared: shared.clone(), key: id.addr(), member }
    }

    pub(super) fn ending(&self) -> Option<Ending> {
        *lock(&self.member.ending)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        // In a forked child, a thread that no longer exists may hold the lock.
        if self.shared.channel.generation.is_current() {
            self.shared.members().remove(&self.key);
        }
    }
}
