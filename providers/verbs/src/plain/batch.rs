//! Requests that wait for the doorbell, so that one call posts them all.

use std::ptr::null_mut;
use std::{fmt, io};

use immring_core::provider::Local;
use rdma_core_sys::{self as sys, ibv_qp, ibv_send_wr, ibv_sge};

use super::fence::Fence;
use crate::os;

/// A longer run of requests is posted in parts.
const CAPACITY: u32 = 16;

pub(super) struct Batch {
    requests: Box<[(ibv_send_wr, ibv_sge)]>,
    /// A copy of each inline payload, whose original may be gone before the doorbell.
    inline: Box<[u8]>,
    max_inline: usize,
    len: usize,
    fence: Option<Fence>,
}

/// What a request carries.
pub(super) enum Payload<'a> {
    None,
    Inline(&'a [u8]),
    Segment(Local),
}

// SAFETY: the pointers in the requests are set, used and dead within `post`.
unsafe impl Send for Batch {}

impl Batch {
    /// A whole queue of requests may have to wait behind `fence`.
    pub(super) fn new(send_depth: u32, max_inline: u32, fence: Option<Fence>) -> Self {
        let most = if fence.is_some() { u32::MAX } else { CAPACITY };
        let (capacity, max_inline) = (send_depth.clamp(1, most) as usize, max_inline as usize);
        let requests = vec![Default::default(); capacity].into();
        Self { requests, inline: vec![0; capacity * max_inline].into(), max_inline, len: 0, fence }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn is_full(&self) -> bool {
        self.len == self.requests.len()
    }

    pub(super) fn push(&mut self, mut request: ibv_send_wr, payload: Payload<'_>) {
        request.num_sge = (!matches!(payload, Payload::None)).into();
        let segment = match payload {
            Payload::None => ibv_sge::default(),
            Payload::Inline(bytes) => {
                self.inline[self.len * self.max_inline..][..bytes.len()].copy_from_slice(bytes);
                request.send_flags |= sys::IBV_SEND_INLINE;
                ibv_sge { addr: 0, length: bytes.len() as u32, lkey: 0 }
            }
            Payload::Segment(local) => segment(local),
        };
        self.requests[self.len] = (request, segment);
        self.len += 1;
    }

    pub(super) fn clear(&mut self) {
        self.len = 0;
    }

    /// Takes note of a completion, and returns whether it has freed requests to be posted.
    #[inline]
    pub(super) fn complete(&mut self, request: u32) -> bool {
        self.fence.as_mut().is_some_and(|fence| fence.complete(request)) && !self.is_empty()
    }

    /// Hands the device every request that is not behind the fence, and forgets those. `last`
    /// follows them, and is null if there is a fence.
    ///
    /// # Safety
    ///
    /// `qp` is live, and the requests obey the posting rules.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        qp: *mut ibv_qp,
        last: *mut ibv_send_wr,
    ) -> io::Result<()> {
        let mut first = last;
        let waiting = self.requests[..self.len].iter().map(|(request, _)| request);
        let count = self.fence.as_mut().map_or(self.len, |fence| fence.admit(waiting));
        for (index, (request, segment)) in self.requests[..count].iter_mut().enumerate().rev() {
            if request.send_flags & sys::IBV_SEND_INLINE != 0 {
                let copy = self.inline[index * self.max_inline..].as_ptr();
                segment.addr = copy.expose_provenance() as u64;
            }
            request.sg_list = segment;
            request.next = first;
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: the list was just linked, and the caller vouches for the rest.
        let posted = os::status(unsafe { sys::ibv_post_send(qp, first, &mut null_mut()) });
        if count < self.len {
            self.requests.copy_within(count..self.len, 0);
            self.inline.copy_within(count * self.max_inline..self.len * self.max_inline, 0);
        }
        self.len -= count;
        posted
    }
}

pub(super) fn segment(local: Local) -> ibv_sge {
    ibv_sge { addr: local.addr, length: local.len, lkey: local.key }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("len", &self.len).finish_non_exhaustive()
    }
}
