//! Bindings to libibverbs, librdmacm and libmlx5, which are loaded at run time.
//!
//! Building needs no C compiler or headers. Each library is loaded on first use, apart from the
//! others, and stays loaded. Functions are fields of a table, under their C names:
//!
//! ```
//! match rdma_core_sys::ibverbs() {
//!     Ok(verbs) => unsafe {
//!         let list = (verbs.ibv_get_device_list)(std::ptr::null_mut());
//!         if !list.is_null() {
//!             (verbs.ibv_free_device_list)(list);
//!         }
//!     },
//!     Err(error) => eprintln!("{error}"),
//! }
//! ```
//!
//! The environment variables `IMMRING_LIBIBVERBS`, `IMMRING_LIBRDMACM` and `IMMRING_LIBMLX5` each
//! name a file to load instead of the system's. Set-user-ID programs ignore them.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("the rdma-core bindings describe 64-bit Linux only");

mod inline;
mod loader;
mod tables;

/// The output of `cargo xtask bindings`.
#[allow(missing_docs, missing_debug_implementations, nonstandard_style, unreachable_pub)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated {
    /// Never linked: the tables' signatures are checked against these.
    pub(crate) mod prototypes;
    pub(crate) mod types;
}

pub use generated::types::*;
pub use inline::*;
pub use loader::{Library, LoadError, allow_disassociated_destroy};
pub use tables::{Ibverbs, Mlx5, Rdmacm, ibverbs, mlx5, rdmacm};
