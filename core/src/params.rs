//! What one end asks for, and the memory that this takes.

#![forbid(unsafe_code)]

use core::fmt;

use crate::error::SetupError;
use crate::wire::{RECEIVE_BYTES, record};

/// How the receiver is to learn of data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Notify {
    /// `Imm` if both ends have immediates and allow them, otherwise `Send`.
    #[default]
    Auto,
    /// By the immediate of the WRITE.
    Imm,
    /// By a SEND behind the WRITE.
    Send,
    /// From memory alone. Both ends must ask for it, and neither can sleep.
    Poll,
}

impl fmt::Display for Notify {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Imm => "imm",
            Self::Send => "send",
            Self::Poll => "poll",
        })
    }
}

/// What a link is used for. The handshake fails unless the two ends fit together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Service {
    /// Messages, both ways.
    #[default]
    Messages,
    /// The publishing end of a [latest-value channel](crate::latest).
    LatestWriter,
    /// Its reading end.
    LatestReader,
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Messages => "a message channel",
            Self::LatestWriter => "a latest-value writer",
            Self::LatestReader => "a latest-value reader",
        })
    }
}

/// The sizes and modes that one end offers. A link uses the smaller ring and the smaller
/// largest message of its two ends.
///
/// ```
/// use immring_core::Params;
///
/// const PARAMS: Params = Params::new(4096);
/// static mut RING: [u8; PARAMS.exposed_bytes()] = [0; PARAMS.exposed_bytes()];
/// assert_eq!(PARAMS.max_message, 1024);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Params {
    /// Bytes in each direction's ring: a power of two from 256 to 2^30.
    pub ring_size: u32,
    /// The longest message: at most 9 bytes short of three quarters of the ring, and at most
    /// 32 bytes short of 8 MiB.
    pub max_message: u32,
    /// Receives kept posted, from 3 to 32,768. This bounds the peer's flushes in flight.
    pub receives: u32,
    /// Requests in flight, from 2 to 32,768. [`Notify::Imm`] can do with 1.
    pub send_depth: u32,
    /// One request in this many is signalled: at most half of `send_depth`.
    pub signal_interval: u32,
    /// Payloads up to this long are copied into the request, if the device allows.
    pub max_inline: u32,
    /// How data is announced.
    pub notify: Notify,
    /// What the link is for.
    pub service: Service,
    /// Whether the exposed region also allows remote reads, and its key serves as a local key too.
    /// Set it on iWARP: probes then read one byte, as an empty READ can end a siw connection.
    pub readable_ring: bool,
}

const MAX_DEPTH: u32 = 32_768;

impl Params {
    /// The defaults for a ring of `ring_size` bytes.
    pub const fn new(ring_size: u32) -> Self {
        // rxe keeps one slot of each queue empty, so 128 would double its queues.
        let depth = min(max(ring_size / 512, 8), 127);
        Self {
            ring_size,
            max_message: min(ring_size / 4, 4 << 20),
            receives: depth,
            send_depth: depth,
            signal_interval: depth / 2,
            max_inline: 92,
            notify: Notify::Auto,
            service: Service::Messages,
            readable_ring: false,
        }
    }

    /// Sets the send queue depth, and the longest signalling interval that suits it.
    #[must_use]
    pub const fn with_send_depth(mut self, depth: u32) -> Self {
        self.send_depth = depth;
        self.signal_interval = max(depth / 2, 1);
        self
    }

    /// Checks each field against its stated limits.
    ///
    /// # Errors
    ///
    /// The first field that is out of range, with its limits.
    pub const fn validate(&self) -> Result<(), SetupError> {
        if let Err(error) = validate_sizes(self.ring_size, self.max_message, self.receives) {
            return Err(error);
        }
        let min_depth = self.min_send_depth();
        if self.send_depth < min_depth || self.send_depth > MAX_DEPTH {
            return Err(SetupError::SendDepth { min: min_depth, max: MAX_DEPTH });
        }
        // Any longer, and an unsignalled tail could leave too few slots for WRITE and SEND.
        let longest = max(self.send_depth / 2, 1);
        if self.signal_interval == 0 || self.signal_interval > longest {
            return Err(SetupError::SignalInterval { max: longest });
        }
        Ok(())
    }

    /// The size of [`Memory::exposed`](crate::Memory::exposed), for valid parameters.
    pub const fn exposed_bytes(&self) -> usize {
        self.offsets().release_marks as usize
    }

    /// The size of [`Memory::private`](crate::Memory::private), for valid parameters.
    pub const fn private_bytes(&self) -> usize {
        self.offsets().end as usize
    }

    /// How many entries a completion queue needs, so that this link cannot overflow it.
    pub const fn completions(&self) -> u32 {
        self.receives.saturating_add(self.send_depth)
    }

    /// A WRITE and its separate notification are posted together.
    pub(crate) const fn min_send_depth(&self) -> u32 {
        if matches!(self.notify, Notify::Imm) { 1 } else { 2 }
    }

    pub(crate) const fn offsets(&self) -> Offsets {
        let overhang = record::size(self.max_message, true);
        let markers = after(0, self.ring_size.saturating_add(overhang));
        let polled = matches!(self.notify, Notify::Poll);
        let release_marks = after(markers, if polled { self.ring_size / record::UNIT } else { 0 });
        let receives = after(release_marks, self.ring_size / record::UNIT / u8::BITS);
        let controls = after(receives, self.receives.saturating_mul(RECEIVE_BYTES));
        let end = after(controls, self.send_depth.saturating_mul(RECEIVE_BYTES));
        Offsets { markers, release_marks, receives, controls, end }
    }
}

/// Where each area starts. Both regions begin with a ring and its markers; only the private one
/// goes on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offsets {
    pub(crate) markers: u32,
    pub(crate) release_marks: u32,
    pub(crate) receives: u32,
    pub(crate) controls: u32,
    pub(crate) end: u32,
}

/// The limits that a peer's HELLO is held to as well.
pub(crate) const fn validate_sizes(
    ring_size: u32,
    max_message: u32,
    receives: u32,
) -> Result<(), SetupError> {
    if !ring_size.is_power_of_two() || ring_size < 256 || ring_size > 1 << 30 {
        return Err(SetupError::RingSize);
    }
    // A quarter of the ring can be freed but not yet returned, and one immediate must be able
    // to announce any one record.
    let largest = min(ring_size / 4 * 3 - record::HEADER - 1, (8 << 20) - 32);
    if max_message > largest {
        return Err(SetupError::MaxMessage { max: largest });
    }
    if receives < 3 || receives > MAX_DEPTH {
        return Err(SetupError::Receives { max: MAX_DEPTH });
    }
    Ok(())
}

/// The first cache line past an area.
const fn after(start: u32, len: u32) -> u32 {
    start.saturating_add(len).saturating_add(63) & !63
}

const fn min(a: u32, b: u32) -> u32 {
    if a < b { a } else { b }
}

const fn max(a: u32, b: u32) -> u32 {
    if a > b { a } else { b }
}
