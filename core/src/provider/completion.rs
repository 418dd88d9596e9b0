//! What a device reports.

#![forbid(unsafe_code)]

use super::Imm;

/// One entry of a completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Completion {
    /// The [`id`](super::QueuePair::id) of the queue pair concerned.
    pub queue: u32,
    /// What happened.
    pub event: Event,
}

/// What a completion says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Event {
    /// A request succeeded. Pass the ticket to [`retire`](super::QueuePair::retire).
    Finished(Ticket),
    /// A SEND of this many bytes filled the oldest receive.
    Received(u32),
    /// A WRITE with this immediate was placed, and consumed the oldest receive.
    Immediate(Imm),
    /// A request or receive failed, and the queue pair with it.
    Failed(Status),
}

/// A completion, with the facts that a link has no use for. Each is `None` where it does not
/// apply, or the provider does not know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Report {
    /// What [`poll`](super::CompletionQueue::poll) would have returned.
    pub completion: Completion,
    /// The immediate of the SEND or WRITE that arrived.
    pub imm: Option<Imm>,
    /// The length of the SEND or WRITE that arrived.
    pub len: Option<u32>,
    /// What failed, or was flushed.
    pub failed: Option<Work>,
    /// The device's own code for a failure, which only its maker can explain. It is never zero.
    pub vendor_syndrome: Option<u32>,
}

/// The work that a failure is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Work {
    /// A request, signalled or not. The ticket is for
    /// [`position_of`](super::QueuePair::position_of), and is never retired.
    Request(Ticket),
    /// The oldest receive.
    Receive,
}

impl Report {
    /// The report of a SEND or WRITE that has arrived, or otherwise of `completion` alone.
    #[inline]
    pub fn of_success(completion: Completion, len: u32, imm: Option<Imm>) -> Self {
        match completion.event {
            Event::Received(_) => Self { imm, ..completion.into() },
            Event::Immediate(_) => Self { len: Some(len), ..completion.into() },
            _ => completion.into(),
        }
    }

    /// The report of a failure. A syndrome of zero stands for none.
    #[inline]
    pub fn of_failure(completion: Completion, failed: Option<Work>, vendor_syndrome: u32) -> Self {
        let vendor_syndrome = (vendor_syndrome != 0).then_some(vendor_syndrome);
        Self { failed, vendor_syndrome, ..completion.into() }
    }
}

/// Has only the facts that are in the event.
impl From<Completion> for Report {
    #[inline]
    fn from(completion: Completion) -> Self {
        let (imm, len) = match completion.event {
            Event::Received(len) => (None, Some(len)),
            Event::Immediate(imm) => (Some(imm), None),
            Event::Finished(_) | Event::Failed(_) => (None, None),
        };
        Self { completion, imm, len, failed: None, vendor_syndrome: None }
    }
}

/// Names a request. Only the provider that issued it knows what the number means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Ticket(pub u32);

/// Why a request or receive failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Status {
    #[error("a message did not fit its buffer")]
    LocalLength,
    #[error("the device found a work request invalid")]
    LocalOperation,
    #[error("a local key or range was invalid")]
    LocalProtection,
    #[error("the peer reached for memory that it has no access to")]
    LocalAccess,
    #[error("the connection had already ended")]
    Flushed,
    #[error("a memory window could not be bound")]
    Bind,
    #[error("the peer's device sent an unexpected response")]
    BadResponse,
    #[error("the peer's device found the request invalid")]
    RemoteInvalidRequest,
    #[error("the peer's device refused the key or range")]
    RemoteAccess,
    #[error("the peer's device could not complete the request")]
    RemoteOperation,
    #[error("the peer's device aborted the request")]
    RemoteAborted,
    #[error("the peer's device stopped answering")]
    RetriesExhausted,
    #[error("the peer had no receive posted (RNR)")]
    ReceiverNotReady,
    #[error("a queue overflowed")]
    Overrun,
    #[error("the device wrote a completion of a kind that was never asked for")]
    Malformed,
    #[error("the device reported status {0:#x}")]
    Other(u8),
}

/// Why a provider could not reach its device. Each number is an `errno`, or the platform's own
/// code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Fault {
    #[error("the doorbell failed with error {0}")]
    Doorbell(i32),
    #[error("posting failed with error {0}")]
    Post(i32),
    #[error("arming the completion queue failed with error {0}")]
    Arm(i32),
    #[error("stopping the queue pair failed with error {0}")]
    Stop(i32),
}
