//! Flow control: the three budgets (the peer's receives, ring bytes and send-queue slots), as
//! plain arithmetic.
//!
//! Nothing here counts without bound. Every field is an offset or an amount outstanding, so
//! nothing can wrap, and a checker that explores the states comes to an end.

#![forbid(unsafe_code)]

mod credits;
mod inbox;
mod outbox;
mod send_queue;

use bitflags::bitflags;

pub(crate) use self::credits::Credits;
pub(crate) use self::inbox::Inbox;
pub(crate) use self::outbox::Outbox;
pub(crate) use self::send_queue::SendQueue;
use crate::error::Error;

/// All that changes during the life of a link, apart from memory and the provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct State {
    pub(crate) phase: Phase,
    pub(crate) credits: Credits,
    pub(crate) outbox: Outbox,
    pub(crate) inbox: Inbox,
    pub(crate) queue: SendQueue,
    /// The receive buffer that completes next.
    pub(crate) next_receive: u32,
    /// The first failure. It is set together with [`Phase::FAILED`].
    pub(crate) failure: Option<Error>,
}

bitflags! {
    /// One word, so that the fast paths rule everything out with one test.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub(crate) struct Phase: u32 {
        /// The application holds a slot.
        const RESERVED = 1 << 0;
        /// The application has finished sending.
        const SHUTDOWN = 1 << 1;
        /// Nothing more is posted.
        const FAILED = 1 << 2;
        /// A probe is to be posted.
        const PROBE_DUE = 1 << 3;
        /// The next request that can carry a fence must wait for a transfer's READ.
        const FENCE = 1 << 4;
        /// Freed bytes are due although they are few, because held messages take the rest.
        const RETURN_DUE = 1 << 5;
        /// The peer broke the protocol, so nothing more from it is believed.
        const DISTRUSTED = 1 << 6;
        const FIN_SENT = 1 << 7;
        const FIN_RECEIVED = 1 << 8;
        /// The application has been handed all that came before the peer's FIN.
        const ENDED = 1 << 9;
        const ACK_SENT = 1 << 10;
        const ACK_RECEIVED = 1 << 11;
    }
}
