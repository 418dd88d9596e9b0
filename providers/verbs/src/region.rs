//! Registered memory.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{io, mem};

use bitflags::bitflags;
use immring_core::provider::{Access, Local, Remote};
use rdma_core_sys::{self as sys, ibv_mr};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::{
    Device, DriverKind, Error, Mapping, ProtectionDomain, Result, WriteOrder, fork, os, page_size,
};

const ACTION: &str = "register memory";

bitflags! {
    /// What a registration may assume, and what it must ensure.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Usage: u8 {
        /// The memory is looked at only after a completion, and the order of two writes never
        /// matters. A device may be faster for that.
        const RELAXED = 1;
        /// A peer may still have its key and address after it has ended. Together they must never
        /// open anything again, even if the device reuses the key.
        const REVOCABLE = 2;
        /// The memory lies in a [`Mapping`], which a fork cannot part from the device.
        const MAPPING = 4;
    }
}

/// Memory that a device may use. It keeps its [`Mapping`] alive, for ever if deregistration fails.
#[derive(Debug)]
pub struct Region {
    /// `None` once deregistration has been tried.
    mr: Option<NonNull<ibv_mr>>,
    memory: NonNull<[u8]>,
    addr: u64,
    local_key: u32,
    remote_key: u32,
    /// `None` if the caller keeps the memory alive.
    mapping: Option<Arc<Mapping>>,
    domain: Arc<ProtectionDomain>,
}

// SAFETY: the registration is touched only to end it, which any thread may do.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

#[allow(clippy::len_without_is_empty, reason = "a region is never empty")]
impl Region {
    /// Registers and pins a range of `mapping`, which must not be empty. Remote write or atomic
    /// access implies [`Access::LOCAL_WRITE`].
    ///
    /// # Errors
    ///
    /// [`Error::LockedMemory`], a limit of the device, or a range outside the mapping.
    pub fn register(
        domain: &Arc<ProtectionDomain>,
        mapping: &Arc<Mapping>,
        range: Range<usize>,
        access: Access,
    ) -> Result<Self> {
        mapping.generation().check()?;
        if range.is_empty() || range.end > mapping.len() {
            let reason = format!("{range:?} is empty or exceeds {} bytes", mapping.len());
            return Err(Error::os(ACTION, io::Error::new(io::ErrorKind::InvalidInput, reason)));
        }
        // SAFETY: the range lies in a mapping that the region keeps.
        let mut region = unsafe {
            let start = mapping.as_ptr().add(range.start);
            let memory = NonNull::slice_from_raw_parts(start, range.len());
            Self::register_with(domain, memory, access, Usage::MAPPING)
        }?;
        region.mapping = Some(mapping.clone());
        Ok(region)
    }

    /// Registers and pins memory that the caller keeps alive.
    ///
    /// # Safety
    ///
    /// It stays mapped until the region has been deregistered, and for ever if that fails.
    ///
    /// # Errors
    ///
    /// [`Error::LockedMemory`], or a limit of the device.
    pub unsafe fn register_raw(
        domain: &Arc<ProtectionDomain>,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Self::register_with(domain, memory, access, Usage::empty()) }
    }

    /// The same, for memory that is used in a particular way.
    ///
    /// # Safety
    ///
    /// As for [`register_raw`](Self::register_raw), and [`Usage::MAPPING`] is true if it is given.
    ///
    /// # Errors
    ///
    /// As there.
    pub unsafe fn register_with(
        domain: &Arc<ProtectionDomain>,
        memory: NonNull<[u8]>,
        access: Access,
        usage: Usage,
    ) -> Result<Self> {
        let context = domain.context();
        context.generation().check()?;
        let (device, start, len) = (context.device(), memory.as_ptr().cast(), memory.len());
        device.check("bytes in a registration", len as u64, device.limits.max_mr_size)?;
        // Only this call is sure to leave out the optional flags that the kernel does not know.
        let register = context.verbs().ibv_reg_mr_iova2;
        let mut addr = memory.as_ptr().expose_provenance() as u64;
        // siw ignores the address that it is given, which leaves only its 24 random bits of key.
        if usage.contains(Usage::REVOCABLE) && device.kind != DriverKind::Siw {
            addr = fresh_address(addr, len)?;
        }
        let flags = access_flags(device, access, usage);
        // SAFETY: the domain is live, and the caller vouches for the memory.
        let mr = unsafe { register(domain.as_ptr(), start, len, addr, flags) };
        let Some(mr) = NonNull::new(mr) else {
            let source = io::Error::last_os_error();
            return Err(Error::pinning(ACTION, start.addr() % page_size() + len, source));
        };
        if usage.contains(Usage::MAPPING) {
            // SAFETY: passed on to the caller.
            unsafe { fork::keep_mapped_in_children(start.cast(), len) };
        }
        // SAFETY: the registration was just made.
        Ok(unsafe { Self::own(mr, domain, memory, addr) })
    }

    /// Registers `len` bytes from `offset` of a dma-buf, which the kernel keeps alive. They have no
    /// address for the CPU.
    ///
    /// # Errors
    ///
    /// [`Error::NoDmaBuf`], or the kernel's reason for refusing the descriptor or the range.
    pub fn register_dma_buf(
        domain: &Arc<ProtectionDomain>,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        let context = domain.context();
        context.generation().check()?;
        let lacking = || Error::NoDmaBuf { device: context.device().name.clone() };
        let register = context.verbs().ibv_reg_dmabuf_mr.ok_or_else(lacking)?;
        let flags = access_flags(context.device(), access, Usage::empty()) as i32;
        let addr = fresh_address(offset, len)?;
        // SAFETY: the domain is live.
        let mr = unsafe { register(domain.as_ptr(), offset, len, addr, fd.as_raw_fd(), flags) };
        let source = io::Error::last_os_error();
        let mr = NonNull::new(mr).ok_or_else(|| match Errno::from_io_error(&source) {
            Some(Errno::OPNOTSUPP | Errno::PROTONOSUPPORT) => lacking(),
            _ => Error::os("register a dma-buf", source),
        })?;
        // SAFETY: the registration was just made.
        Ok(unsafe {
            Self::own(mr, domain, NonNull::slice_from_raw_parts(NonNull::dangling(), len), addr)
        })
    }

    /// # Safety
    ///
    /// `mr` is a live registration of `domain` that nothing else owns.
    unsafe fn own(
        mr: NonNull<ibv_mr>,
        domain: &Arc<ProtectionDomain>,
        memory: NonNull<[u8]>,
        addr: u64,
    ) -> Self {
        // SAFETY: passed on to the caller.
        let ibv_mr { lkey: local_key, rkey: remote_key, .. } = unsafe { mr.read() };
        let domain = domain.clone();
        Self { mr: Some(mr), memory, addr, local_key, remote_key, mapping: None, domain }
    }

    /// The first byte. For a dma-buf, it dangles.
    #[inline]
    pub fn as_ptr(&self) -> NonNull<u8> {
        self.memory.cast()
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// The key for this end's requests.
    #[inline]
    pub fn local_key(&self) -> u32 {
        self.local_key
    }

    /// `len` bytes at `offset`, for this end's requests. The device checks the bounds.
    #[inline]
    pub fn local(&self, offset: usize, len: u32) -> Local {
        Local { addr: self.remote().offset(offset as u64).addr, len, key: self.local_key }
    }

    /// The first byte, for the peer's requests.
    #[inline]
    pub fn remote(&self) -> Remote {
        Remote { addr: self.addr, key: self.remote_key }
    }

    /// The domain in which its keys hold.
    pub fn domain(&self) -> &Arc<ProtectionDomain> {
        &self.domain
    }

    /// Withdraws the keys, as dropping does, and says whether that worked.
    ///
    /// # Errors
    ///
    /// If the device refuses, and so may still reach the memory.
    pub fn deregister(mut self) -> Result<()> {
        self.end()
    }

    fn end(&mut self) -> Result<()> {
        let Some(mr) = self.mr.take() else { return Ok(()) };
        let context = self.domain.context();
        context.generation().check()?;
        // SAFETY: the registration is ours, and is ended once.
        let code = context.destroy(|| unsafe { (context.verbs().ibv_dereg_mr)(mr.as_ptr()) });
        os::check("deregister memory", code).inspect_err(|error| {
            tracing::warn!(?error, "leaking memory that the device can still reach");
            mem::forget((self.mapping.clone(), self.domain.clone()));
        })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

/// Device addresses for `len` bytes that this process has never used, and no pointer has. The first
/// lies in its page where `like` does, and in its huge page too if that can matter.
///
/// This is how to honour [`Usage::REVOCABLE`] on a device that reuses keys.
///
/// # Errors
///
/// Once about 8 EiB have been used.
pub fn fresh_address(like: u64, len: usize) -> Result<u64> {
    const HUGE_PAGE: u64 = 2 << 20;
    static NEXT: AtomicU64 = AtomicU64::new(1 << 60);
    let page = if len as u64 >= HUGE_PAGE { HUGE_PAGE } else { page_size() as u64 };
    let start = |next: u64| next.next_multiple_of(page) + like % page;
    let end = |next| start(next).checked_add(len as u64).filter(|&end| end < 1 << 63);
    let exhausted =
        |_| Error::os(ACTION, io::Error::other("no unused device address is that long"));
    NEXT.fetch_update(Relaxed, Relaxed, end).map(start).map_err(exhausted)
}

fn access_flags(device: &Device, access: Access, usage: Usage) -> sys::ibv_access_flags {
    // Where the firmware has no other keys, the kernel refuses one that does not say so.
    let relaxed = usage.contains(Usage::RELAXED) || device.write_order == WriteOrder::Relaxed;
    let ordering = if relaxed { sys::IBV_ACCESS_RELAXED_ORDERING } else { 0 };
    [
        (Access::LOCAL_WRITE, sys::IBV_ACCESS_LOCAL_WRITE),
        (Access::REMOTE_WRITE, sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_LOCAL_WRITE),
        (Access::REMOTE_READ, sys::IBV_ACCESS_REMOTE_READ),
        (Access::REMOTE_ATOMIC, sys::IBV_ACCESS_REMOTE_ATOMIC | sys::IBV_ACCESS_LOCAL_WRITE),
    ]
    .into_iter()
    .filter(|&(ours, _)| access.contains(ours))
    .fold(ordering, |flags, (_, theirs)| flags | theirs)
}

/// How many bytes this process may pin without `CAP_IPC_LOCK`, or `None` if there is no limit.
pub fn locked_memory_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

pub(crate) fn explain_pinning(action: &'static str, needed: usize, source: io::Error) -> Error {
    let needed = needed.next_multiple_of(page_size()) as u64;
    // The kernel says EPERM if the limit is zero, and ENOMEM if it is exceeded.
    if let (Some(Errno::NOMEM | Errno::PERM), Some(limit)) =
        (Errno::from_io_error(&source), locked_memory_limit())
    {
        let pinned = pinned_bytes();
        if pinned.is_none_or(|pinned| pinned + needed > limit) {
            return Error::LockedMemory { needed, limit, pinned: pinned.unwrap_or(0), source };
        }
    }
    Error::os(action, source)
}

fn pinned_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}
