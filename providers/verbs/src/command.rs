//! Queues that the kernel creates by `write` on the command descriptor, unknown to libibverbs.
//!
//! The providers for rxe and siw need this, because libibverbs keeps the addresses of those
//! drivers' rings to itself. Each constructor also returns the driver's part of the response,
//! which says where to find the rings.
//!
//! The kernel refuses these commands with `EACCES` once the process has changed its credentials.

mod abi;
mod completion_queue;
mod queue_pair;
mod ring;

use std::io;
use std::os::fd::AsRawFd;

use rustix::io::Errno;
use zerocopy::{FromZeros, Immutable, IntoBytes};

pub use completion_queue::KernelCq;
pub use queue_pair::KernelQp;
pub use ring::MappedRing;

use crate::{Context, Device, DriverKind, Error, Result};
use abi::{Header, Request};

/// Refuses a device unless it has this driver, at this version of the driver's interface.
///
/// # Errors
///
/// [`Error::Unsupported`], with the reason.
pub fn require_driver(device: &Device, kind: DriverKind, abi_version: u32) -> Result<()> {
    let reason = match device.abi_version {
        _ if device.kind != kind => format!("its driver is not {kind}"),
        Some(found) if found == abi_version => return Ok(()),
        Some(found) => format!(
            "its driver's interface has version {found}, but the {kind} provider knows version \
             {abi_version}: use the verbs provider"
        ),
        None => "sysfs does not give its driver's version: use the verbs provider".into(),
    };
    Err(device.unsupported(reason))
}

/// Runs the request that `build` makes from the address of the response. An error is an `errno`.
#[inline]
fn execute<R: Request>(
    context: &Context,
    build: impl FnOnce(u64) -> R,
) -> Result<R::Response, i32> {
    #[derive(IntoBytes, Immutable)]
    #[repr(C, packed)]
    struct Message<R>(Header, R);

    if !context.generation().is_current() {
        return Err(Errno::ACCESS.raw_os_error());
    }
    let mut response = R::Response::new_zeroed();
    let address = response.as_mut_bytes().as_mut_ptr().expose_provenance();
    let len = size_of::<Message<R>>();
    let header = Header {
        command: R::COMMAND,
        request_words: (len / 4) as u16,
        response_words: (size_of::<R::Response>() / 4) as u16,
    };
    let message = Message(header, build(address as u64));
    // Not rustix's `write`, which tells the compiler that no memory changes.
    let fd = context.command_fd().as_raw_fd();
    // SAFETY: the kernel reads `message`, and writes at most `response_words` to `response`,
    // for which any bytes are valid.
    if unsafe { libc::write(fd, message.as_bytes().as_ptr().cast(), len) } < 0 {
        return Err(io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO));
    }
    Ok(response)
}

fn failed(action: &'static str) -> impl FnOnce(i32) -> Error {
    move |errno| crate::os::command_failed(action, io::Error::from_raw_os_error(errno))
}
