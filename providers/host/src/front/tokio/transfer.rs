//! Transfers as futures.

#![forbid(unsafe_code)]

use super::Channel;
use crate::connection::Call;
use crate::front::shared::{Line, SharedChannel};
use crate::transfer::{Finished, Rejected, Transfer, TransferId};
use crate::{Domain, Result};

impl Channel {
    /// See [`Channel::domain`](crate::Channel::domain). It makes buffers too.
    pub fn domain(&self) -> Domain {
        self.shared.domain.clone()
    }

    /// Carries a transfer out, with `message` behind it, and returns its memory. Any number can be
    /// awaited at once. They begin in the order first polled, as the
    /// [window](crate::Config::transfer_window) has room.
    ///
    /// # Cancel safety
    ///
    /// If this is dropped before the transfer has begun, nothing is sent. Otherwise the transfer runs
    /// on, and its message is sent. Either way the channel goes on, and once the device is done with
    /// the memory, slices go back to their region and a buffer to [`finish`](Self::finish).
    ///
    /// # Errors
    ///
    /// As for [`Channel::start`](crate::Channel::start). A later failure is in the [`Finished`].
    pub fn transfer(
        &self,
        transfer: Transfer,
        message: Option<&[u8]>,
    ) -> impl Future<Output = Result<Finished, Rejected>> + Send {
        // Made here, so that it also covers a future that is never polled.
        let mut pending = Pending { shared: &self.shared, unbegun: Some(transfer), begun: None };
        async move {
            let pending = &mut pending;
            let begun = self
                .wait(Call::Start, Line::Start, |it| it.begin(&mut pending.unbegun, message))
                .await;
            let id = begun.map_err(|error| Transfer::rejected(pending.unbegun.take(), error))?;
            pending.begun = Some(id);
            let finished =
                self.wait(Call::Finish, Line::Unordered, |it| it.finish_claimed(Some(id))).await;
            Ok(finished.unwrap_or_else(|error| Finished::without_memory(id, error)))
        }
    }

    /// Waits for the transfers whose futures were dropped, and returns the first that had a buffer,
    /// or that was started before [`from_std`](Self::from_std). `None` means that all their memory is
    /// back. If this is cancelled, nothing is lost.
    ///
    /// # Errors
    ///
    /// As for [`Channel::finish`](crate::Channel::finish).
    pub async fn finish(&self) -> Result<Option<Finished>> {
        self.wait(Call::Finish, Line::Unordered, |it| it.finish()).await
    }
}

/// Leaves a future's transfer with the channel, whatever has become of it.
struct Pending<'a> {
    shared: &'a SharedChannel,
    unbegun: Option<Transfer>,
    begun: Option<TransferId>,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        let Ok(connection) = self.shared.lock() else { return };
        if let Some(transfer) = self.unbegun.take() {
            connection.discard(transfer);
        } else if let Some(id) = self.begun {
            connection.abandon(id);
        }
    }
}
