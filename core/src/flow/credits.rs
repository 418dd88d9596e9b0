//! One credit is one receive posted at the other end.

use crate::error::Violation;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Credits {
    /// The peer's receives that this end may consume.
    pub(crate) available: u32,
    /// Receives posted again here, of which the peer has not been told.
    pub(crate) owed: u32,
}

impl Credits {
    /// Each HELLO has consumed one receive.
    pub(crate) const fn after_hello(peer_receives: u32) -> Self {
        Self { available: peer_receives - 1, owed: 1 }
    }

    /// The last credit is only for a message that returns some. Otherwise both ends could run
    /// out together, with no way to tell each other of new receives.
    #[inline(always)]
    pub(crate) fn can_spend(&self) -> bool {
        self.available > 1 || (self.available == 1 && self.owed > 0)
    }

    #[inline(always)]
    pub(crate) fn spend(&mut self, returning: u32) {
        self.available -= 1;
        self.owed -= returning;
    }

    /// Accounts for a message that consumed one of `receives` here.
    #[inline(always)]
    pub(crate) fn receive(&mut self, receives: u32) -> Result<(), Violation> {
        if self.owed >= receives {
            return Err(Violation::CreditsExceeded);
        }
        self.owed += 1;
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn take_back(&mut self, returned: u32, peer_receives: u32) -> Result<(), Violation> {
        if self.available + returned > peer_receives {
            return Err(Violation::CreditsReturned);
        }
        self.available += returned;
        Ok(())
    }
}
