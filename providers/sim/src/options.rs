//! How a fabric behaves.

#![forbid(unsafe_code)]

use immring_core::provider::{Capabilities, Limits};

/// The kind of device to imitate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Transport {
    /// RoCE or InfiniBand without RNR retries. Requests complete in order, once the peer has
    /// acknowledged them. An idle end does not notice that its peer has gone.
    #[default]
    Roce,
    /// iWARP: no immediates and no atomics. A SEND or WRITE completes once it is buffered, even
    /// ahead of an earlier READ, and is lost if the sender stops before delivery. Any error
    /// drops the connection. A READ's destination needs remote write access.
    Iwarp,
}

impl Transport {
    /// All that a queue pair of this kind may offer.
    pub(crate) const fn capabilities(self) -> Capabilities {
        let placement = Capabilities::IN_ORDER_PLACEMENT.union(Capabilities::UNORDERED_WRITES);
        match self {
            Self::Roce => Capabilities::IMMEDIATE
                .union(Capabilities::ATOMICS)
                .union(Capabilities::ACKNOWLEDGED)
                .union(placement),
            Self::Iwarp => placement,
        }
    }
}

/// The settings of a [`Fabric`](crate::Fabric). The default is an instant, orderly RoCE device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Options {
    /// Decides every random choice.
    pub seed: u64,
    /// The kind of device.
    pub transport: Transport,
    /// Unfinished requests per end: 1 to 128, which is the default.
    pub send_depth: u32,
    /// Posted receives per end: 1 to 256, by default 128.
    pub recv_depth: u32,
    /// Unpolled completions per end. By default there is room for all that can be outstanding.
    pub completion_depth: Option<u32>,
    /// The longest inline payload, by default 64. Times `send_depth`, it is at most 8192.
    pub max_inline: u32,
    /// Promise [`Capabilities::IN_ORDER_PLACEMENT`].
    pub in_order_placement: bool,
    /// Report every request, signalled or not, as the siw provider does.
    pub signal_all: bool,
    /// The first request's ticket, to start near a wrap.
    pub first_ticket: u32,
    /// The id of side A's queue pair. Side B has the next.
    pub first_id: u32,
    /// Work only in [`step`](crate::Fabric::step), rather than finishing everything at each
    /// doorbell.
    pub stepped: bool,
    /// Each of the device's actions waits for up to this many of its turns.
    pub max_delay: u16,
    /// Take the liberties that every device may: place a payload over several steps, in any
    /// order and more than once (ascending and once under `in_order_placement`); answer a READ
    /// or an atomic after later requests; report a request long after its delivery.
    pub reorder: bool,
    /// Also place consecutive WRITEs in any order, as adaptive routing does. Whatever is not a
    /// plain WRITE, and every completion, still comes after all earlier WRITEs.
    pub reorder_writes: bool,
    /// The longest request, by default 16 MiB as on MANA.
    pub max_request: u32,
    /// On iWARP, accept an empty request for key 0, as siw does and a NIC may not.
    pub accept_key_zero: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            seed: 0,
            transport: Transport::Roce,
            send_depth: 128,
            recv_depth: 128,
            completion_depth: None,
            max_inline: 64,
            in_order_placement: false,
            signal_all: false,
            first_ticket: 0,
            first_id: 1,
            stepped: false,
            max_delay: 0,
            reorder: false,
            reorder_writes: false,
            max_request: 16 << 20,
            accept_key_zero: false,
        }
    }
}

impl Options {
    pub(crate) fn limits(&self) -> Limits {
        let mut capabilities = self.transport.capabilities();
        capabilities.set(Capabilities::IN_ORDER_PLACEMENT, self.in_order_placement);
        capabilities.set(Capabilities::UNORDERED_WRITES, self.reorder_writes);
        Limits::new(self.send_depth, self.recv_depth, self.max_inline, capabilities)
    }
}
