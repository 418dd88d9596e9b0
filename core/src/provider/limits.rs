//! What a queue pair can do, and how much of it.

#![forbid(unsafe_code)]

use bitflags::bitflags;

/// The sizes and abilities that a device granted to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Limits {
    /// How many requests of any permitted shape may be unfinished at once.
    pub send_depth: u32,
    /// How many receives may be posted at once.
    pub recv_depth: u32,
    /// The longest inline payload, which may be zero.
    pub max_inline: u32,
    /// Optional abilities.
    pub capabilities: Capabilities,
}

impl Limits {
    /// The longest request that a link posts for its messages, which a device has to carry if the
    /// ring is that large. It is fixed, because not every driver reports its NIC's limit.
    pub const LONGEST_REQUEST: u32 = 8 << 20;

    /// Gathers a queue pair's limits.
    pub const fn new(
        send_depth: u32,
        recv_depth: u32,
        max_inline: u32,
        capabilities: Capabilities,
    ) -> Self {
        Self { send_depth, recv_depth, max_inline, capabilities }
    }
}

/// Abilities that some devices lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Capabilities(u32);

bitflags! {
    impl Capabilities: u32 {
        /// A WRITE can carry an immediate. iWARP's cannot.
        const IMMEDIATE = 1;
        /// Fetch-and-add and compare-and-swap.
        const ATOMICS = 2;
        /// A finished SEND or WRITE has been accepted by the peer's device. On iWARP it has
        /// only been handed to TCP.
        const ACKNOWLEDGED = 4;
        /// The bytes of an incoming WRITE appear in ascending order, each stored once.
        const IN_ORDER_PLACEMENT = 8;
        /// An incoming WRITE may be placed ahead of an earlier one, as under adaptive routing
        /// or relaxed ordering.
        const UNORDERED_WRITES = 16;
    }
}

impl Capabilities {
    /// Whether a receiver may poll memory: for a trailer, or for a marker that cannot overtake.
    pub(crate) const fn allow_polling(self) -> bool {
        self.contains(Self::IN_ORDER_PLACEMENT) || !self.contains(Self::UNORDERED_WRITES)
    }
}
