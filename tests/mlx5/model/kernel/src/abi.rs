//! The structures of `ib_user_verbs.h`, `mlx5-abi.h` and `rdma_user_ioctl_cmds.h`.
//!
//! Requests leave out their leading response pointer. Driver structures end
//! after the last field that the model uses.

/// # Safety
/// The type has no padding, and any bytes are a value of it.
pub(crate) unsafe trait Plain: Copy + Default {
    /// Missing bytes read as zero, as they do for the kernel.
    fn from_prefix(bytes: &[u8]) -> Self {
        let mut value = Self::default();
        let len = bytes.len().min(size_of::<Self>());
        // SAFETY: both ranges hold `len` bytes, and any bytes are valid.
        unsafe { (&raw mut value).cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), len) };
        value
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: there is no padding.
        unsafe { std::slice::from_raw_parts((&raw const *self).cast(), size_of::<Self>()) }
    }
}

// SAFETY: an integer.
unsafe impl Plain for u32 {}
// SAFETY: an integer.
unsafe impl Plain for u64 {}
// SAFETY: integers of one size.
unsafe impl<const N: usize> Plain for [u32; N] where Self: Default {}

/// Declares structures, each with the size in bytes that its fields must add up to.
macro_rules! layouts {
    ($($name:ident[$size:literal] { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Default)]
        #[repr(C)]
        pub(crate) struct $name { $(pub(crate) $field: $type),* }
        const _: () = assert!(size_of::<$name>() == $size && 0 $(+ size_of::<$type>())* == $size);
        // SAFETY: the fields are integers, and the assertion rules out padding.
        unsafe impl Plain for $name {}
    )*};
}

layouts! {
    Header[8] { command: u32, in_words: u16, out_words: u16 }
    ExtendedHeader[16] { response: u64, driver_in_words: u16, driver_out_words: u16, reserved: u32 }

    IoctlHeader[24] { length: u16, object: u16, method: u16, attributes: u16, reserved: [u32; 4] }
    IoctlAttribute[16] { id: u16, len: u16, flags: u16, reserved: u16, data: u64 }

    DriverContext[32] {
        total_registers: u32, low_latency_registers: u32, flags: u32, comp_mask: u32,
        max_cqe_version: u8, reserved: [u8; 7], library_caps: u64,
    }
    DriverContextResponse[72] {
        qp_table_size: u32, register_size: u32, total_registers: u32, cache_line_size: u32,
        max_send_wqe_size: u16, max_receive_wqe_size: u16, max_send_blocks: u32,
        max_receives: u32, max_srq_receives: u32, ports: u16, flow_action_flags: u16,
        comp_mask: u32, response_length: u32, cqe_version: u8, commands_with_driver_data: u8,
        eth_min_inline: u8, clock_info_versions: u8, core_clock_offset: u64, log_uar_size: u32,
        uars_per_page: u32, dynamic_registers: u32, dump_fill_key: u32,
    }

    DeviceResponse[176] {
        firmware: u64, node_guid: [u8; 8], system_guid: [u8; 8], max_mr_size: u64,
        page_sizes: u64, vendor: u32, part: u32, hardware_version: u32, max_qp: u32,
        max_qp_wr: u32, flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32,
        max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32, max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32,
        unsupported: [u32; 8], max_ah: u32, fmr: [u32; 2], max_srq: u32, max_srq_wr: u32,
        max_srq_sge: u32, max_pkeys: u16, ack_delay: u8, ports: u8, reserved: u32,
    }
    PortResponse[40] {
        capabilities: u32, max_message: u32, violation_counters: [u32; 2], gid_table_len: u32,
        pkey_table_len: u16, lid: u16, sm_lid: u16, state: u8, max_mtu: u8, active_mtu: u8,
        lmc: u8, max_vl: u8, sm_sl: u8, subnet_timeout: u8, init_type_reply: u8,
        active_width: u8, active_speed: u8, physical_state: u8, link_layer: u8, flags: u8,
        reserved: u8,
    }

    RegisterMemory[32] { start: u64, length: u64, iova: u64, pd: u32, access: u32 }

    CreateCq[24] { user_handle: u64, last_entry: u32, vector: u32, channel: i32, comp_mask: u32 }
    DriverCq[32] {
        ring: u64, record: u64, entry_size: u32, compression: u8, compression_format: u8,
        flags: u16, uar_page: u16, reserved: [u8; 6],
    }

    CreateSrq[24] { user_handle: u64, pd: u32, max_wr: u32, max_sge: u32, limit: u32 }
    DriverSrq[16] { ring: u64, record: u64 }

    CreateQp[48] {
        user_handle: u64, pd: u32, send_cq: u32, receive_cq: u32, srq: u32,
        capabilities: [u32; 5], signal_all: u8, qp_type: u8, has_srq: u8, reserved: u8,
    }
    DriverQp[40] {
        rings: u64, record: u64, send_blocks: u32, receive_entries: u32, receive_shift: u32,
        flags: u32, user_index: u32, uar_page: u32,
    }
    CreateQpResponse[32] { handle: u32, qpn: u32, capabilities: [u32; 5], reserved: u32 }

    Destination[32] {
        dgid: [u8; 16], flow_label: u32, dlid: u16, reserved: u16, sgid_index: u8, hop_limit: u8,
        traffic_class: u8, sl: u8, source_path_bits: u8, static_rate: u8, is_global: u8, port: u8,
    }
    ModifyQp[112] {
        destination: Destination, alternate: Destination, handle: u32, mask: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qpn: u32, access: u32, pkey_index: u16,
        alternate_pkey_index: u16, state: u8, current_state: u8, path_mtu: u8,
        migration_state: u8, notify_drained: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port: u8, timeout: u8, retry_count: u8, rnr_retry: u8,
        reserved: [u8; 4],
    }
    QueryQpResponse[128] {
        destination: Destination, alternate: Destination, capabilities: [u32; 5], qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qpn: u32, access: u32, pkey_index: u16,
        alternate_pkey_index: u16, state: u8, current_state: u8, path_mtu: u8,
        migration_state: u8, draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port: u8, timeout: u8, retry_count: u8, rnr_retry: u8,
        alternate_port: u8, alternate_timeout: u8, signal_all: u8, reserved: [u8; 5],
    }

    CreateAh[48] {
        user_handle: u64, pd: u32, reserved: u32, dgid: [u8; 16], flow_label: u32,
        sgid_index: u8, hop_limit: u8, traffic_class: u8, route_reserved: u8, dlid: u16, sl: u8,
        source_path_bits: u8, static_rate: u8, is_global: u8, port: u8, last_reserved: u8,
    }

    AsyncEvent[16] { user_handle: u64, kind: u32, reserved: u32 }
}

pub(crate) mod command {
    pub(crate) const EXTENDED: u32 = 1 << 31;

    pub(crate) const GET_CONTEXT: u32 = 0;
    pub(crate) const QUERY_DEVICE: u32 = 1;
    pub(crate) const QUERY_PORT: u32 = 2;
    pub(crate) const ALLOC_PD: u32 = 3;
    pub(crate) const DEALLOC_PD: u32 = 4;
    pub(crate) const CREATE_AH: u32 = 5;
    pub(crate) const DESTROY_AH: u32 = 8;
    pub(crate) const REG_MR: u32 = 9;
    pub(crate) const DEREG_MR: u32 = 13;
    pub(crate) const CREATE_COMP_CHANNEL: u32 = 17;
    pub(crate) const CREATE_CQ: u32 = 18;
    pub(crate) const DESTROY_CQ: u32 = 20;
    pub(crate) const CREATE_QP: u32 = 24;
    pub(crate) const QUERY_QP: u32 = 25;
    pub(crate) const MODIFY_QP: u32 = 26;
    pub(crate) const DESTROY_QP: u32 = 27;
    pub(crate) const CREATE_SRQ: u32 = 32;
    pub(crate) const DESTROY_SRQ: u32 = 35;
}
