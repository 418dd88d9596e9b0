//! The limits of a process's environment that stop set-up, and telling which one did.

#![forbid(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::net::UnixDatagram;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::{Error, Result};

/// What in the environment made a call fail. Each message gives the remedy. The locked-memory
/// limit has [an error of its own](Error::LockedMemory).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Limit {
    #[error(
        "the process has used up its {0} descriptors: raise the limit with `ulimit -n` or \
         systemd's LimitNOFILE=, or use a hub, whose channels need fewer"
    )]
    Descriptors(u64),
    #[error("the machine has used up its descriptors: raise the sysctl fs.file-max")]
    SystemDescriptors,
    #[error(
        "no thread can be started: raise `ulimit -u`, systemd's TasksMax= or the container's \
         limit on pids"
    )]
    Threads,
    #[error("the process has used up its {0} memory mappings: raise the sysctl vm.max_map_count")]
    Mappings(u64),
    #[error(
        "this process may not use the nodes in /dev/infiniband: let its user read and write \
         them, and give a container `--device /dev/infiniband`"
    )]
    DeviceAccess,
    #[error(
        "the kernel takes RDMA commands only under the very credentials that opened the device, \
         and a change gives each running thread its own: change user or capabilities before \
         starting threads or opening a device"
    )]
    Credentials,
}

impl Limit {
    /// The limit that explains a system call's failure, if one does. Ask before freeing anything.
    pub fn behind(error: &io::Error) -> Option<Self> {
        match Errno::from_io_error(error)? {
            Errno::MFILE => Some(Self::Descriptors(getrlimit(Resource::Nofile).current?)),
            Errno::NFILE => Some(Self::SystemDescriptors),
            // madvise says the latter when it cannot split a mapping.
            Errno::NOMEM | Errno::AGAIN => exhausted_mappings().map(Self::Mappings),
            _ => None,
        }
    }
}

/// The limit, if the process is at it. A call that fails has undone its own few.
fn exhausted_mappings() -> Option<u64> {
    const UNDONE: u64 = 8;
    let limit = fs::read_to_string("/proc/sys/vm/max_map_count").ok()?.trim().parse().ok()?;
    // The whole list would need a mapping to hold it.
    let (mut maps, mut chunk, mut count) = (File::open("/proc/self/maps").ok()?, [0; 4096], 0);
    while let len @ 1.. = maps.read(&mut chunk).ok()? {
        count += chunk[..len].iter().filter(|&&byte| byte == b'\n').count() as u64;
    }
    (count + UNDONE >= limit).then_some(limit)
}

/// Without a few descriptors to spare, rdma-core does not fail but finds nothing: no library, no
/// driver, no device or no address. It remembers the first two for good.
pub(crate) fn require_spare_descriptors() -> Result<()> {
    let spare: io::Result<Vec<_>> = (0..4).map(|_| UnixDatagram::unbound()).collect();
    let failure = spare.err().map(|source| Error::os("look for RDMA devices", source));
    failure.filter(|error| error.limit().is_some()).map_or(Ok(()), Err)
}

/// Blames the descriptors for something that was not found, if they have run out.
pub(crate) fn unless_exhausted(error: Error) -> Error {
    match error {
        Error::NoDevice | Error::NoDeviceForAddress { .. } | Error::NoRoute { .. } => {
            require_spare_descriptors().err().unwrap_or(error)
        }
        _ => error,
    }
}

/// The error of a library that could not open `node` in /dev/infiniband. It goes on to try other
/// paths, so `errno` is not the reason.
pub(crate) fn unopened(action: &'static str, node: &str) -> Error {
    let reported = io::Error::last_os_error();
    let opened = File::options().read(true).write(true).open(format!("/dev/infiniband/{node}"));
    match opened {
        Err(source) if source.kind() == io::ErrorKind::PermissionDenied => {
            Error::Os { action, source, limit: Some(Limit::DeviceAccess) }
        }
        _ => {
            drop(opened);
            require_spare_descriptors().err().unwrap_or_else(|| Error::os(action, reported))
        }
    }
}
