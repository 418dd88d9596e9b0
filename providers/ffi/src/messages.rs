//! Sending and receiving.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use immring::Slot;

use crate::arguments::{bytes, required, timeout};
use crate::channel::Channel;
use crate::status::Done;
use crate::status::Status::{self, ImmringHostEnd, ImmringHostNotReserved, ImmringHostTooLarge};

/// Sends one message, behind any that were committed. After `IMMRING_HOST_AGAIN`, or an error that is
/// not fatal, it has not been queued. `data` may be null if `len` is zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_send(
    channel: *mut Channel,
    data: *const c_void,
    len: usize,
    timeout_ms: c_int,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        Channel::call(channel, |channel| {
            let (inner, data) = (&channel.inner, bytes(data, len, "data")?);
            Ok(if channel.may_wait(timeout_ms) { inner.send(data) } else { inner.try_send(data) }?)
        })
    }
}

/// Reserves room for a message of up to `len` bytes, and stores where to write it in `data`. Commit or
/// cancel it before sending anything else.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_reserve(
    channel: *mut Channel,
    len: usize,
    timeout_ms: c_int,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    let reserve = |channel: &'static Channel| {
        let (inner, data) = (&channel.inner, required(data, "data")?.write(ptr::null_mut()));
        let mut slot =
            if channel.may_wait(timeout_ms) { inner.reserve(len) } else { inner.try_reserve(len) }?;
        *data = slot.as_mut_ptr().cast();
        channel.reservation.set(Some(slot));
        Ok(())
    };
    // SAFETY: the crate's contract.
    unsafe { Channel::call(channel, reserve) }
}

/// Queues the first `len` bytes of the reservation as a message. Queued messages go out together at the
/// next flush, or sooner. More than was reserved is refused, and leaves the reservation open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_commit(channel: *mut Channel, len: usize) -> Status {
    let commit = |channel: &Channel| {
        let mut slot = take_reservation(channel)?;
        let reserved = slot.len();
        if len > reserved {
            channel.reservation.set(Some(slot));
            return Err(ImmringHostTooLarge
                .because(format_args!("cannot commit {len} bytes: {reserved} were reserved")));
        }
        slot.truncate(len);
        slot.commit();
        Ok(())
    };
    // SAFETY: the crate's contract.
    unsafe { Channel::call(channel, commit) }
}

/// Gives the reservation up, and sends nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_cancel(channel: *mut Channel) -> Status {
    // SAFETY: the crate's contract.
    unsafe { Channel::call(channel, |channel| take_reservation(channel).map(drop)) }
}

#[inline]
fn take_reservation(channel: &Channel) -> Done<Slot<'static>> {
    let slot = channel.reservation.take();
    slot.ok_or_else(|| ImmringHostNotReserved.because("no reservation is open"))
}

/// Sends the queued messages, and whatever is due back to the peer. Repeat it until it succeeds before
/// you leave the channel alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_flush(channel: *mut Channel, timeout_ms: c_int) -> Status {
    let flush = |channel: &Channel| {
        let inner = &channel.inner;
        Ok(if channel.may_wait(timeout_ms) { inner.flush() } else { inner.try_flush() }?)
    };
    // SAFETY: the crate's contract.
    unsafe { Channel::call(channel, flush) }
}

/// Releases the previous message, and stores the next one's place and length. `IMMRING_HOST_END`
/// follows the last. After a failure, what was delivered before it comes first.
///
/// The bytes lie where the peer can write: copy whatever has to be validated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_receive(
    channel: *mut Channel,
    timeout_ms: c_int,
    data: Option<&mut MaybeUninit<*const c_void>>,
    len: Option<&mut MaybeUninit<usize>>,
) -> Status {
    let receive = |channel: &'static Channel| {
        let data = required(data, "data")?.write(ptr::null());
        let (inner, len) = (&channel.inner, required(len, "len")?.write(0));
        channel.message.set(None);
        inner.set_recv_timeout(timeout(timeout_ms));
        let message = if timeout_ms == 0 { inner.try_recv() } else { inner.recv() }?;
        let message = message.ok_or(ImmringHostEnd)?;
        (*data, *len) = (message.as_ptr().cast(), message.len());
        channel.message.set(Some(message));
        Ok(())
    };
    // SAFETY: the crate's contract.
    unsafe { Channel::call(channel, receive) }
}

/// Gives the last message's room back, ahead of the next receive or the close. Without a message it
/// does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_release(channel: *mut Channel) -> Status {
    let release = |channel: &Channel| {
        channel.message.set(None);
        Ok(())
    };
    // SAFETY: the crate's contract.
    unsafe { Channel::call(channel, release) }
}
