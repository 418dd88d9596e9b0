//! The commands of `ib_user_verbs.h`, in the CPU's byte order.

use rdma_core_sys::{ibv_ah_attr, ibv_qp_attr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Precedes every request. A word is four bytes, and the request's count includes this header.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub command: u32,
    pub request_words: u16,
    pub response_words: u16,
}

/// `IntoBytes` proves that a request has no padding.
pub(super) trait Request: IntoBytes + Immutable {
    const COMMAND: u32;
    type Response: FromBytes + IntoBytes;
}

/// Gives each request its number and response, and fails the build if either size is wrong.
macro_rules! requests {
    ($($command:literal: $request:ty, $size:literal => $response:ty, $back:literal;)*) => {$(
        impl Request for $request {
            const COMMAND: u32 = $command;
            type Response = $response;
        }
        const _: () = assert!(size_of::<$request>() == $size && size_of::<$response>() == $back);
    )*};
}

// The short responses are counts of events, or the index of a refused request.
requests! {
    18: CreateCq, 32 => CreatedCq, 24;
    20: DestroyCq, 16 => [u32; 2], 8;
    23: NotifyCq, 8 => (), 0;
    24: CreateQp, 56 => CreatedQp, 64;
    26: ModifyQp, 112 => (), 0;
    27: DestroyQp, 16 => u32, 4;
    28: PostSend, 24 => u32, 4;
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct CreateCq {
    pub response: u64,
    pub user_handle: u64,
    pub entries: u32,
    pub vector: u32,
    pub channel: i32,
    pub reserved: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct CreatedCq {
    pub handle: u32,
    pub entries: u32,
    pub driver: [u8; 16],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct DestroyCq {
    pub response: u64,
    pub handle: u32,
    pub reserved: u32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct NotifyCq {
    pub handle: u32,
    pub solicited_only: u32,
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Capacities {
    pub send_depth: u32,
    pub recv_depth: u32,
    pub send_segments: u32,
    pub recv_segments: u32,
    pub max_inline: u32,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct CreateQp {
    pub response: u64,
    pub user_handle: u64,
    pub domain: u32,
    pub send_cq: u32,
    pub recv_cq: u32,
    pub shared_queue: u32,
    pub capacities: Capacities,
    pub signal_all: u8,
    pub kind: u8,
    pub has_shared_queue: u8,
    pub reserved: u8,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct CreatedQp {
    pub handle: u32,
    pub number: u32,
    pub capacities: Capacities,
    pub reserved: u32,
    pub driver: [u8; 32],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct DestroyQp {
    pub response: u64,
    pub handle: u32,
    pub reserved: u32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct PostSend {
    pub response: u64,
    pub handle: u32,
    pub requests: u32,
    pub segments: u32,
    pub request_size: u32,
}

impl PostSend {
    /// The kernel refuses a smaller `request_size`, even when there are no requests.
    pub(super) const REQUEST_SIZE: u32 = 56;
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Path {
    gid: [u8; 16],
    flow_label: u32,
    lid: u16,
    reserved: u16,
    gid_index: u8,
    hop_limit: u8,
    traffic_class: u8,
    service_level: u8,
    source_path_bits: u8,
    static_rate: u8,
    is_global: u8,
    port: u8,
}

impl Path {
    fn new(from: &ibv_ah_attr) -> Self {
        Self {
            // SAFETY: both members of the union are sixteen plain bytes.
            gid: unsafe { from.grh.dgid.raw },
            flow_label: from.grh.flow_label,
            lid: from.dlid,
            reserved: 0,
            gid_index: from.grh.sgid_index,
            hop_limit: from.grh.hop_limit,
            traffic_class: from.grh.traffic_class,
            service_level: from.sl,
            source_path_bits: from.src_path_bits,
            static_rate: from.static_rate,
            is_global: from.is_global,
            port: from.port_num,
        }
    }
}

/// The kernel ignores whatever `mask` leaves out.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct ModifyQp {
    path: Path,
    alt_path: Path,
    handle: u32,
    mask: u32,
    qkey: u32,
    rq_psn: u32,
    sq_psn: u32,
    dest_qp_num: u32,
    access: u32,
    pkey_index: u16,
    alt_pkey_index: u16,
    state: u8,
    current_state: u8,
    path_mtu: u8,
    migration_state: u8,
    notify_drained: u8,
    max_rd_atomic: u8,
    max_dest_rd_atomic: u8,
    min_rnr_timer: u8,
    port: u8,
    timeout: u8,
    retry_count: u8,
    rnr_retry: u8,
    alt_port: u8,
    alt_timeout: u8,
    reserved: [u8; 2],
}

impl ModifyQp {
    pub(super) fn new(handle: u32, from: &ibv_qp_attr, mask: u32) -> Self {
        Self {
            path: Path::new(&from.ah_attr),
            alt_path: Path::new(&from.alt_ah_attr),
            handle,
            mask,
            qkey: from.qkey,
            rq_psn: from.rq_psn,
            sq_psn: from.sq_psn,
            dest_qp_num: from.dest_qp_num,
            access: from.qp_access_flags,
            pkey_index: from.pkey_index,
            alt_pkey_index: from.alt_pkey_index,
            state: from.qp_state as u8,
            current_state: from.cur_qp_state as u8,
            path_mtu: from.path_mtu as u8,
            migration_state: from.path_mig_state as u8,
            notify_drained: from.en_sqd_async_notify,
            max_rd_atomic: from.max_rd_atomic,
            max_dest_rd_atomic: from.max_dest_rd_atomic,
            min_rnr_timer: from.min_rnr_timer,
            port: from.port_num,
            timeout: from.timeout,
            retry_count: from.retry_cnt,
            rnr_retry: from.rnr_retry,
            alt_port: from.alt_port_num,
            alt_timeout: from.alt_timeout,
            reserved: [0; 2],
        }
    }
}
