//! What the device says about itself.

use crate::abi::{DeviceResponse, DriverContextResponse, PortResponse};
use crate::contract::{GID_TABLE_LEN, GUID, PART, Port};

// For each process.
pub(crate) const MAX_QPS: u32 = 16384;
pub(crate) const MAX_CQS: u32 = 4096;
pub(crate) const MAX_SRQS: u32 = 256;
pub(crate) const MAX_REGIONS: u32 = 65536;
pub(crate) const COMPLETION_VECTORS: u32 = 4;

pub(crate) const MAX_QUEUE_DEPTH: u32 = 1 << 15;
pub(crate) const MAX_CQ_ENTRIES: u32 = 1 << 22;
pub(crate) const MAX_RD_ATOMIC: u8 = 16;

/// As `ibv_mtu` encodes it: 4096 bytes, or what fits a standard Ethernet frame.
pub(crate) fn active_mtu(port: Port) -> u8 {
    if port == Port::Roce { 3 } else { 5 }
}

pub(crate) fn context(blueflame: bool) -> DriverContextResponse {
    DriverContextResponse {
        qp_table_size: 1 << 24,
        register_size: if blueflame { 512 } else { 0 },
        // With none, libmlx5 allocates its UAR pages as it needs them.
        total_registers: 0,
        cache_line_size: 64,
        max_send_wqe_size: 1024,
        max_receive_wqe_size: 512,
        max_send_blocks: MAX_QUEUE_DEPTH,
        max_receives: MAX_QUEUE_DEPTH,
        max_srq_receives: MAX_QUEUE_DEPTH,
        ports: 1,
        response_length: size_of::<DriverContextResponse>() as u32,
        cqe_version: 1,
        // QUERY_DEVICE and CREATE_AH.
        commands_with_driver_data: 3,
        log_uar_size: 12,
        uars_per_page: 1,
        ..Default::default()
    }
}

pub(crate) fn device() -> DeviceResponse {
    const RC_RNR_NAK_GEN: u32 = 1 << 12;
    const ATOMIC_HCA: u32 = 1;
    DeviceResponse {
        node_guid: GUID.to_be_bytes(),
        system_guid: GUID.to_be_bytes(),
        max_mr_size: u64::MAX,
        page_sizes: !0xfff,
        vendor: 0x02c9,
        part: PART,
        max_qp: MAX_QPS,
        max_qp_wr: MAX_QUEUE_DEPTH,
        flags: RC_RNR_NAK_GEN,
        max_sge: 30,
        max_sge_rd: 30,
        max_cq: MAX_CQS,
        max_cqe: MAX_CQ_ENTRIES - 1,
        max_mr: MAX_REGIONS,
        max_pd: 1 << 23,
        max_qp_rd_atom: MAX_RD_ATOMIC.into(),
        max_res_rd_atom: MAX_QPS * u32::from(MAX_RD_ATOMIC),
        max_qp_init_rd_atom: MAX_RD_ATOMIC.into(),
        atomic_cap: ATOMIC_HCA,
        max_ah: i32::MAX as u32,
        max_srq: MAX_SRQS,
        max_srq_wr: MAX_QUEUE_DEPTH - 1,
        max_srq_sge: 31,
        max_pkeys: Port::InfiniBand.pkeys().len() as u16,
        ack_delay: 16,
        ports: 1,
        ..Default::default()
    }
}

pub(crate) fn port(port: Port) -> PortResponse {
    const ACTIVE: u8 = 4;
    const LINK_UP: u8 = 5;
    const FOUR_LANES: u8 = 2;
    const EDR: u8 = 32;
    const IP_BASED_GIDS: u32 = 1 << 26;
    let roce = port == Port::Roce;
    PortResponse {
        capabilities: if roce { IP_BASED_GIDS } else { 0 },
        max_message: 1 << 30,
        gid_table_len: GID_TABLE_LEN.into(),
        pkey_table_len: port.pkeys().len() as u16,
        lid: port.lid(),
        sm_lid: u16::from(!roce),
        state: ACTIVE,
        max_mtu: 5,
        active_mtu: active_mtu(port),
        max_vl: 1,
        active_width: FOUR_LANES,
        active_speed: EDR,
        physical_state: LINK_UP,
        link_layer: if roce { 2 } else { 1 },
        // A global route header is required.
        flags: roce.into(),
        ..Default::default()
    }
}
