//! The descriptors on which a hub hears of a whole device, or of many connections.

#![forbid(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::{Sources, Subscription};
use crate::Result;
use crate::transport::{Device, News};

#[derive(Debug)]
pub(super) struct Watched {
    news: Arc<dyn News>,
    /// The same, if it is a device.
    device: Option<Arc<dyn Device>>,
    alarm: Option<OwnedFd>,
    /// The hub's completion queues on it, with their sizes.
    pub(super) queues: Vec<(usize, u32)>,
    subscription: Subscription,
}

impl Watched {
    pub(super) fn new(
        news: Arc<dyn News>,
        device: Option<Arc<dyn Device>>,
        subscription: Subscription,
    ) -> Result<Self> {
        let alarm = device.as_ref().and_then(|device| device.alarm());
        let watched = Self { news, device, alarm, queues: Vec::new(), subscription };
        let watcher = watched.subscription.watcher(Sources::CONNECTION);
        watched.descriptors().try_for_each(|fd| watcher.watch(fd, false))?;
        // It may have gone before anything here could hear of that.
        if watched.is_gone() {
            watcher.wake();
        }
        Ok(watched)
    }

    pub(super) fn is(&self, news: &Arc<dyn News>) -> bool {
        Arc::ptr_eq(&self.news, news)
    }

    pub(super) fn is_gone(&self) -> bool {
        self.device.as_ref().is_some_and(|device| device.is_gone())
    }

    pub(super) fn take_events(&self) -> Result<()> {
        if let Some(alarm) = &self.alarm {
            while let Ok(_) | Err(Errno::NOBUFS) = recv(alarm, &mut [0; 1], RecvFlags::DONTWAIT) {}
        }
        self.news.take_events()
    }

    pub(super) fn unwatch(&self, fd: BorrowedFd<'_>) {
        self.subscription.watcher(Sources::CONNECTION).unwatch(fd);
    }

    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.alarm.iter().map(AsFd::as_fd).chain([self.news.event_fd()])
    }
}

/// Others may keep the descriptors open.
impl Drop for Watched {
    fn drop(&mut self) {
        self.descriptors().for_each(|fd| self.unwatch(fd));
    }
}
