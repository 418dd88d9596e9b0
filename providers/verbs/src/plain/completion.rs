//! The plain provider's completion queue.

use std::fmt;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use immring_core::provider::{
    Completion, CompletionQueue, Event, Fault, Imm, Report, Status, Ticket, Work,
};
use rdma_core_sys::{self as sys, ibv_wc};

use super::queue::RECEIVE_ID;
use crate::{Context, DeviceCq, LibraryCq, Result, Watch, os};

/// One call of the library takes up to this many completions, under one lock.
const BATCH: usize = 16;

/// A completion queue of the [`Plain`](super::Plain) provider.
pub struct PlainCq {
    library: Arc<LibraryCq>,
    entries: [ibv_wc; BATCH],
    /// The entries that the library has given, and that have not been passed on.
    taken: Range<usize>,
}

impl PlainCq {
    pub(super) fn new(context: &Arc<Context>, entries: u32) -> Result<Self> {
        let library = LibraryCq::new(context, entries)?;
        Ok(Self { library, entries: Default::default(), taken: 0..0 })
    }

    pub(super) fn library(&self) -> &Arc<LibraryCq> {
        &self.library
    }

    #[inline(always)]
    fn oldest(&self) -> Option<&ibv_wc> {
        (!self.taken.is_empty()).then(|| &self.entries[self.taken.start % BATCH])
    }

    fn take_more(&mut self) {
        // SAFETY: the queue is live, and there is room for that many entries.
        let count = unsafe {
            sys::ibv_poll_cq(self.library.as_ptr(), BATCH as i32, self.entries.as_mut_ptr())
        };
        // The library could not attribute an entry, and a completion needs a queue pair.
        if count < 0 {
            self.library.watch().fail_completion_queue();
        }
        self.taken = 0..count.max(0) as usize;
    }
}

impl fmt::Debug for PlainCq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PlainCq").field(&self.library).finish_non_exhaustive()
    }
}

// SAFETY: `ibv_poll_cq` reports only finished work, after the device's read barrier.
unsafe impl CompletionQueue for PlainCq {
    fn poll(&mut self) -> Option<Completion> {
        if self.taken.is_empty() {
            self.take_more();
        }
        let entry = self.oldest()?;
        let completion = Completion { queue: entry.qp_num, event: event(entry) };
        if let Event::Failed(status) = completion.event {
            self.library.note_failure(entry.qp_num, status, entry.vendor_err);
        }
        self.taken.start += 1;
        Some(completion)
    }

    fn poll_report(&mut self) -> Option<Report> {
        let completion = self.poll()?;
        let entry = &self.entries[(self.taken.start - 1) % BATCH];
        if entry.status == sys::IBV_WC_SUCCESS {
            let imm = (entry.wc_flags & sys::IBV_WC_WITH_IMM != 0).then(|| immediate(entry));
            return Some(Report::of_success(completion, entry.byte_len, imm));
        }
        let failed = match entry.wr_id {
            RECEIVE_ID => Work::Receive,
            id => Work::Request(Ticket(id as u32)),
        };
        Some(Report::of_failure(completion, Some(failed), entry.vendor_err))
    }

    /// It leaves asking the library to `poll`, or an empty queue would be asked twice.
    fn poll_immediate(&mut self, queue: u32) -> Option<Imm> {
        let entry = self.oldest().filter(|entry| {
            entry.status == sys::IBV_WC_SUCCESS
                && entry.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM
                && entry.qp_num == queue
        })?;
        let imm = immediate(entry);
        self.taken.start += 1;
        Some(imm)
    }

    fn arm(&mut self) -> Result<(), Fault> {
        // SAFETY: the queue is live.
        os::status(unsafe { sys::ibv_req_notify_cq(self.library.as_ptr(), 0) })
            .map_err(|error| Fault::Arm(error.raw_os_error().unwrap_or(libc::EIO)))
    }
}

impl DeviceCq for PlainCq {
    fn event_fd(&self) -> BorrowedFd<'_> {
        self.library.event_fd()
    }

    fn take_events(&mut self) -> Result<u32> {
        self.library.take_events()
    }

    fn take_event(&mut self) -> Result<()> {
        self.library.take_event().map(drop)
    }

    fn capacity(&self) -> u32 {
        self.library.capacity()
    }

    fn watch(&self) -> &Watch {
        self.library.watch()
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
        sys::IBV_WC_RECV_RDMA_WITH_IMM => Event::Immediate(immediate(entry)),
        _ => Event::Failed(Status::Malformed),
    }
}

fn immediate(entry: &ibv_wc) -> Imm {
    // SAFETY: both fields of the union are 32-bit integers.
    Imm::from_wire(unsafe { entry.__bindgen_anon_1.imm_data }.to_ne_bytes())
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
