//! A model of an mlx5 NIC: it executes the queues that a driver writes.
//!
//! Give a [`Nic`] its tables, describe queues and memory to it as firmware
//! commands would, and call [`Nic::step`]. It needs no allocator, clock or
//! thread; whatever lies outside the NIC is behind [`Host`].
//!
//! The layouts come from rdma-core's `mlx5dv.h` and Linux's mlx5 headers. This
//! crate depends on nothing, so that a mistake in a provider cannot be mirrored
//! here through shared code.

#![no_std]

mod cq;
mod cqe;
mod dma;
mod doorbell;
mod host;
mod keys;
mod nic;
mod packet;
mod qp;
mod receive;
mod requester;
mod responder;
mod straggler;
mod table;
mod violation;
mod wqe;

pub use cq::{Cq, CqConfig};
pub use cqe::syndrome;
pub use host::{Event, Host};
pub use keys::{MemoryRegion, access};
pub use nic::{Counters, Nic, Options, Tables};
pub use packet::Packet;
pub use qp::{Attributes, Path, Qp, QpConfig, Queue, State, Transport};
pub use receive::{ReceiveRing, Srq};
pub use table::Slot;
pub use violation::Violation;
