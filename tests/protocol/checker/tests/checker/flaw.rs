//! What the checker can find.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// A SEND or an immediate found no receive.
    ReceiverNotReady,
    /// A queue was overrun, a request broke the posting rules, or it was never rung.
    DeviceMisused,
    /// Room was used again before its message had been released.
    Overwritten,
    /// A message was torn, stale, repeated or out of order.
    WrongMessage,
    /// The stream ended, or a close succeeded, ahead of a message.
    Lost,
    /// The newest value never reached the reader.
    ValueLost,
    /// A transfer was reported, or its note seen, before it was done.
    TransferUnfinished,
    /// One end accused the other of breaking the protocol, for instance over a stale header.
    ProtocolError,
    /// One end closed and went, and the other's close could then not succeed.
    Stranded,
    /// A call failed otherwise or panicked, or broke its promise about blocking.
    CallFailed,
    /// Nothing can move, and an application waits without a reason.
    Deadlock,
    /// The ends can go on for ever without the applications starting anything.
    EndlessTraffic,
    /// A call had another effect with the fast path than without.
    PathsDiffer,
}

pub(crate) fn require(holds: bool, otherwise: Flaw) -> Result<(), Flaw> {
    if holds { Ok(()) } else { Err(otherwise) }
}
