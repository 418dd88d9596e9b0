//! The verbs that `verbs.h` defines inline, as calls through a context's operations.
//!
//! An operation that the device lacks fails with `EOPNOTSUPP`.

use std::ffi::c_int;
use std::mem::offset_of;
use std::ptr::null_mut;

use crate::generated::types::*;

/// Reads an operation of the `verbs_context` that ends with `$context`. That structure grows at
/// its start, so an older library's lacks the first fields.
macro_rules! extended {
    ($context:expr, $operation:ident) => {{
        let context: *mut ibv_context = $context;
        let whole = context.wrapping_byte_sub(offset_of!(verbs_context, context));
        let whole = whole.cast::<verbs_context>();
        let needed = size_of::<verbs_context>() - offset_of!(verbs_context, $operation);
        let present = (*context).abi_compat.addr() == usize::MAX && (*whole).sz >= needed;
        if present { (*whole).$operation } else { None }
    }};
}

fn unsupported<T>() -> *mut T {
    // SAFETY: the location is this thread's `errno`.
    unsafe { *libc::__errno_location() = libc::EOPNOTSUPP };
    null_mut()
}

/// Describes a port. Returns zero or an `errno`.
///
/// # Safety
///
/// The context is open, and `attr` is writable.
pub unsafe fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        extended!(context, query_port)
            .map_or(libc::EOPNOTSUPP, |call| call(context, port, attr, size_of::<ibv_port_attr>()))
    }
}

/// Allocates a thread domain. Returns null and sets `errno` on failure.
///
/// # Safety
///
/// The context is open, and `attr` is initialised.
pub unsafe fn ibv_alloc_td(context: *mut ibv_context, attr: *mut ibv_td_init_attr) -> *mut ibv_td {
    // SAFETY: the caller's promise.
    unsafe { extended!(context, alloc_td).map_or_else(unsupported, |call| call(context, attr)) }
}

/// Frees a thread domain. Returns zero or an `errno`.
///
/// # Safety
///
/// The domain is live, and is not used after success.
pub unsafe fn ibv_dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: a live domain points to its open context.
    unsafe { extended!((*td).context, dealloc_td).map_or(libc::EOPNOTSUPP, |call| call(td)) }
}

/// Allocates a parent domain, which `ibv_dealloc_pd` frees. Returns null and sets `errno` on
/// failure.
///
/// # Safety
///
/// The context is open, and `attr` names live domains of it.
pub unsafe fn ibv_alloc_parent_domain(
    context: *mut ibv_context,
    attr: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: the caller's promise.
    unsafe {
        extended!(context, alloc_parent_domain).map_or_else(unsupported, |call| call(context, attr))
    }
}

/// Posts a list of requests. Returns zero or an `errno`.
///
/// # Safety
///
/// The queue pair is live, the list is valid, and its memory outlives the device's use of it.
#[inline]
pub unsafe fn ibv_post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: a live queue pair points to its open context.
    unsafe { (*(*qp).context).ops.post_send.map_or(libc::EOPNOTSUPP, |call| call(qp, wr, bad)) }
}

/// Posts a list of receives. Returns zero or an `errno`.
///
/// # Safety
///
/// As for [`ibv_post_send`].
#[inline]
pub unsafe fn ibv_post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: a live queue pair points to its open context.
    unsafe { (*(*qp).context).ops.post_recv.map_or(libc::EOPNOTSUPP, |call| call(qp, wr, bad)) }
}

/// Takes up to `count` completions. Returns how many, or a negative number on failure.
///
/// # Safety
///
/// The queue is live, and `wc` has room for `count` entries.
#[inline]
pub unsafe fn ibv_poll_cq(cq: *mut ibv_cq, count: c_int, wc: *mut ibv_wc) -> c_int {
    // SAFETY: a live queue points to its open context.
    unsafe { (*(*cq).context).ops.poll_cq.map_or(-libc::EOPNOTSUPP, |call| call(cq, count, wc)) }
}

/// Asks for one event at the next completion. Returns zero or an `errno`.
///
/// # Safety
///
/// The queue is live.
#[inline]
pub unsafe fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: a live queue points to its open context.
    let operation = unsafe { (*(*cq).context).ops.req_notify_cq };
    // SAFETY: the caller's promise.
    operation.map_or(libc::EOPNOTSUPP, |call| unsafe { call(cq, solicited_only) })
}
