//! Transfers between a region and the peer's grant.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use immring::transfer::{Buffer, Finished, Token};

use crate::arguments::{bytes, required, sized};
use crate::channel::Channel;
use crate::memory::{Region, range};
use crate::status::Done;
use crate::status::Status::{self, ImmringHostBadArgument, ImmringHostEnd, ImmringHostOk};

/// Copies part of a region to the peer's grant.
pub const IMMRING_HOST_WRITE: u32 = 1;
/// Copies part of the peer's grant to a region.
pub const IMMRING_HOST_READ: u32 = 2;
/// Adds `operand` to a 64-bit word of the peer's grant, wrapping.
pub const IMMRING_HOST_FETCH_ADD: u32 = 3;
/// Sets a 64-bit word of the peer's grant to `operand`, if it is `expected`.
pub const IMMRING_HOST_COMPARE_SWAP: u32 = 4;

/// One operation on the peer's memory. Zero whatever it does not use.
#[repr(C)]
#[derive(Debug)]
pub struct Transfer {
    /// `sizeof(immring_host_transfer)`.
    pub size: usize,
    /// `IMMRING_HOST_WRITE`, `IMMRING_HOST_READ`, `IMMRING_HOST_FETCH_ADD` or
    /// `IMMRING_HOST_COMPARE_SWAP`.
    pub operation: u32,
    /// This end's memory. An atomic needs none.
    pub region: *const Region,
    /// Where in the region it starts.
    pub region_offset: usize,
    /// How many bytes to write or read.
    pub len: usize,
    /// What `immring_host_grant_token` gave the peer.
    pub token: *const c_void,
    /// The token's length.
    pub token_len: usize,
    /// Where in the grant it starts.
    pub grant_offset: u64,
    /// What an atomic adds or stores.
    pub operand: u64,
    /// What compare-and-swap expects.
    pub expected: u64,
    /// Unless it is null, a message that the peer sees only once the transfer is done with its memory.
    /// Without one, later messages may overtake the transfer.
    pub message: *const c_void,
    /// The message's length.
    pub message_len: usize,
    /// Comes back in the outcome.
    pub context: *mut c_void,
}

/// How a transfer has ended.
#[repr(C)]
#[derive(Debug)]
pub struct Outcome {
    /// Set this to `sizeof(immring_host_outcome)` first.
    pub size: usize,
    /// The transfer's.
    pub context: *mut c_void,
    /// For an atomic that succeeded, the value that the word had before.
    pub previous: u64,
    /// `IMMRING_HOST_OK`, or why it failed, which is then the thread's last error. A failed read may
    /// have overwritten part of its memory.
    pub status: Status,
}

/// What a channel keeps for its transfers.
#[derive(Default)]
pub(crate) struct Transfers {
    /// Oldest first, which is how they finish.
    started: VecDeque<Started>,
    /// Registered room for the answers to atomics, kept from one to the next.
    words: Vec<Buffer>,
}

struct Started {
    context: *mut c_void,
    _region: Option<Arc<()>>,
}

/// Queues a transfer. Leave its part of the region alone until `immring_host_finish` has reported it.
/// This waits only for room for the message, or while 16 earlier transfers wait for the device. Unless
/// it succeeds, nothing has been queued.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_start(
    channel: *mut Channel,
    transfer: *const Transfer,
    timeout_ms: c_int,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        Channel::call(channel, |it| start(it, sized(transfer, "transfer")?.as_ref(), timeout_ms))
    }
}

/// # Safety
///
/// The pointers in `wanted` keep the crate's contract.
unsafe fn start(channel: &Channel, wanted: &Transfer, timeout_ms: c_int) -> Done {
    let has_message = !wanted.message.is_null() || wanted.message_len > 0;
    // SAFETY: passed on to the caller.
    let (region, token, message) = unsafe {
        let message = bytes(wanted.message, wanted.message_len, "transfer->message")?;
        let token = bytes(wanted.token, wanted.token_len, "transfer->token")?;
        (wanted.region.as_ref(), token, has_message.then_some(message))
    };
    let token = Token::from_bytes(token).map_err(immring::Error::from)?;
    let (inner, Transfers { started, words }) =
        (&channel.inner, &mut *channel.transfers.borrow_mut());

    use immring::transfer::Transfer;
    let slice = || -> Done<_> {
        Ok(required(region, "transfer->region")?
            .inner
            .slice(range(wanted.region_offset, wanted.len))?)
    };
    let mut word = || words.pop().map_or_else(|| inner.buffer(size_of::<u64>()), Ok);
    let transfer = match wanted.operation {
        IMMRING_HOST_WRITE => Transfer::write_slice(slice()?, token),
        IMMRING_HOST_READ => Transfer::read_slice(token, slice()?),
        IMMRING_HOST_FETCH_ADD => Transfer::fetch_add(token, wanted.operand, word()?),
        IMMRING_HOST_COMPARE_SWAP => {
            Transfer::compare_swap(token, wanted.expected, wanted.operand, word()?)
        }
        other => {
            return Err(
                ImmringHostBadArgument.because(format_args!("there is no operation {other}"))
            );
        }
    }
    .offset(wanted.grant_offset);

    let queued = match channel.may_wait(timeout_ms) {
        true => inner.start(transfer, message),
        false => inner.try_start(transfer, message),
    };
    if let Err(rejected) = queued {
        keep_word(words, rejected.transfer.into_buffer());
        return Err(rejected.error.into());
    }
    started
        .push_back(Started { context: wanted.context, _region: region.map(|it| it.users.clone()) });
    Ok(())
}

/// Waits for the oldest transfer to succeed or fail, and fills `outcome` in. `IMMRING_HOST_END` means
/// that none is outstanding. If one fails, so do the channel and all later ones.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_host_finish(
    channel: *mut Channel,
    timeout_ms: c_int,
    outcome: *mut Outcome,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        Channel::call(channel, |channel| {
            let outcome = sized(outcome, "outcome")?;
            finish(channel, timeout_ms).map(|finished| outcome.write(finished))
        })
    }
}

fn finish(channel: &Channel, timeout_ms: c_int) -> Done<Outcome> {
    let inner = &channel.inner;
    let finished = if channel.may_wait(timeout_ms) { inner.finish() } else { inner.try_finish() }?;
    let Finished { buffer, slices, result, previous, .. } = finished.ok_or(ImmringHostEnd)?;
    // They go before the region stops being busy.
    drop(slices);
    let Transfers { started, words } = &mut *channel.transfers.borrow_mut();
    keep_word(words, buffer);
    Ok(Outcome {
        size: size_of::<Outcome>(),
        context: started.pop_front().expect("only a started transfer finishes").context,
        previous: previous.unwrap_or(0),
        status: result.map_or_else(Status::from, |()| ImmringHostOk),
    })
}

/// A write or a read has an empty buffer.
fn keep_word(words: &mut Vec<Buffer>, buffer: Buffer) {
    words.extend(Some(buffer).filter(|buffer| !buffer.is_empty()));
}
