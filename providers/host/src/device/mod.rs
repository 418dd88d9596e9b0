//! Everything that differs between devices, behind types that do not.

mod loopback;
mod memory;
mod provider;
mod queues;

pub(crate) use self::loopback::Loopback;
pub(crate) use self::memory::{Domain, LinkMemory, Registration, memory_ranges};
pub use self::provider::Provider;
pub(crate) use self::provider::{Factory, OwnQueue, QueueSource};
pub(crate) use self::queues::{AnyCq, AnyQp};
