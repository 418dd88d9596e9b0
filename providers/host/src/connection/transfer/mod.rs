//! The memory that transfers move, and the operations that start and finish them.

mod buffer;
mod grant;
mod outcome;
mod request;

use std::sync::Arc;

pub use immring_core::transfer::{Refusal, Token};

pub use self::buffer::Buffer;
pub use self::grant::{Grant, Rights, SharedBuffer};
pub(super) use self::outcome::InFlight;
pub use self::outcome::{Finished, Rejected, TransferId};
pub use self::request::Transfer;
use super::{Attempt, Call, Connection, Obstacle};
use crate::Result;

impl Connection {
    pub(crate) fn buffer(&self, len: usize) -> Result<Buffer> {
        self.check_process()?;
        Buffer::new(&self.device.domain, len)
    }

    pub(crate) fn shared_buffer(&self, len: usize) -> Result<SharedBuffer> {
        self.check_process()?;
        SharedBuffer::new(&self.device.domain, len)
    }

    pub(crate) fn has_atomics(&self) -> bool {
        self.link.has_atomics()
    }

    /// Takes the transfer, on success only.
    pub(crate) fn start(
        &self,
        transfer: &mut Option<Transfer>,
        message: Option<&[u8]>,
    ) -> Attempt<TransferId> {
        let wanted = transfer.as_ref().expect("a transfer is started once");
        if !Arc::ptr_eq(wanted.buffer.domain(), &self.device.domain) {
            return Err(Obstacle::Refused(Refusal::ForeignBuffer));
        }
        let request = wanted.describe().map_err(Obstacle::Refused)?;
        // SAFETY: the range lies in a buffer of this channel's domain. The link then owns that
        // buffer until it reports the transfer or has stopped.
        unsafe { self.link.try_start(&request, message) }?;
        let id = TransferId(
            self.state.transfers_started.replace(self.state.transfers_started.get() + 1),
        );
        let in_flight = transfer.take().map(|transfer| InFlight { id, transfer });
        self.link.in_flight.borrow_mut().extend(in_flight);
        Ok(id)
    }

    pub(crate) fn finish(&self) -> Attempt<Option<Finished>> {
        let Some(outcome) = self.link.try_finish()? else { return Ok(None) };
        // While it is in flight, a refused key is put down to it.
        let result = outcome.map_err(|cause| self.conclude(Call::Finish, cause));
        Ok(self.link.in_flight.borrow_mut().pop_front().map(|it| it.finish(result)))
    }
}
