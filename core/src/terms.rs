//! What two HELLOs settle, for the life of a link.

#![forbid(unsafe_code)]

use core::fmt;

use crate::error::SetupError;
use crate::params::{Notify, Params, Service};
use crate::provider::{Capabilities, Limits, Remote};
use crate::wire::hello::{Hello, Offer};
use crate::wire::{immediate, record};

/// How data is announced in one direction of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Mode {
    /// By the immediate of the WRITE.
    Imm,
    /// By a SEND behind the WRITE.
    Send,
    /// Polled: by a second WRITE, of one marker byte for each record.
    Marker,
    /// Polled: by each record's last byte. Only for a receiver that places bytes in order.
    Trailer,
}

impl Mode {
    /// Whether the receiver learns of data from memory alone.
    #[inline]
    pub const fn is_polled(self) -> bool {
        matches!(self, Self::Marker | Self::Trailer)
    }

    #[inline(always)]
    pub(crate) const fn record_size(self, len: u32) -> u32 {
        record::size(len, matches!(self, Self::Trailer))
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Imm => "imm",
            Self::Send => "send",
            Self::Marker => "poll (marker)",
            Self::Trailer => "poll (trailer)",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Terms {
    pub(crate) peer_ring: Remote,
    pub(crate) peer_markers_offset: u32,
    pub(crate) peer_receives: u32,
    pub(crate) ring_size: u32,
    pub(crate) freed_shift: u32,
    pub(crate) max_message: u32,
    pub(crate) receives: u32,
    /// Owing this many credits makes a control SEND due.
    pub(crate) credit_threshold: u32,
    /// Having freed this many bytes does too.
    pub(crate) byte_threshold: u32,
    pub(crate) send_depth: u32,
    pub(crate) signal_interval: u32,
    pub(crate) max_inline: u32,
    pub(crate) outgoing: Mode,
    pub(crate) incoming: Mode,
    /// Whether a finished WRITE or SEND has reached the peer.
    pub(crate) acknowledged: bool,
    pub(crate) atomics: bool,
    pub(crate) readable_rings: bool,
}

impl Terms {
    /// Enough to exchange HELLOs.
    pub(crate) fn local(params: &Params, limits: &Limits) -> Self {
        Self {
            // For empty requests. No device looks their key up, but iWARP reserves zero.
            peer_ring: Remote { addr: 0, key: 1 },
            peer_markers_offset: 0,
            peer_receives: 0,
            ring_size: 0,
            freed_shift: 0,
            max_message: 0,
            receives: params.receives,
            // Returning single credits would have two idle ends answer each other for ever.
            credit_threshold: (params.receives / 2).max(2),
            byte_threshold: 0,
            send_depth: params.send_depth,
            signal_interval: params.signal_interval,
            max_inline: params.max_inline.min(limits.max_inline),
            outgoing: Mode::Send,
            incoming: Mode::Send,
            acknowledged: limits.capabilities.contains(Capabilities::ACKNOWLEDGED),
            atomics: false,
            readable_rings: false,
        }
    }

    /// Both ends compute this from the same two HELLOs, and so agree or fail alike.
    pub(crate) fn negotiate(
        self,
        params: &Params,
        ours: &Hello,
        theirs: &Hello,
    ) -> Result<Self, SetupError> {
        if !theirs.is_counterpart_of(params.service) {
            return Err(SetupError::WrongService { ours: params.service });
        }
        let their_max = theirs.max_message.get();
        if params.service != Service::Messages && their_max != params.max_message {
            return Err(SetupError::ValueSize { ours: params.max_message, theirs: their_max });
        }
        // The device has said so since it was connected.
        if params.notify == Notify::Poll && !ours.offer().contains(Offer::POLL) {
            return Err(SetupError::UnorderedWrites);
        }
        let common = ours.offer() & theirs.offer();
        let towards = |receiver: &Hello| {
            if common.contains(Offer::IMM) {
                Ok(Mode::Imm)
            } else if common.contains(Offer::SEND) {
                Ok(Mode::Send)
            } else if !common.contains(Offer::POLL) {
                Err(SetupError::NoCommonMode { ours: params.notify })
            } else if receiver.offer().contains(Offer::IN_ORDER) {
                Ok(Mode::Trailer)
            } else {
                Ok(Mode::Marker)
            }
        };
        Ok(Self {
            peer_ring: theirs.ring(),
            peer_markers_offset: theirs.markers_offset.get(),
            peer_receives: theirs.receives.get(),
            max_message: params.max_message.min(their_max),
            outgoing: towards(theirs)?,
            incoming: towards(ours)?,
            atomics: common.contains(Offer::ATOMICS),
            readable_rings: common.contains(Offer::READABLE),
            ..self.with_ring(params.ring_size.min(theirs.ring_size.get()))
        })
    }

    /// Sets the ring size, and what follows from it.
    pub(crate) fn with_ring(self, ring_size: u32) -> Self {
        let freed_shift = immediate::freed_shift(ring_size);
        Self { ring_size, freed_shift, byte_threshold: ring_size / 4, ..self }
    }

    /// The length of the marker array: as many as the ring can hold records.
    pub(crate) fn markers(&self) -> u32 {
        self.ring_size / record::UNIT
    }
}
