//! The world outside the NIC.

use crate::{Packet, Violation};

/// An interrupt. Each carries the number of the queue that raised it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// An armed completion queue has an entry.
    Completion(u32),
    /// A completion queue overran and is dead.
    CqError(u32),
    /// A queue pair refused a peer's request as invalid.
    InvalidRequest(u32),
    /// A queue pair refused a peer access to memory.
    AccessError(u32),
    /// A failed queue pair will take no more from its shared receive queue.
    LastReceive(u32),
}

/// What the NIC reports to, and its wire to other NICs.
///
/// The defaults describe a NIC on its own, with no clock.
pub trait Host {
    /// The driver broke a rule on the queue with this number.
    fn violation(&mut self, violation: Violation, queue: u32);

    /// Delivers an interrupt.
    fn event(&mut self, _event: Event) {}

    /// Monotonic nanoseconds. With no clock, every retry delay lasts one step.
    fn now(&self) -> Option<u64> {
        None
    }

    /// Whether the wire to the NIC that has this queue pair takes more requests.
    fn has_room(&self, _qpn: u32) -> bool {
        true
    }

    /// Sends a packet to another NIC's [`receive`](crate::Nic::receive), in order.
    ///
    /// Returns false if there is no such NIC. If the wire breaks later, call
    /// [`link_lost`](crate::Nic::link_lost).
    fn transmit(&mut self, _packet: &Packet, _payload: &[u8]) -> bool {
        false
    }
}
