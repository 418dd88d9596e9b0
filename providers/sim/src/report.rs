//! What a fabric tells its user.

#![forbid(unsafe_code)]

/// Why a fabric refused to be set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("the send depth is {0}, but must be 1 to 128")]
    SendDepth(u32),
    #[error("the receive depth is {0}, but must be 1 to 256")]
    RecvDepth(u32),
    #[error("the inline limit is {asked}, but this send depth leaves room for {room}")]
    Inline { asked: u32, room: u32 },
    #[error("the transport lacks one of the capabilities asked for")]
    Capabilities,
    #[error("limits cannot change once work has been posted")]
    InUse,
    #[error("all 64 registrations of this side are taken: deregister one")]
    Registrations,
    #[error("remote writes and atomics need local write access too")]
    Access,
}

/// A rule that one side broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Violation {
    #[error("a SEND or an immediate found no receive posted")]
    ReceiverNotReady,
    #[error("a SEND was longer than the receive that it met")]
    ReceiveTooShort,
    #[error("a local key names no registration")]
    LocalKey,
    #[error("a local range leaves its registration")]
    LocalBounds,
    #[error("a destination lacks local write access, or on iWARP remote write access for a READ")]
    LocalRights,
    #[error("a remote key names no registration")]
    RemoteKey,
    #[error("a remote range leaves its registration")]
    RemoteBounds,
    #[error("a remote registration does not allow the operation")]
    RemoteRights,
    #[error("a request was posted to a full send queue")]
    SendQueueOverrun,
    #[error("a receive was posted to a full receive queue")]
    RecvQueueOverrun,
    #[error("a completion met a full completion queue")]
    CompletionQueueOverrun,
    #[error("an inline payload was longer than the limit")]
    InlineTooLong,
    #[error("an operation is not among the queue pair's capabilities")]
    Unsupported,
    #[error("an atomic's operands were not aligned 8-byte words")]
    MisalignedAtomic,
    #[error("a READ was fenced")]
    FencedRead,
    #[error("an empty receive was posted")]
    EmptyReceive,
    #[error("a ticket was not retired exactly once, in the order polled")]
    Retire,
    #[error("work was posted after the queue pair was stopped")]
    PostedAfterStop,
    #[error("a request was longer than the device carries")]
    RequestTooLong,
}

/// What one side has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Counters {
    /// WRITEs posted without an immediate.
    pub writes: u64,
    /// WRITEs posted with one.
    pub immediates: u64,
    /// SENDs posted.
    pub sends: u64,
    /// READs posted.
    pub reads: u64,
    /// Atomics posted.
    pub atomics: u64,
    /// Requests, among those, that carried inline bytes.
    pub inlined: u64,
    /// Receives that the peer has consumed.
    pub receives_consumed: u64,
    /// Successful completions, of requests and of receives.
    pub completions: u64,
    /// Doorbells that handed over at least one request.
    pub doorbells: u64,
    /// Times that the armed completion queue fired.
    pub wakeups: u64,
}

impl Counters {
    /// Requests posted, of every kind.
    pub const fn requests(&self) -> u64 {
        self.writes + self.immediates + self.sends + self.reads + self.atomics
    }
}
