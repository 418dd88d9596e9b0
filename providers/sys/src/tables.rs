//! The functions taken from each library. `cargo xtask bindings` reads their names from here.

use std::ffi::{c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::NonNull;
use std::sync::OnceLock;

use libc::sockaddr;

use crate::generated::{prototypes, types::*};
use crate::loader::{Handle, Library, LoadError};

macro_rules! table {
    (
        $table:ident, $load:ident, $file:literal;
        required { $($name:ident @ $version:literal ($($arg:ty),*) $(-> $out:ty)?;)* }
        optional { $($newer:ident @ $since:literal ($($newer_arg:ty),*) -> $newer_out:ty;)* }
    ) => {
        #[doc = concat!("The functions of ", $file, ". Each has a manual page.")]
        #[derive(Debug)]
        #[non_exhaustive]
        #[allow(missing_docs)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($arg),*) $(-> $out)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_arg),*) -> $newer_out>,)*
        }

        // Checks each signature against the headers. An unnamed constant links nothing.
        const _: $table = $table {
            $($name: prototypes::$name,)*
            $($newer: Some(prototypes::$newer),)*
        };

        #[doc = concat!("Loads ", $file, " on the first call.")]
        #[allow(clippy::missing_transmute_annotations)]
        pub fn $load() -> Result<&'static $table, LoadError> {
            static TABLE: OnceLock<Result<$table, LoadError>> = OnceLock::new();
            let table = TABLE.get_or_init(|| {
                let library = Library::$table;
                let handle = Handle::open(library)?;
                let require = |symbol, version| -> Result<NonNull<c_void>, LoadError> {
                    let missing = LoadError::TooOld { library, symbol, version };
                    handle.find(symbol, version).ok_or(missing)
                };
                // SAFETY: a symbol's version fixes its signature, which is checked above.
                Ok(unsafe {
                    $table {
                        $($name: transmute(require(stringify!($name), $version)?),)*
                        $($newer: transmute(handle.find(stringify!($newer), $since)),)*
                    }
                })
            });
            table.as_ref().map_err(Clone::clone)
        }
    };
}

table! {
    Ibverbs, ibverbs, "libibverbs";
    required {
        ibv_get_device_list @ "IBVERBS_1.1" (*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list @ "IBVERBS_1.1" (*mut *mut ibv_device);
        ibv_get_device_name @ "IBVERBS_1.1" (*mut ibv_device) -> *const c_char;
        ibv_open_device @ "IBVERBS_1.1" (*mut ibv_device) -> *mut ibv_context;
        ibv_close_device @ "IBVERBS_1.1" (*mut ibv_context) -> c_int;
        ibv_query_device @ "IBVERBS_1.1" (*mut ibv_context, *mut ibv_device_attr) -> c_int;
        _ibv_query_gid_ex @ "IBVERBS_1.11"
            (*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
        _ibv_query_gid_table @ "IBVERBS_1.11"
            (*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        ibv_query_pkey @ "IBVERBS_1.1" (*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        ibv_ack_async_event @ "IBVERBS_1.1" (*mut ibv_async_event);
        ibv_alloc_pd @ "IBVERBS_1.1" (*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd @ "IBVERBS_1.1" (*mut ibv_pd) -> c_int;
        ibv_reg_mr @ "IBVERBS_1.1" (*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
        ibv_reg_mr_iova2 @ "IBVERBS_1.8" (*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
        ibv_dereg_mr @ "IBVERBS_1.1" (*mut ibv_mr) -> c_int;
        ibv_create_comp_channel @ "IBVERBS_1.0" (*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel @ "IBVERBS_1.0" (*mut ibv_comp_channel) -> c_int;
        ibv_create_cq @ "IBVERBS_1.1"
            (*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq @ "IBVERBS_1.1" (*mut ibv_cq) -> c_int;
        ibv_get_cq_event @ "IBVERBS_1.1"
            (*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events @ "IBVERBS_1.1" (*mut ibv_cq, u32);
        ibv_create_qp @ "IBVERBS_1.1" (*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp @ "IBVERBS_1.1" (*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_query_qp @ "IBVERBS_1.1"
            (*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
        ibv_destroy_qp @ "IBVERBS_1.1" (*mut ibv_qp) -> c_int;
        ibv_fork_init @ "IBVERBS_1.1" () -> c_int;
    }
    optional {
        ibv_reg_dmabuf_mr @ "IBVERBS_1.12" (*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        ibv_query_qp_data_in_order @ "IBVERBS_1.14" (*mut ibv_qp, ibv_wr_opcode, u32) -> c_int;
    }
}

table! {
    Rdmacm, rdmacm, "librdmacm";
    required {
        rdma_create_event_channel @ "RDMACM_1.0" () -> *mut rdma_event_channel;
        rdma_destroy_event_channel @ "RDMACM_1.0" (*mut rdma_event_channel);
        rdma_create_id @ "RDMACM_1.0"
            (*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space) -> c_int;
        rdma_destroy_id @ "RDMACM_1.0" (*mut rdma_cm_id) -> c_int;
        rdma_migrate_id @ "RDMACM_1.0" (*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
        rdma_bind_addr @ "RDMACM_1.0" (*mut rdma_cm_id, *mut sockaddr) -> c_int;
        rdma_resolve_addr @ "RDMACM_1.0"
            (*mut rdma_cm_id, *mut sockaddr, *mut sockaddr, c_int) -> c_int;
        rdma_resolve_route @ "RDMACM_1.0" (*mut rdma_cm_id, c_int) -> c_int;
        rdma_init_qp_attr @ "RDMACM_1.2" (*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
        rdma_connect @ "RDMACM_1.0" (*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        rdma_establish @ "RDMACM_1.2" (*mut rdma_cm_id) -> c_int;
        rdma_listen @ "RDMACM_1.0" (*mut rdma_cm_id, c_int) -> c_int;
        rdma_accept @ "RDMACM_1.0" (*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        rdma_reject @ "RDMACM_1.0" (*mut rdma_cm_id, *const c_void, u8) -> c_int;
        rdma_disconnect @ "RDMACM_1.0" (*mut rdma_cm_id) -> c_int;
        rdma_get_cm_event @ "RDMACM_1.0"
            (*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        rdma_ack_cm_event @ "RDMACM_1.0" (*mut rdma_cm_event) -> c_int;
        rdma_get_devices @ "RDMACM_1.0" (*mut c_int) -> *mut *mut ibv_context;
        rdma_free_devices @ "RDMACM_1.0" (*mut *mut ibv_context);
        rdma_set_option @ "RDMACM_1.0" (*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
        rdma_event_str @ "RDMACM_1.0" (rdma_cm_event_type) -> *const c_char;
    }
    optional {}
}

table! {
    Mlx5, mlx5, "libmlx5";
    required {
        mlx5dv_is_supported @ "MLX5_1.8" (*mut ibv_device) -> bool;
        mlx5dv_query_device @ "MLX5_1.0" (*mut ibv_context, *mut mlx5dv_context) -> c_int;
        mlx5dv_create_cq @ "MLX5_1.1"
            (*mut ibv_context, *mut ibv_cq_init_attr_ex, *mut mlx5dv_cq_init_attr)
            -> *mut ibv_cq_ex;
        mlx5dv_create_qp @ "MLX5_1.3"
            (*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut mlx5dv_qp_init_attr) -> *mut ibv_qp;
        mlx5dv_init_obj @ "MLX5_1.2" (*mut mlx5dv_obj, u64) -> c_int;
        mlx5dv_devx_general_cmd @ "MLX5_1.7"
            (*mut ibv_context, *const c_void, usize, *mut c_void, usize) -> c_int;
        mlx5dv_devx_qp_query @ "MLX5_1.8"
            (*mut ibv_qp, *const c_void, usize, *mut c_void, usize) -> c_int;
    }
    optional {}
}
