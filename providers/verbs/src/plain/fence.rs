//! A fence kept in software, for a NIC that has one only on SENDs.

#![forbid(unsafe_code)]

use rdma_core_sys::{self as sys, ibv_send_wr};

/// Holds a fenced request, and all behind it, until the READs before it have completed.
#[derive(Debug, Default)]
pub(super) struct Fence {
    /// The newest READ that the device has and has not completed. READs complete in order.
    read: Option<u32>,
}

impl Fence {
    /// Counts how many of `requests` the device may have now, and takes them to be posted.
    pub(super) fn admit<'a>(&mut self, requests: impl Iterator<Item = &'a ibv_send_wr>) -> usize {
        let mut follows_write = false;
        let admits = |request: &&ibv_send_wr| {
            // cxgb4 may merge a SEND into the WRITE before it, and then drops its fence too.
            let device_waits = request.opcode == sys::IBV_WR_SEND && !follows_write;
            let is_fenced = request.send_flags & sys::IBV_SEND_FENCE != 0;
            if is_fenced && self.read.is_some() && !device_waits {
                return false;
            }
            if request.opcode == sys::IBV_WR_RDMA_READ {
                self.read = Some(request.wr_id as u32);
            }
            follows_write = request.opcode == sys::IBV_WR_RDMA_WRITE;
            true
        };
        requests.take_while(admits).count()
    }

    /// Takes note of a completion, and returns whether it opens the fence.
    pub(super) fn complete(&mut self, request: u32) -> bool {
        self.read.take_if(|read| *read == request).is_some()
    }
}
