//! Connecting and listening.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use crate::arguments::{c_string, create, first_address, free, required, text, timeout};
use crate::channel::Channel;
use crate::config::Config;
use crate::status::Status;

/// An attempt to connect, for an event loop.
#[derive(Debug)]
pub struct Connecting(immring::Connecting);

/// Accepts channels.
#[derive(Debug)]
pub struct Listener {
    listener: immring::Listener,
    address: CString,
}

/// Connects to `host:port`, `[v6]:port` or any form that `ss` prints, and waits until the listener has
/// accepted or the connect timeout has passed. Like every call that makes an object, it stores null if
/// it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_connect(
    address: *const c_char,
    config: Option<&Config>,
    channel: Option<&mut MaybeUninit<*mut Channel>>,
) -> Status {
    create(channel, "channel", || {
        // SAFETY: the crate's contract.
        let address = unsafe { text(address, "address") }?;
        Ok(immring::Channel::connect(address, &Config::or_default(config))?.into())
    })
}

/// Starts to connect, and stores a descriptor in `fd`. Call `immring_host_connecting_finish` whenever
/// that is readable. The channel keeps the same descriptor. This waits only to look a name up, and
/// takes its first address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_connecting_new(
    address: *const c_char,
    config: Option<&Config>,
    connecting: Option<&mut MaybeUninit<*mut Connecting>>,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> Status {
    create(connecting, "connecting", || {
        // SAFETY: the crate's contract.
        let (address, fd) = (unsafe { text(address, "address") }?, required(fd, "fd")?);
        let address = first_address(address, None)?;
        let connecting = immring::Connecting::start(address, &Config::or_default(config))?;
        fd.write(connecting.as_raw_fd());
        Ok(Connecting(connecting))
    })
}

/// Stores the channel, or gives `IMMRING_HOST_AGAIN`. After that has succeeded or failed, the attempt
/// can only be freed. On siw, one of these calls waits in the kernel for TCP to connect.
#[unsafe(no_mangle)]
pub extern "C" fn immring_host_connecting_finish(
    connecting: Option<&mut Connecting>,
    channel: Option<&mut MaybeUninit<*mut Channel>>,
) -> Status {
    create(channel, "channel", || Ok(required(connecting, "connecting")?.0.try_finish()?.into()))
}

/// Frees an attempt, and gives it up if it is not over.
#[unsafe(no_mangle)]
pub extern "C" fn immring_host_connecting_free(connecting: Option<Box<Connecting>>) -> Status {
    free(connecting, "connecting")
}

/// Listens on an address. Port 0 picks a free one, and a wildcard such as `*:7471` covers every device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_listen(
    address: *const c_char,
    config: Option<&Config>,
    listener: Option<&mut MaybeUninit<*mut Listener>>,
) -> Status {
    create(listener, "listener", || {
        // SAFETY: the crate's contract.
        let address = unsafe { text(address, "address") }?;
        let listener = immring::Listener::bind(address, &Config::or_default(config))?;
        Ok(Listener { address: c_string(listener.local_addr()), listener })
    })
}

/// Stores the address that it listens on, which lasts as long as the listener.
#[unsafe(no_mangle)]
pub extern "C" fn immring_host_listener_address(
    listener: Option<&Listener>,
    address: Option<&mut MaybeUninit<*const c_char>>,
) -> Status {
    Status::of(|| {
        required(address, "address")?.write(required(listener, "listener")?.address.as_ptr());
        Ok(())
    })
}

/// Stores the listener's descriptor. Accept until `IMMRING_HOST_AGAIN`, and then wait for this to
/// become readable. Do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn immring_host_listener_fd(
    listener: Option<&Listener>,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> Status {
    Status::of(|| {
        required(fd, "fd")?.write(required(listener, "listener")?.listener.as_raw_fd());
        Ok(())
    })
}

/// Waits until one peer's handshake has succeeded or failed. A failure concerns that peer alone: the
/// listener goes on. Handshakes advance only within this call.
#[unsafe(no_mangle)]
pub extern "C" fn immring_host_accept(
    listener: Option<&Listener>,
    timeout_ms: c_int,
    channel: Option<&mut MaybeUninit<*mut Channel>>,
) -> Status {
    create(channel, "channel", || {
        let listener = &required(listener, "listener")?.listener;
        let accepted = match timeout(timeout_ms) {
            None => listener.accept(),
            Some(timeout) if timeout.is_zero() => listener.try_accept(),
            Some(timeout) => listener.accept_timeout(timeout),
        };
        Ok(accepted?.into())
    })
}

/// Stops listening. Channels that were accepted go on.
#[unsafe(no_mangle)]
pub extern "C" fn immring_host_listener_free(listener: Option<Box<Listener>>) -> Status {
    free(listener, "listener")
}
