//! What a device says about the order in which it places WRITEs.
//!
//! No verb asks that. mlx5's firmware can be asked directly, where the kernel allows it (DEVX).

use std::ffi::{c_int, c_void};
use std::fmt;

use rdma_core_sys::{self as sys, ibv_context, ibv_qp};

use crate::DriverKind;

/// Whether a device places one incoming WRITE before the next. Only polling for markers relies on
/// that, since a completion covers all earlier data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WriteOrder {
    /// It does: it is software that copies them in turn, on a CPU that shows stores in order.
    Kept,
    /// It usually does, but nothing says so. A connected queue pair may yet say that it does not.
    Unpromised,
    /// It need not: its firmware has only keys with relaxed ordering.
    Relaxed,
}

impl WriteOrder {
    /// # Safety
    ///
    /// The context is open, and of that kind.
    pub(crate) unsafe fn query(context: *mut ibv_context, kind: DriverKind) -> Self {
        match kind {
            DriverKind::Rxe | DriverKind::Siw if cfg!(target_arch = "x86_64") => Self::Kept,
            // SAFETY: passed on to the caller.
            DriverKind::Mlx5 if unsafe { has_only_relaxed_keys(context) } => Self::Relaxed,
            _ => Self::Unpromised,
        }
    }
}

impl fmt::Display for WriteOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kept => "kept",
            Self::Unpromised => "not promised",
            Self::Relaxed => "relaxed",
        })
    }
}

/// # Safety
///
/// The context is open, on an mlx5 device.
unsafe fn has_only_relaxed_keys(context: *mut ibv_context) -> bool {
    /// `QUERY_HCA_CAP`, for the general capabilities in force.
    const COMMAND: [u32; 4] = [0x100 << 16, 1, 0, 0];
    /// `mkc_order_write_after_write_ro_only`.
    const ONLY_RELAXED: usize = 0x80 + 0x3a9;
    let Ok(mlx5) = sys::mlx5() else { return false };
    // SAFETY: passed on to the caller.
    unsafe { any_bit::<_, 1028>(mlx5.mlx5dv_devx_general_cmd, context, COMMAND, &[ONLY_RELAXED]) }
}

/// Whether an administrator or a peer has turned out-of-order placement on, for adaptive routing.
///
/// # Safety
///
/// The queue pair is live, on an mlx5 device.
pub(crate) unsafe fn places_out_of_order(qp: *mut ibv_qp, number: u32) -> bool {
    const QUERY_QP: u32 = 0x50b << 16;
    /// `dp_ordering_0` and `dp_ordering_1`.
    const OUT_OF_ORDER: [usize; 2] = [0xc0 + 0x26, 0xc0 + 0x1dc];
    let Ok(mlx5) = sys::mlx5() else { return false };
    let command = [QUERY_QP, 0, number, 0];
    // SAFETY: passed on to the caller.
    unsafe { any_bit::<_, 68>(mlx5.mlx5dv_devx_qp_query, qp, command, &OUT_OF_ORDER) }
}

type Query<T> = unsafe extern "C" fn(*mut T, *const c_void, usize, *mut c_void, usize) -> c_int;

/// Whether the firmware answers, in `WORDS` words, and sets any of `bits`.
///
/// # Safety
///
/// `object` is valid for `query`.
unsafe fn any_bit<T, const WORDS: usize>(
    query: Query<T>,
    object: *mut T,
    command: [u32; 4],
    bits: &[usize],
) -> bool {
    let (command, mut answer) = (command.map(u32::to_be), [0u32; WORDS]);
    // SAFETY: each pointer has its length, and the caller vouches for the object.
    let code = unsafe {
        query(object, command.as_ptr().cast(), 16, answer.as_mut_ptr().cast(), 4 * WORDS)
    };
    code == 0 && bits.iter().any(|bit| u32::from_be(answer[bit / 32]) << (bit % 32) >> 31 == 1)
}
