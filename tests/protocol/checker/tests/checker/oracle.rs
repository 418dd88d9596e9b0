//! What must hold between the two applications.

use crate::application::{Application, Call, NOTE};
use crate::flaw::{Flaw, require};

/// One direction of the channel.
pub(crate) struct Direction<'a> {
    pub(crate) sender: &'a Application,
    pub(crate) receiver: &'a Application,
    /// Ring bytes from the oldest unreleased record to the end of the newest one committed.
    pub(crate) span: i32,
    pub(crate) ring: i32,
}

impl Direction<'_> {
    fn unread(&self) -> i32 {
        self.span - self.receiver.pinned as i32
    }

    pub(crate) fn check_always(&self) -> Result<(), Flaw> {
        require(self.unread() >= 0, Flaw::WrongMessage)?;
        require(self.span <= self.ring, Flaw::Overwritten)?;
        require(!self.receiver.ended || (self.sender.shut_down && self.unread() == 0), Flaw::Lost)?;
        require(!self.sender.gone || self.span == 0, Flaw::Lost)
    }

    /// Nothing can move unless an application starts something. The sender waits in `waits`,
    /// and the receiver in `peer_waits`.
    pub(crate) fn check_at_rest(&self, waits: &[Call], peer_waits: &[Call]) -> Result<(), Flaw> {
        let receiving =
            peer_waits.iter().any(|call| matches!(call, Call::Receive | Call::AwaitReadable));
        // A receiver gives back all it can before it waits. Any other may keep a quarter.
        let promised = if receiving { self.ring } else { self.ring / 4 * 3 };
        let has_reason = |call: &Call| match *call {
            Call::Send(size) | Call::Commit(size) => self.span + size as i32 > promised,
            Call::Start { noted: true, .. } => self.span + NOTE as i32 > promised,
            Call::Close => !self.receiver.shut_down,
            Call::Receive | Call::AwaitReadable => true,
            _ => false,
        };
        require(waits.iter().all(has_reason) && !self.sender.probing, Flaw::Deadlock)?;
        require(!receiving || (self.unread() == 0 && !self.sender.shut_down), Flaw::Deadlock)?;
        require(self.sender.has_last_value == self.receiver.has_last_value, Flaw::ValueLost)
    }
}
