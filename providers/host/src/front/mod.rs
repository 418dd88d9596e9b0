//! Ways to call. Each repeats the operations of a connection, and differs only in how it waits.

pub(crate) mod abort;
pub(crate) mod channel;
pub(crate) mod connect;
pub mod driver;
pub(crate) mod handover;
pub(crate) mod hub;
pub mod latest;
pub(crate) mod listener;
pub(crate) mod message;
mod readiness;
pub(crate) mod shared;
mod spin;
pub(crate) mod split;
pub(crate) mod stream;
#[cfg(feature = "tokio")]
pub mod tokio;
pub mod transfer;
mod wait;

/// Implements `AsFd` and `AsRawFd` by a reactor.
macro_rules! descriptor {
    ($(#[$doc:meta])* $type:ident $(<$parameter:ident>)?, |$this:ident| $reactor:expr) => {
        $(#[$doc])*
        impl$(<$parameter>)? std::os::fd::AsFd for $type$(<$parameter>)? {
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                let $this = self;
                $reactor.as_fd()
            }
        }

        impl$(<$parameter>)? std::os::fd::AsRawFd for $type$(<$parameter>)? {
            fn as_raw_fd(&self) -> std::os::fd::RawFd {
                std::os::fd::AsFd::as_fd(self).as_raw_fd()
            }
        }
    };
}
use descriptor;
