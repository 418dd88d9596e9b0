//! The bytes that peers exchange, as `docs/wire.md` specifies them. All fields are big-endian.

#![forbid(unsafe_code)]

pub(crate) mod control;
pub(crate) mod hello;
pub(crate) mod immediate;
pub(crate) mod record;

/// The size of every receive buffer, and so the longest SEND.
pub(crate) const RECEIVE_BYTES: u32 = 256;

/// What a notification tells the peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Update {
    /// Ring bytes newly written.
    pub(crate) written: u32,
    /// Receives posted again.
    pub(crate) credits: u32,
    /// Ring bytes given back.
    pub(crate) freed: u32,
}
