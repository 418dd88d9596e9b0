//! The state changes of a queue pair that is connected by hand.

use rdma_core_sys::{self as sys, ibv_qp_attr};

use super::frame::{Address, Queue};
use super::route::Route;
use crate::connect::options::{RNR_TIMER, remote_access};
use crate::{Device, DeviceQp, Options, Result};

/// RoCE v2 sends this as the IP time to live.
const HOP_LIMIT: u8 = 64;

pub(super) fn initialise(qp: &mut dyn DeviceQp, device: &Device, route: &Route) -> Result<()> {
    let attr = ibv_qp_attr {
        qp_state: sys::IBV_QPS_INIT,
        port_num: route.port,
        pkey_index: route.pkey_index,
        qp_access_flags: remote_access(device),
        ..Default::default()
    };
    let mask = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
    qp.modify(&attr, sys::IBV_QP_STATE | mask)
}

/// Moves from INIT, through RTR, to RTS.
pub(super) fn activate(
    qp: &mut dyn DeviceQp,
    device: &Device,
    (own, route): (Queue, &Route),
    (peer, address): (Queue, &Address),
    options: &Options,
) -> Result<()> {
    let read_depth = own.read_depth.min(peer.read_depth);
    let mut attr = ibv_qp_attr {
        qp_state: sys::IBV_QPS_RTR,
        path_mtu: route.address.mtu.min(address.mtu).to_verbs(),
        dest_qp_num: peer.number,
        rq_psn: peer.first_psn,
        max_dest_rd_atomic: read_depth,
        min_rnr_timer: RNR_TIMER,
        ..Default::default()
    };
    attr.ah_attr.port_num = route.port;
    attr.ah_attr.dlid = address.lid;
    attr.ah_attr.sl = options.service_level.unwrap_or(0);
    if route.is_global(address) {
        attr.ah_attr.is_global = 1;
        attr.ah_attr.grh.dgid = sys::ibv_gid { raw: address.gid.octets() };
        attr.ah_attr.grh.sgid_index = route.gid_index;
        attr.ah_attr.grh.hop_limit = HOP_LIMIT;
        attr.ah_attr.grh.traffic_class = options.traffic_class.unwrap_or(0);
    }
    let path = sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU | sys::IBV_QP_DEST_QPN;
    let responder = sys::IBV_QP_RQ_PSN | sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER;
    qp.modify(&attr, sys::IBV_QP_STATE | path | responder)?;

    let mut attr = ibv_qp_attr {
        qp_state: sys::IBV_QPS_RTS,
        sq_psn: own.first_psn,
        max_rd_atomic: read_depth,
        ..Default::default()
    };
    options.set_retries(device.kind, &mut attr);
    let retries = sys::IBV_QP_TIMEOUT | sys::IBV_QP_RETRY_CNT | sys::IBV_QP_RNR_RETRY;
    qp.modify(
        &attr,
        sys::IBV_QP_STATE | sys::IBV_QP_SQ_PSN | sys::IBV_QP_MAX_QP_RD_ATOMIC | retries,
    )
}
