//! What this end does to the peer's memory by itself: WRITEs to its window, and notices.

use core::hint::cold_path;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::fence;

use immring_core::provider::{Access, Imm, Local, Remote, Status};

use crate::keys::{self, Keys, Registration};
use crate::prefetch::{LINE, claim};
use crate::segment::{Notice, SHORT_SEND, Segment};

/// A connection has one. The port holds it while all requests are finished, and otherwise the
/// engine does. That keeps requests in order, with no lock while there are only messages.
#[derive(Debug)]
pub(crate) struct Outlet {
    pub(crate) peer: Segment,
    window: Option<Registration>,
    /// How many of the peer's receives have been used.
    used: u32,
    /// How many it had posted when last asked.
    posted: u32,
}

impl Outlet {
    pub(crate) fn new(peer: Segment, window: Option<Registration>) -> Self {
        Self { peer, window, used: 0, posted: 0 }
    }

    pub(crate) fn position(&self) -> u32 {
        self.used
    }

    /// A posted receive also means that the peer is done with that slot's notice and buffer.
    #[inline(always)]
    pub(crate) fn has_receive(&mut self) -> bool {
        if self.used == self.posted {
            cold_path();
            self.posted = self.peer.receives_posted().load(Acquire);
        }
        self.used != self.posted
    }

    /// Has the next notice's line on its way while the payload is being copied.
    #[inline(always)]
    pub(crate) fn claim_notice(&self) {
        claim(core::ptr::from_ref(self.peer.notice(self.used)).cast());
    }

    /// Where `len` bytes at `to` are, if they are in the window.
    #[inline(always)]
    pub(crate) fn locate(&self, to: Remote, len: u32) -> Option<*mut u8> {
        self.window.as_ref()?.locate(Local { addr: to.addr, len, key: to.key }, Access::empty())
    }

    /// # Safety
    ///
    /// `to` is what [`locate`](Self::locate) gave for `from.len` bytes.
    #[inline(always)]
    pub(crate) unsafe fn write(keys: &impl Keys, from: Local, to: *mut u8) -> Result<(), Status> {
        claim(to);
        claim(to.wrapping_add(from.len as usize).wrapping_sub(1));
        // A peer that polls its memory takes one WRITE as proof of those before it.
        fence(Release);
        // SAFETY: passed on to the caller.
        unsafe { keys::fetch(keys, (from, Access::empty()), to, from.len) }
    }

    /// Whether a SEND fits the buffer, and is sure to fit the next receive, which is posted.
    #[inline]
    pub(crate) fn is_short(&self, len: u32) -> bool {
        len <= SHORT_SEND && len <= self.peer.signs().shortest_receive.load(Relaxed)
    }

    /// # Safety
    ///
    /// The SEND [is short](Self::is_short).
    #[inline]
    pub(crate) unsafe fn send(
        &mut self,
        keys: &impl Keys,
        from: Local,
        behind: Option<u32>,
    ) -> Result<(), Status> {
        let buffer = self.peer.buffer(self.used);
        claim(buffer);
        self.claim_notice();
        // SAFETY: a short SEND fits the buffer.
        unsafe { keys::fetch(keys, (from, Access::empty()), buffer, from.len) }?;
        self.announce(Notice::SHORT_SEND, from.len, behind);
        Ok(())
    }

    /// Announces a WRITE of `len` bytes that has gone straight to `place`, which the peer calls `to`.
    #[inline(always)]
    pub(crate) fn announce_write(&mut self, imm: Imm, to: Remote, place: *const u8, len: u32) {
        self.peer.notice(self.used).place.store(to.addr as u32, Relaxed);
        self.announce(Notice::IMMEDIATE, imm.value(), None);
        // The next WRITE is likely to follow on. The line that it shares with this one is about to
        // be read, and so is left alone.
        let end = place.wrapping_add(len as usize);
        claim(end.wrapping_add(LINE));
        claim(end.wrapping_add(2 * LINE));
    }

    /// Uses the next receive. The peer reports it once its request lane has reached `behind`.
    #[inline(always)]
    pub(crate) fn announce(&mut self, mut kind: u32, value: u32, behind: Option<u32>) {
        let notice = self.peer.notice(self.used);
        if let Some(position) = behind {
            notice.behind.store(position, Relaxed);
            kind |= Notice::BEHIND;
        }
        notice.value.store(value, Relaxed);
        notice.tag.store(Notice::tag(self.used, kind), Release);
        self.used = self.used.wrapping_add(1);
    }
}
