//! What a channel's settings demand of an RDMA device.

#![forbid(unsafe_code)]

use std::sync::Once;

use immring_core::provider::{Capabilities, Limits};
use immring_core::{Notify, Params, SetupError};
use immring_verbs::{Device, WriteOrder};

use crate::Result;

/// The longest fragment of a transfer.
const FRAGMENT: u32 = 1 << 20;

/// Refuses a device that could not carry such a channel safely.
pub(super) fn check(device: &Device, params: &Params) -> Result<()> {
    if params.notify == Notify::Poll && device.write_order == WriteOrder::Relaxed {
        return Err(SetupError::UnorderedWrites.into());
    }
    Ok(device.check_request(params.ring_size.clamp(FRAGMENT, Limits::LONGEST_REQUEST))?)
}

/// Warns, once in a process, that a connected queue pair will poll for markers on trust.
pub(super) fn warn_of_polling(device: &Device, connected: Capabilities) {
    static WARNING: Once = Once::new();
    let answers = Capabilities::IN_ORDER_PLACEMENT | Capabilities::UNORDERED_WRITES;
    if device.write_order == WriteOrder::Unpromised && !connected.intersects(answers) {
        WARNING.call_once(|| {
            tracing::warn!(
                device = device.name,
                "notify mode poll relies on an order of WRITEs that this device does not promise: \
                 with adaptive routing or forced relaxed ordering, stale bytes can pass as a message"
            );
        });
    }
}
