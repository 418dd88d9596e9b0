//! immring's data path as a C library that needs no operating system.
//!
//! `include/immring.h` is generated from these files, comments included.

#![no_std]
#![allow(clippy::missing_safety_doc, reason = "the comments are written for the C header")]
#![warn(clippy::missing_errors_doc)]

mod arguments;
mod attach;
mod channel;
mod platform;
mod queue;
mod status;
mod transfer;

use core::ffi::c_void;

use arguments::{bytes, output, pointer};
use attach::Fresh;
pub use channel::Channel;
use channel::on_link;
use immring_core::Error;
use platform::Hooks;
pub use platform::{Area, Barrier, Platform, PlatformV2};
pub use queue::{Entry, Inbox, Queue};
pub use status::Status;
pub use transfer::{Operation, Page, Right, Token, Transfer, Transfers};

/// Validates a description of `len` bytes that a host handed over, and carries on with its
/// connection. On an error, neither `channel` nor anything that the description names is touched.
///
/// Attach to a description only once. It may be freed afterwards, but `platform` may not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_attach(
    channel: *mut Channel,
    description: *const c_void,
    len: usize,
    platform: *const Platform,
) -> Status {
    // SAFETY: the caller's pointers are null or valid, and `platform` outlives the channel.
    Status::of(|| unsafe {
        let home = pointer(channel)?;
        Channel::put(
            home,
            Fresh::attach(bytes(description, len)?, Hooks::check(platform)?)?.into(),
        );
        Ok(())
    })
}

/// Frees a channel's storage, its share of a queue and its room for transfers. It tells neither the
/// peer nor the device, so close or stop first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_detach(channel: *mut Channel) -> Status {
    // SAFETY: the caller's pointer is null or valid.
    Status::of(|| unsafe { Channel::take(channel) }.map(drop))
}

/// Stores the length of the longest message in `len`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_max_message(channel: *mut Channel, len: *mut usize) -> Status {
    Status::of(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (channel, len) = unsafe { (Channel::open(channel)?, output(len)?) };
        *len = on_link!(channel, link => link.max_message());
        Ok(())
    })
}

/// Sends one message at once, behind any that were committed. After `IMMRING_AGAIN` it has not
/// been queued. `data` may be null if `len` is zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_send(
    channel: *mut Channel,
    data: *const c_void,
    len: usize,
) -> Status {
    Status::of(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (channel, message) = unsafe { (Channel::open(channel)?, bytes(data, len)?) };
        Ok(on_link!(channel, link => link.try_send(message))?)
    })
}

/// Reserves room for a message of up to `len` bytes, and stores where to write it in `data`.
/// Commit or cancel it before sending anything else.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_reserve(
    channel: *mut Channel,
    len: usize,
    data: *mut *mut c_void,
) -> Status {
    Status::of(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (channel, data) = unsafe { (Channel::open(channel)?, output(data)?) };
        let mut slot = on_link!(channel, link => link.try_reserve(len))?;
        *data = slot.as_mut_ptr().cast();
        channel.slot.set(Some(slot));
        Ok(())
    })
}

/// Queues the first `len` bytes of the reservation as a message. The next flush or poll sends all
/// queued messages together. More than was reserved is refused, and leaves the reservation open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_commit(channel: *mut Channel, len: usize) -> Status {
    Status::of(|| {
        // SAFETY: the caller's pointer is null or valid.
        let channel = unsafe { Channel::open(channel)? };
        let mut slot = channel.slot.take().ok_or(Status::ImmringNotReserved)?;
        if len > slot.len() {
            channel.slot.set(Some(slot));
            return Err(Status::ImmringTooLarge);
        }
        slot.truncate(len);
        slot.commit();
        Ok(())
    })
}

/// Gives the reservation up, and sends nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_cancel(channel: *mut Channel) -> Status {
    Status::of(|| {
        // SAFETY: the caller's pointer is null or valid.
        let channel = unsafe { Channel::open(channel)? };
        channel.slot.take().map(drop).ok_or(Status::ImmringNotReserved)
    })
}

/// Sends the queued messages. After `IMMRING_AGAIN`, keep polling or the peer may wait for ever.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_flush(channel: *mut Channel) -> Status {
    // SAFETY: the caller's pointer is null or valid.
    Status::of(|| Ok(on_link!(unsafe { Channel::open(channel)? }, link => link.try_flush())?))
}

/// Releases the previous message, and stores the next one's place and length. `IMMRING_END`
/// follows the last. After a failure, what was delivered before it comes first.
///
/// The bytes lie where the peer can write: copy whatever has to be validated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_receive(
    channel: *mut Channel,
    data: *mut *const c_void,
    len: *mut usize,
) -> Status {
    Status::of(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (channel, data, len) =
            unsafe { (Channel::open(channel)?, output(data)?, output(len)?) };
        channel.message.set(None);
        let message = on_link!(channel, link => link.try_recv())?.ok_or(Status::ImmringEnd)?;
        (*data, *len) = (message.as_ptr().cast(), message.len());
        channel.message.set(Some(message));
        Ok(())
    })
}

/// Gives the last message's room back to the peer, ahead of the next receive or the close.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_release(channel: *mut Channel) -> Status {
    // SAFETY: the caller's pointer is null or valid.
    Status::of(|| unsafe { Channel::open(channel) }.map(|channel| channel.message.set(None)))
}

/// Takes the device's completions, and sends all that is due.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_poll(channel: *mut Channel) -> Status {
    // SAFETY: the caller's pointer is null or valid.
    Status::of(|| Ok(on_link!(unsafe { Channel::open(channel)? }, link => link.poll())?))
}

/// Asks for one wake-up, at the next completion. To sleep: arm, repeat the call that gave
/// `IMMRING_AGAIN`, and only then wait for the interrupt or the host's descriptor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_arm(channel: *mut Channel) -> Status {
    // SAFETY: the caller's pointer is null or valid.
    Status::of(|| Ok(on_link!(unsafe { Channel::open(channel)? }, link => link.arm())?))
}

/// Counts a wake-up. Call it exactly once for each interrupt or event, before arming again: mlx5
/// ignores an arm whose count is wrong.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_event_received(channel: *mut Channel) -> Status {
    // SAFETY: the caller's pointer is null or valid.
    let channel = unsafe { Channel::open(channel) };
    Status::of(|| channel.map(|it| on_link!(it, link => link.event_received())))
}

/// Asks the peer's device for a sign of life. If it gives none, the channel fails once this
/// end's device has used up its retries. rxe may never do so: see `immring_signs_of_life`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_probe(channel: *mut Channel) -> Status {
    // SAFETY: the caller's pointer is null or valid.
    Status::of(|| unsafe { Channel::open(channel) }.map(|it| on_link!(it, link => link.probe())))
}

/// Stores a count that rises whenever a poll finds proof that the peer's device is there. If it
/// stands still for too long after a probe, the peer is dead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_signs_of_life(channel: *mut Channel, count: *mut u64) -> Status {
    Status::of(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (channel, count) = unsafe { (Channel::open(channel)?, output(count)?) };
        *count = on_link!(channel, link => link.signs_of_life());
        Ok(())
    })
}

/// Tells the channel that the connection has ended, which only the host can see.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_disconnected(channel: *mut Channel) -> Status {
    // SAFETY: the caller's pointer is null or valid.
    let channel = unsafe { Channel::open(channel) };
    Status::of(|| channel.map(|it| on_link!(it, link => link.fail(Error::Disconnected))))
}

/// Ends this direction behind the messages already committed. Receiving goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_shutdown(channel: *mut Channel) -> Status {
    // SAFETY: the caller's pointer is null or valid.
    Status::of(|| Ok(on_link!(unsafe { Channel::open(channel)? }, link => link.shutdown())?))
}

/// Releases the last message and shuts down. It gives `IMMRING_AGAIN` until each end has consumed
/// all of the other's messages. After `IMMRING_OK` the host may destroy the connection.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_close(channel: *mut Channel) -> Status {
    Status::of(|| {
        // SAFETY: the caller's pointer is null or valid.
        let channel = unsafe { Channel::open(channel)? };
        channel.message.set(None);
        Ok(on_link!(channel, link => link.try_close())?)
    })
}

/// The release build has no path here, which `forbid-panics` proves. Any other build stops rather
/// than unwind into C.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    cfg_select! {
        feature = "forbid-panics" => {
            unsafe extern "C" {
                safe fn immring_a_panic_is_reachable() -> !;
            }
            immring_a_panic_is_reachable()
        }
        unix => {
            unsafe extern "C" {
                safe fn abort() -> !;
            }
            abort()
        }
        _ => loop {
            core::hint::spin_loop();
        }
    }
}
