//! Describing a link for other code, and what that code still needs of the host.
//!
//! Once a link has been described, it is neither polled nor posted to.

use std::io;

use immring_core::handover::LinkDescription;

use super::Connection;
use crate::reactor::{Deadline, Member, Sources};
use crate::transport::{AnyCq, AnyQp};
use crate::{Error, ErrorKind, Result};

impl Connection {
    /// The link's part of a description, if it can be handed over. This changes nothing.
    pub(crate) fn describe_link(&self) -> Result<LinkDescription> {
        self.check_process()?;
        if self.has_transfers() {
            return Err(Error::WOULD_BLOCK);
        }
        let link = self.link.describe()?;
        if !self.with_device_queues(|qp, _| qp.can_be_handed_over()) {
            let reason = "that takes the mlx5 or the rxe provider";
            return Err(Error::new(ErrorKind::Unsupported, reason));
        }
        Ok(link)
    }

    /// The bytes of a description. Afterwards the link may only be stopped.
    pub(crate) fn describe(&self) -> Result<Vec<u8>> {
        let link = self.describe_link()?;
        // The description counts the events, so none may be left from before it.
        self.take_completion_events()?;
        // A tick would wake the descriptor, with nobody to take it.
        self.subscription.repeat(None)?;
        let description = self.with_device_queues(|qp, cq| qp.describe(cq, link));
        Ok(description.expect("the provider has been checked"))
    }

    /// # Safety
    ///
    /// As for [`Handover::ring_doorbell`](crate::Handover::ring_doorbell).
    pub(crate) unsafe fn ring_doorbell(&self, register: *mut u64, word: u64) -> io::Result<()> {
        self.check_process()?;
        // SAFETY: passed on to the caller. A doorbell leaves the queues as the link knows them.
        unsafe { self.link.with_queues(|qp, _| qp.ring_doorbell(register, word)) }
    }

    pub(crate) fn arm_for_other_code(&self) -> io::Result<()> {
        self.check_process()?;
        self.with_device_queues(|_, cq| cq.arm_for_other_code())
    }

    /// Makes the descriptor unreadable, and counts the completion events. A hub has its own.
    pub(crate) fn take_events_for_other_code(&self) -> Result<u32> {
        self.check_process()?;
        if self.inbox.is_none() {
            let ready = self.reactor().take_sources(Deadline::Now, Sources::empty())?;
            if !(ready - Sources::COMPLETION).is_empty() {
                self.is_disconnected();
            }
        }
        self.take_completion_events()
    }

    pub(crate) fn stop(&self) -> Result<()> {
        self.check_process()?;
        Ok(self.link.stop()?)
    }

    fn take_completion_events(&self) -> Result<u32> {
        self.with_device_queues(|_, cq| cq.take_events())
    }

    /// Lends the device's own queues, even in a hub. Nothing in this file posts or polls with them.
    fn with_device_queues<R>(&self, call: impl FnOnce(&mut AnyQp, &mut AnyCq) -> R) -> R {
        // SAFETY: see above. Describing posts nothing: the link has rung for all that it posted.
        unsafe {
            self.link.with_queues(|qp, cq| match cq.downcast_mut::<Member>() {
                Some(member) => member.with_queue(|cq| call(qp, cq)),
                None => call(qp, cq),
            })
        }
    }
}
