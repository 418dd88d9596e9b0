//! The plain provider's completion queue.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use immring_core::provider::{Completion, CompletionQueue, Event, Fault, Imm, Status, Ticket};
use rdma_core_sys::{self as sys, ibv_wc};

use crate::{Context, DeviceCq, LibraryCq, Result, Watch, os};

/// A completion queue of the [`Plain`](super::Plain) provider.
#[derive(Debug)]
pub struct PlainCq(Arc<LibraryCq>);

impl PlainCq {
    pub(super) fn new(context: &Arc<Context>, entries: u32) -> Result<Self> {
        LibraryCq::new(context, entries).map(Self)
    }

    pub(super) fn library(&self) -> &Arc<LibraryCq> {
        &self.0
    }
}

// SAFETY: `ibv_poll_cq` reports only finished work, after the device's read barrier.
unsafe impl CompletionQueue for PlainCq {
    fn poll(&mut self) -> Option<Completion> {
        let mut entry = ibv_wc::default();
        // SAFETY: the queue is live, and there is room for one entry.
        match unsafe { sys::ibv_poll_cq(self.0.as_ptr(), 1, &mut entry) } {
            0 => None,
            1 => Some(Completion { queue: entry.qp_num, event: event(&entry) }),
            // The library could not attribute an entry, and a completion needs a queue pair.
            _ => {
                self.0.watch().fail_completion_queue();
                None
            }
        }
    }

    fn arm(&mut self) -> Result<(), Fault> {
        // SAFETY: the queue is live.
        os::status(unsafe { sys::ibv_req_notify_cq(self.0.as_ptr(), 0) })
            .map_err(|error| Fault::Arm(error.raw_os_error().unwrap_or(libc::EIO)))
    }
}

impl DeviceCq for PlainCq {
    fn event_fd(&self) -> BorrowedFd<'_> {
        self.0.event_fd()
    }

    fn take_events(&mut self) -> Result<u32> {
        self.0.take_events()
    }

    fn take_event(&mut self) -> Result<()> {
        self.0.take_event().map(drop)
    }

    fn capacity(&self) -> u32 {
        self.0.capacity()
    }

    fn watch(&self) -> &Watch {
        self.0.watch()
    }
}

fn event(entry: &ibv_wc) -> Event {
    // A failure's opcode means nothing.
    if entry.status != sys::IBV_WC_SUCCESS {
        return Event::Failed(status(entry.status));
    }
    match entry.opcode {
        sys::IBV_WC_SEND
        | sys::IBV_WC_RDMA_WRITE
        | sys::IBV_WC_RDMA_READ
        | sys::IBV_WC_COMP_SWAP
        | sys::IBV_WC_FETCH_ADD => Event::Finished(Ticket(entry.wr_id as u32)),
        sys::IBV_WC_RECV => Event::Received(entry.byte_len),
        sys::IBV_WC_RECV_RDMA_WITH_IMM => {
            // SAFETY: both fields of the union are 32-bit integers.
            let wire = unsafe { entry.__bindgen_anon_1.imm_data };
            Event::Immediate(Imm::from_wire(wire.to_ne_bytes()))
        }
        _ => Event::Failed(Status::Malformed),
    }
}

fn status(code: sys::ibv_wc_status) -> Status {
    match code {
        sys::IBV_WC_LOC_LEN_ERR => Status::LocalLength,
        sys::IBV_WC_LOC_QP_OP_ERR => Status::LocalOperation,
        sys::IBV_WC_LOC_PROT_ERR => Status::LocalProtection,
        sys::IBV_WC_LOC_ACCESS_ERR => Status::LocalAccess,
        sys::IBV_WC_WR_FLUSH_ERR => Status::Flushed,
        sys::IBV_WC_MW_BIND_ERR => Status::Bind,
        sys::IBV_WC_BAD_RESP_ERR => Status::BadResponse,
        sys::IBV_WC_REM_INV_REQ_ERR => Status::RemoteInvalidRequest,
        sys::IBV_WC_REM_ACCESS_ERR => Status::RemoteAccess,
        sys::IBV_WC_REM_OP_ERR => Status::RemoteOperation,
        sys::IBV_WC_REM_ABORT_ERR => Status::RemoteAborted,
        sys::IBV_WC_RETRY_EXC_ERR => Status::RetriesExhausted,
        sys::IBV_WC_RNR_RETRY_EXC_ERR => Status::ReceiverNotReady,
        other => Status::Other(other as u8),
    }
}
