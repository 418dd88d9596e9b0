//! The judge: a queue pair that libmlx5 drives, with rings as large as the provider's.

use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use immring_core::provider::Local;
use immring_mlx5_model::transitions;
use immring_verbs::{Context, LibraryCq, LibraryQp, ProtectionDomain, sys};

use crate::loopback::{CQ_ENTRIES, DEVICE, MAX_GATHER, SIZES};
use crate::request::Request;

pub(crate) struct Library {
    qp: LibraryQp,
    pub(crate) cq: Arc<LibraryCq>,
    /// Requests posted. Each one's `wr_id` is how many came before it.
    posted: u64,
}

impl Library {
    pub(crate) fn new() -> Self {
        /// `IBV_QP_EX_WITH_*` for WRITE and SEND, with and without immediates, READ and atomics.
        const OPERATIONS: u64 = 0x7f;
        let context = Context::open(DEVICE).unwrap();
        let domain = ProtectionDomain::new(&context).unwrap();
        let cq = LibraryCq::new(&context, CQ_ENTRIES).unwrap();
        let mut attr = sys::ibv_qp_init_attr_ex {
            send_cq: cq.as_ptr(),
            recv_cq: cq.as_ptr(),
            cap: sys::ibv_qp_cap {
                max_send_wr: SIZES.send_depth,
                max_recv_wr: SIZES.recv_depth,
                max_send_sge: MAX_GATHER,
                max_recv_sge: 1,
                max_inline_data: SIZES.max_inline,
            },
            qp_type: sys::IBV_QPT_RC,
            comp_mask: sys::IBV_QP_INIT_ATTR_PD | sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: domain.as_ptr(),
            send_ops_flags: OPERATIONS,
            ..Default::default()
        };
        // SAFETY: the objects are live, and the new queue pair has no other owner.
        let mut qp = unsafe {
            let qp =
                (sys::mlx5().unwrap().mlx5dv_create_qp)(context.as_ptr(), &mut attr, null_mut());
            LibraryQp::from_raw(NonNull::new(qp).unwrap(), &domain, &cq)
        };
        transitions(qp.number()).iter().for_each(|(attr, mask)| qp.modify(attr, *mask).unwrap());
        Self { qp, cq, posted: 0 }
    }

    pub(crate) fn number(&self) -> u32 {
        self.qp.number()
    }

    /// Posts a batch with one call.
    pub(crate) fn post(&mut self, batch: &[Request]) {
        let mut list: Vec<_> = batch.iter().map(Request::for_library).collect();
        let mut next = null_mut();
        for (index, (request, segments)) in list.iter_mut().enumerate().rev() {
            request.wr_id = self.posted + index as u64;
            (request.sg_list, request.num_sge) = (segments.as_mut_ptr(), segments.len() as i32);
            request.next = next;
            next = request;
        }
        self.posted += batch.len() as u64;
        // SAFETY: the list is linked, and the model checks each key before it touches memory.
        assert_eq!(unsafe { sys::ibv_post_send(self.qp.as_ptr(), next, &mut null_mut()) }, 0);
    }

    pub(crate) fn post_recv(&mut self, into: Local) {
        let mut segment = sys::ibv_sge { addr: into.addr, length: into.len, lkey: into.key };
        let mut list = sys::ibv_recv_wr { sg_list: &mut segment, num_sge: 1, ..Default::default() };
        // SAFETY: as above.
        assert_eq!(unsafe { sys::ibv_post_recv(self.qp.as_ptr(), &mut list, &mut null_mut()) }, 0);
    }

    pub(crate) fn poll(&mut self) -> Option<sys::ibv_wc> {
        let mut completion = sys::ibv_wc::default();
        // SAFETY: the queue is live, and there is room for one entry.
        let count = unsafe { sys::ibv_poll_cq(self.cq.as_ptr(), 1, &mut completion) };
        assert!(count >= 0, "libmlx5 could not decode a completion");
        (count == 1).then_some(completion)
    }

    pub(crate) fn arm(&mut self) {
        // SAFETY: the queue is live.
        assert_eq!(unsafe { sys::ibv_req_notify_cq(self.cq.as_ptr(), 0) }, 0);
    }
}
