//! A channel: what it is, waiting for it, and ending it.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_int};
use std::mem::{self, MaybeUninit};
use std::os::fd::AsRawFd;

use immring::{AbortHandle, ErrorKind, Interest, Message, Slot};
use immring_verbs::Generation;

use crate::arguments::{c_string, flags, required, sized, timeout};
use crate::status::Done;
use crate::status::Status::{self, ImmringHostAgain, ImmringHostBadArgument, ImmringHostBug};
use crate::transfer::Transfers;

/// `immring_host_receive` would not wait.
pub const IMMRING_HOST_READABLE: u32 = 1;
/// `immring_host_flush` would not wait, nor the send or reservation that last had to.
pub const IMMRING_HOST_WRITABLE: u32 = 2;
/// `immring_host_finish` has a transfer to report.
pub const IMMRING_HOST_FINISHED: u32 = 4;
/// `immring_host_close` has been called, and would now not wait.
pub const IMMRING_HOST_CLOSED: u32 = 8;

/// One end of a full-duplex, flow-controlled message channel. Credits go back to the peer, and a dead
/// peer is noticed, only within its calls.
#[allow(missing_debug_implementations, reason = "only C has one")]
pub struct Channel {
    // These two borrow `inner`, which stays in its box until they have gone.
    pub(crate) reservation: Cell<Option<Slot<'static>>>,
    pub(crate) message: Cell<Option<Message<'static>>>,
    pub(crate) inner: immring::Channel,
    /// Dropped after `inner`, so that regions stay busy until the device has stopped.
    pub(crate) transfers: RefCell<Transfers>,
    abort: AbortHandle,
    generation: Generation,
    has_panicked: Cell<bool>,
    provider: CString,
    device: CString,
    local_address: CString,
    peer_address: CString,
}

/// What a channel has settled on. The strings last as long as the channel.
#[repr(C)]
#[derive(Debug)]
pub struct Info {
    /// Set this to `sizeof(immring_host_info)` first.
    pub size: usize,
    /// The longest message, in either direction.
    pub max_message: usize,
    /// The size of each direction's ring.
    pub ring_size: usize,
    /// "mlx5", "rxe", "siw", "verbs", "tcp" or "shm".
    pub provider: *const c_char,
    /// The device's name.
    pub device: *const c_char,
    /// This end's address.
    pub local_address: *const c_char,
    /// The peer's address.
    pub peer_address: *const c_char,
    /// The descriptor to wait on after `immring_host_arm`. Do not read or close it.
    pub fd: c_int,
    /// Whether both devices have fetch-and-add and compare-and-swap.
    pub has_atomics: bool,
}

impl From<immring::Channel> for Channel {
    fn from(inner: immring::Channel) -> Self {
        Self {
            reservation: Cell::default(),
            message: Cell::default(),
            transfers: RefCell::default(),
            abort: inner.abort_handle(),
            generation: Generation::current(),
            has_panicked: Cell::default(),
            provider: c_string(inner.provider()),
            device: c_string(inner.device()),
            local_address: inner.local_addr().map(c_string).unwrap_or_default(),
            peer_address: inner.peer_addr().map(c_string).unwrap_or_default(),
            inner,
        }
    }
}

impl Channel {
    /// Runs the body of a call on a channel that is fit for one.
    ///
    /// # Safety
    ///
    /// `channel` is null, or came from this library and is in no other call but an abort. `body` keeps
    /// what borrows the channel only in the channel itself.
    #[inline(always)]
    pub(crate) unsafe fn call(
        channel: *mut Self,
        body: impl FnOnce(&'static Self) -> Done,
    ) -> Status {
        // SAFETY: passed on to the caller.
        let channel = unsafe { channel.as_ref() };
        let status = Status::of(|| {
            let channel = required(channel, "channel")?;
            if channel.has_panicked.get() {
                return Err(
                    ImmringHostBug.record(&"an earlier call on this channel met a bug", true)
                );
            }
            // A reservation and a message lie in memory that a forked child lacks.
            channel.generation.check().map_err(immring::Error::from)?;
            body(channel)
        });
        if status == ImmringHostBug {
            channel.inspect(|channel| channel.has_panicked.set(true));
        }
        status
    }

    /// Returns whether the next call that is not a receive may wait, and bounds it.
    #[inline]
    pub(crate) fn may_wait(&self, timeout_ms: c_int) -> bool {
        self.inner.set_send_timeout(timeout(timeout_ms));
        timeout_ms != 0
    }

    fn end_borrows(&self) {
        let borrows = (self.reservation.take(), self.message.take());
        if !self.generation.is_current() || self.has_panicked.get() {
            mem::forget(borrows);
        }
    }
}

/// Fills `info` in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_channel_info(
    channel: *mut Channel,
    info: *mut Info,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        Channel::call(channel, |channel| {
            sized(info, "info")?.write(Info {
                size: size_of::<Info>(),
                max_message: channel.inner.max_message(),
                ring_size: channel.inner.ring_size(),
                provider: channel.provider.as_ptr(),
                device: channel.device.as_ptr(),
                local_address: channel.local_address.as_ptr(),
                peer_address: channel.peer_address.as_ptr(),
                fd: channel.inner.as_raw_fd(),
                has_atomics: channel.inner.has_atomics(),
            });
            Ok(())
        })
    }
}

const INTERESTS: u32 =
    IMMRING_HOST_READABLE | IMMRING_HOST_WRITABLE | IMMRING_HOST_FINISHED | IMMRING_HOST_CLOSED;

const _: () = assert!(
    IMMRING_HOST_READABLE == Interest::READABLE.bits() as u32
        && IMMRING_HOST_WRITABLE == Interest::WRITABLE.bits() as u32
        && IMMRING_HOST_FINISHED == Interest::FINISHED.bits() as u32
        && IMMRING_HOST_CLOSED == Interest::CLOSED.bits() as u32
);

fn interest_of(interest: u32) -> Done<Interest> {
    flags(interest, INTERESTS, "interest").map(|bits| Interest::from_bits_truncate(bits as u8))
}

/// Waits until some of `interest` is ready, and stores what is. A call that would fail counts as ready.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_wait(
    channel: *mut Channel,
    interest: u32,
    timeout_ms: c_int,
    ready: Option<&mut MaybeUninit<u32>>,
) -> Status {
    let wait = |channel: &Channel| {
        let (ready, interest) = (required(ready, "ready")?.write(0), interest_of(interest)?);
        if interest.is_empty() {
            return Err(ImmringHostBadArgument.because("`interest` is empty"));
        }
        *ready = match channel.inner.wait(interest, timeout(timeout_ms)) {
            Err(error) if error.kind() == ErrorKind::TimedOut && timeout_ms == 0 => {
                return Err(ImmringHostAgain);
            }
            result => result?.bits().into(),
        };
        Ok(())
    };
    // SAFETY: the crate's contract.
    unsafe { Channel::call(channel, wait) }
}

/// Prepares to sleep on the channel's descriptor, and stores what of `interest` is ready already. If
/// that is nothing, the descriptor becomes readable when this changes or the channel needs attention.
///
/// Make this the last call on the channel before each sleep, and call it again after every wake-up.
/// Wait for reading only, whatever the interest. Level and edge triggering both work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_arm(
    channel: *mut Channel,
    interest: u32,
    ready: Option<&mut MaybeUninit<u32>>,
) -> Status {
    let arm = |channel: &Channel| {
        let ready = required(ready, "ready")?.write(0);
        *ready = channel.inner.arm(interest_of(interest)?)?.bits().into();
        Ok(())
    };
    // SAFETY: the crate's contract.
    unsafe { Channel::call(channel, arm) }
}

/// Ends this direction behind the messages already committed, and waits until the peer's device has
/// them all. The direction is ended even if the wait is cut short. Receiving goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_shutdown(channel: *mut Channel, timeout_ms: c_int) -> Status {
    let shut_down = |channel: &Channel| {
        let inner = &channel.inner;
        Ok(if channel.may_wait(timeout_ms) { inner.shutdown() } else { inner.try_shutdown() }?)
    };
    // SAFETY: the crate's contract.
    unsafe { Channel::call(channel, shut_down) }
}

/// Releases the last message, shuts down, and waits for the peer to do the same. Success means that
/// each end has consumed all of the other's messages. After `IMMRING_HOST_AGAIN`, a timeout, or
/// `IMMRING_HOST_UNREAD` and receiving, call it again. The channel still has to be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_close(channel: *mut Channel, timeout_ms: c_int) -> Status {
    let close = |channel: &Channel| {
        channel.message.set(None);
        loop {
            match channel.inner.try_close() {
                Err(error) if error.would_block() && timeout_ms != 0 => {}
                result => return Ok(result?),
            }
            channel.inner.wait(Interest::CLOSED, timeout(timeout_ms))?;
        }
    };
    // SAFETY: the crate's contract.
    unsafe { Channel::call(channel, close) }
}

/// Cuts the channel. Any thread may call this, even during another's call, which then gives
/// `IMMRING_HOST_ABORTED` in place of waiting. Otherwise the next call that would wait does. The peer
/// sees a disconnection.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_abort(channel: *mut Channel) -> Status {
    Status::of(|| {
        // SAFETY: the crate's contract. Neither member ever changes.
        let Channel { generation, abort, .. } = required(unsafe { channel.as_ref() }, "channel")?;
        generation.check().map_err(immring::Error::from)?;
        abort.abort();
        Ok(())
    })
}

/// Frees a channel, and ends its transfers. Unless it has been closed, the peer sees a disconnection,
/// and messages that are still on their way may be lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_channel_free(channel: *mut Channel) -> Status {
    Status::of(|| {
        // SAFETY: the crate's contract. What borrows the channel goes before a box claims it.
        unsafe {
            required(channel.as_ref(), "channel")?.end_borrows();
            drop(Box::from_raw(channel));
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;
    use crate::status::{immring_host_error_is_fatal, immring_host_error_text};

    #[test]
    fn a_panic_is_a_status_and_ends_the_channel() {
        let (inner, _peer) = immring::Channel::pair(&immring::Config::new()).unwrap();
        let channel = Box::into_raw(Box::new(Channel::from(inner)));
        // SAFETY: the channel is this thread's, and the text is read at once.
        unsafe {
            assert_eq!(Channel::call(channel, |_| panic!("no {channel:p}\0")), ImmringHostBug);
            let text = CStr::from_ptr(immring_host_error_text()).to_str().unwrap();
            assert_eq!(text, format!("immring has a bug: no {channel:p}\\0"));
            assert!(immring_host_error_is_fatal());
            assert_eq!(immring_host_shutdown(channel, 0), ImmringHostBug);
            assert_eq!(immring_host_channel_free(channel), Status::ImmringHostOk);
        }
    }
}
