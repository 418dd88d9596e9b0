//! These tests play the kernel against ring memory, by the offsets of `rdma_user_rxe.h`.

mod completions;
mod kernel;
mod requests;
