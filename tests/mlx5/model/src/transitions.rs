//! Connecting a queue pair by hand, on the model's InfiniBand port.

use rdma_core_sys::{self as sys, ibv_qp_attr, ibv_qp_attr_mask};

use crate::Port;

/// The calls of `ibv_modify_qp` that take a new queue pair to RTS, with `peer` at the other end.
pub fn transitions(peer: u32) -> [(ibv_qp_attr, ibv_qp_attr_mask); 3] {
    let attr = ibv_qp_attr {
        port_num: 1,
        qp_access_flags: sys::IBV_ACCESS_REMOTE_WRITE
            | sys::IBV_ACCESS_REMOTE_READ
            | sys::IBV_ACCESS_REMOTE_ATOMIC,
        path_mtu: sys::IBV_MTU_1024,
        dest_qp_num: peer,
        ah_attr: sys::ibv_ah_attr {
            dlid: Port::InfiniBand.lid(),
            port_num: 1,
            ..Default::default()
        },
        max_rd_atomic: 16,
        max_dest_rd_atomic: 16,
        timeout: 14,
        retry_cnt: 7,
        ..Default::default()
    };
    let init = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
    let path = sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU | sys::IBV_QP_DEST_QPN;
    let responder = sys::IBV_QP_RQ_PSN | sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER;
    let retries = sys::IBV_QP_TIMEOUT | sys::IBV_QP_RETRY_CNT | sys::IBV_QP_RNR_RETRY;
    let requester = sys::IBV_QP_SQ_PSN | sys::IBV_QP_MAX_QP_RD_ATOMIC;
    [
        (sys::IBV_QPS_INIT, init),
        (sys::IBV_QPS_RTR, path | responder),
        (sys::IBV_QPS_RTS, retries | requester),
    ]
    .map(|(qp_state, mask)| (ibv_qp_attr { qp_state, ..attr }, sys::IBV_QP_STATE | mask))
}
