//! Registering the program's own memory, and opening it to the peer.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use immring::transfer::{Rights, Token};

use crate::arguments::{self, create, first_address, free, required, span, text};
use crate::channel::Channel;
use crate::config::Config;
use crate::status::Status::{self, ImmringHostBusy, ImmringHostDeviceFailed};

/// A region that nothing writes while it is registered. Its transfers and grants may overlap freely.
pub const IMMRING_HOST_READ_ONLY: u32 = 1;

/// The peer may write to a grant.
pub const IMMRING_HOST_GRANT_WRITE: u32 = 1;
/// The peer may read it.
pub const IMMRING_HOST_GRANT_READ: u32 = 2;
/// The peer may apply atomics to its words.
pub const IMMRING_HOST_GRANT_ATOMIC: u32 = 4;

/// Where keys hold. A region serves the channels of its domain.
#[derive(Debug)]
pub struct Domain(pub(crate) immring::Domain);

/// Registered memory. Unless it is read-only, each byte is lent to one transfer or to any number of
/// grants, and not to both.
#[derive(Debug)]
pub struct Region {
    pub(crate) inner: immring::Region,
    /// Each grant and transfer has a clone.
    pub(crate) users: Arc<()>,
    /// The other clone lasts for as long as a device may reach the memory.
    lease: Arc<()>,
}

/// The peer's access to part of a region.
#[derive(Debug)]
pub struct Grant {
    inner: immring::transfer::Grant,
    token: [u8; Token::BYTES],
    _region: Arc<()>,
}

/// Memory that C has promised not to change.
struct ReadOnly {
    bytes: NonNull<[u8]>,
    _lease: Arc<()>,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for ReadOnly {}

impl AsRef<[u8]> for ReadOnly {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: it stays valid and unchanged until the lease has ended.
        unsafe { self.bytes.as_ref() }
    }
}

/// Makes a domain for `immring_host_config_set_domain`, on the transport that `config` names. On RDMA
/// it belongs to the device that `config` names, or else the one with the address `local`, or
/// else the only one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_domain_new(
    local: *const c_char,
    config: Option<&Config>,
    domain: Option<&mut MaybeUninit<*mut Domain>>,
) -> Status {
    create(domain, "domain", || {
        // SAFETY: the crate's contract.
        let local = unsafe { text(local, "local") }?;
        let local = first_address(local, Some(0))?.ip();
        Ok(Domain(immring::Domain::for_address(local, &Config::or_default(config))?))
    })
}

/// Stores a new handle, to be freed, for the domain that a channel is in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_channel_domain(
    channel: *mut Channel,
    domain: Option<&mut MaybeUninit<*mut Domain>>,
) -> Status {
    let domain = domain.map(|domain| domain.write(ptr::null_mut()));
    let store = |channel: &Channel| {
        let domain = required(domain, "domain")?;
        *domain = Box::into_raw(Box::new(Domain(channel.inner.domain())));
        Ok(())
    };
    // SAFETY: the crate's contract.
    unsafe { Channel::call(channel, store) }
}

/// Frees a handle. The domain lasts for as long as anything is in it.
#[unsafe(no_mangle)]
pub extern "C" fn immring_host_domain_free(domain: Option<Box<Domain>>) -> Status {
    free(domain, "domain")
}

/// Registers `len` bytes without copying them. They must stay valid until `immring_host_region_free`
/// has succeeded. `flags` is zero or `IMMRING_HOST_READ_ONLY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_region_new(
    domain: Option<&Domain>,
    memory: *mut c_void,
    len: usize,
    flags: u32,
    region: Option<&mut MaybeUninit<*mut Region>>,
) -> Status {
    create(region, "region", || {
        let (domain, bytes) = (&required(domain, "domain")?.0, span(memory, len, "memory")?);
        let lease = Arc::new(());
        let inner = match arguments::flags(flags, IMMRING_HOST_READ_ONLY, "flags")? {
            // SAFETY: the crate's contract. Nothing here borrows the bytes.
            0 => unsafe { domain.register_raw(bytes, lease.clone()) },
            _ => domain.register_read_only(ReadOnly { bytes, _lease: lease.clone() }),
        }?;
        Ok(Region { inner, users: Arc::default(), lease })
    })
}

/// Ends a registration. On success no device can reach the memory any more.
///
/// `IMMRING_HOST_BUSY` leaves the region as it was: free its grants, and finish its transfers or free
/// their channels. After `IMMRING_HOST_DEVICE_FAILED` the region is gone, but its memory must never be
/// freed or reused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_region_free(region: *mut Region) -> Status {
    Status::of(|| {
        // SAFETY: the crate's contract.
        if Arc::get_mut(&mut required(unsafe { region.as_mut() }, "region")?.users).is_none() {
            return Err(ImmringHostBusy.because("a grant or a transfer still uses the region"));
        }
        // SAFETY: it came from a box, and C gives it up.
        let Region { inner, lease, .. } = *unsafe { Box::from_raw(region) };
        drop(inner);
        let reason = "the device has not let go of the region: never free or reuse its memory";
        Arc::into_inner(lease).ok_or_else(|| ImmringHostDeviceFailed.because(reason))
    })
}

/// Opens `len` bytes from `offset` of a region to the peers of its domain's channels. `rights` is any
/// of `IMMRING_HOST_GRANT_WRITE`, `IMMRING_HOST_GRANT_READ` and `IMMRING_HOST_GRANT_ATOMIC`.
#[unsafe(no_mangle)]
pub extern "C" fn immring_host_grant_new(
    region: Option<&Region>,
    offset: usize,
    len: usize,
    rights: u32,
    grant: Option<&mut MaybeUninit<*mut Grant>>,
) -> Status {
    create(grant, "grant", || {
        let region = required(region, "region")?;
        let known = IMMRING_HOST_GRANT_WRITE | IMMRING_HOST_GRANT_READ | IMMRING_HOST_GRANT_ATOMIC;
        let wanted = arguments::flags(rights, known, "rights")?;
        let mut rights = Rights::empty();
        rights.set(Rights::WRITE, wanted & IMMRING_HOST_GRANT_WRITE != 0);
        rights.set(Rights::READ, wanted & IMMRING_HOST_GRANT_READ != 0);
        rights.set(Rights::ATOMIC, wanted & IMMRING_HOST_GRANT_ATOMIC != 0);
        let inner = region.inner.grant(range(offset, len), rights)?;
        Ok(Grant { token: inner.token().to_bytes(), inner, _region: region.users.clone() })
    })
}

/// Stores the place and length of what the peer needs for its transfers, to be sent in any message.
/// The bytes last as long as the grant.
#[unsafe(no_mangle)]
pub extern "C" fn immring_host_grant_token(
    grant: Option<&Grant>,
    token: Option<&mut MaybeUninit<*const c_void>>,
    len: Option<&mut MaybeUninit<usize>>,
) -> Status {
    Status::of(|| {
        let bytes = &required(grant, "grant")?.token;
        required(token, "token")?.write(bytes.as_ptr().cast());
        required(len, "len")?.write(bytes.len());
        Ok(())
    })
}

/// Revokes a grant, and frees it even if that fails. A transfer that the peer starts with its token
/// from now on touches nothing, and ends the channel.
#[unsafe(no_mangle)]
pub extern "C" fn immring_host_grant_free(grant: Option<Box<Grant>>) -> Status {
    Status::of(|| Ok(required(grant, "grant")?.inner.revoke()?))
}

/// One that would wrap lies outside every region.
pub(crate) fn range(offset: usize, len: usize) -> Range<usize> {
    offset..offset.saturating_add(len)
}
