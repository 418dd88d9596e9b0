//! Bulk transfers: large buffers move by RDMA WRITE or READ, with an ordinary message behind them.
//!
//! One end opens a [`SharedBuffer`] to its peer with a [`Grant`], and sends the grant's [`Token`]
//! in a message. The other end [starts](Channel::start) a [`Transfer`] between that memory and a
//! [`Buffer`] of its own, which it gives up until the transfer has [finished](Channel::finish).
//!
//! ```
//! use immring::transfer::{Rights, Token, Transfer};
//! use immring::{Channel, Config};
//!
//! let (client, server) = Channel::pair(&Config::new())?;
//! let block = client.shared_buffer(1 << 20)?;
//! let grant = block.grant(.., Rights::WRITE)?;
//! client.send(&grant.token().to_bytes())?;
//!
//! let token = Token::from_bytes(&server.recv()?.unwrap().to_vec())?;
//! let mut data = server.buffer(1 << 20)?;
//! data.fill(7);
//! server.start(Transfer::write(data, token), Some(b"done"))?;
//! let data = server.finish()?.unwrap().into_result()?;
//!
//! assert_eq!(client.recv()?.unwrap().to_vec(), b"done");
//! grant.revoke()?;
//! assert_eq!(block.to_vec(), *data);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! To move memory that the application has already, register it as a [`Region`] of a [`Domain`], and
//! transfer its [`Slice`]s, one or a whole list at a time.
//!
//! Beyond the [window](crate::Config::transfer_window), transfers advance only within the channel's
//! calls.

#[cfg(doc)]
use crate::ErrorKind;
use crate::connection::Call;
use crate::connection::transfer::Collector;
pub use crate::connection::transfer::{
    Buffer, Domain, Finished, Grant, Refusal, Region, Rejected, Rights, SharedBuffer, Slice, Token,
    Transfer, TransferId,
};
use crate::{Channel, Result};

impl Channel {
    /// Where this channel's keys hold, to register the application's own memory in.
    pub fn domain(&self) -> Domain {
        self.connection.domain()
    }

    /// Registers `len` zeroed bytes for this end's transfers. The peer can never reach them.
    ///
    /// # Errors
    ///
    /// If the memory cannot be mapped, or locked.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.domain().buffer(len)
    }

    /// Sets `len` zeroed bytes aside, to be [granted](SharedBuffer::grant) to the peer.
    ///
    /// # Errors
    ///
    /// If the memory cannot be mapped, or locked.
    pub fn shared_buffer(&self, len: usize) -> Result<SharedBuffer> {
        self.domain().shared_buffer(len)
    }

    /// Whether both devices have fetch-and-add and compare-and-swap.
    pub fn has_atomics(&self) -> bool {
        self.connection.has_atomics()
    }

    /// Queues a transfer and then, if given, a message, without waiting in between.
    ///
    /// The peer sees that message, and any later one, only once the transfer is done with its
    /// memory; without a message, later ones may overtake it. This blocks only for ring space, or
    /// while 16 earlier transfers are waiting for the send queue. After an error, nothing has been
    /// queued.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Refused`] with a [`Refusal`], or as for [`send`](Self::send).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn start(
        &self,
        mut transfer: Transfer,
        message: Option<&[u8]>,
    ) -> Result<TransferId, Rejected> {
        if self.connection.is_undisturbed() {
            match self.connection.start_or_return(transfer, message, Collector::InOrder) {
                Ok(id) => return Ok(id),
                Err((_, refused)) => transfer = refused,
            }
        }
        self.start_again(transfer, message)
    }

    #[cold]
    #[inline(never)]
    fn start_again(
        &self,
        transfer: Transfer,
        message: Option<&[u8]>,
    ) -> Result<TransferId, Rejected> {
        transfer.offer(|it| {
            self.block(Call::Start, || self.connection.start(it, message, Collector::InOrder))
        })
    }

    /// Like [`start`](Self::start), but never blocks.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Refused`] with a [`Refusal`], or as for [`send`](Self::send).
    pub fn try_start(
        &self,
        transfer: Transfer,
        message: Option<&[u8]>,
    ) -> Result<TransferId, Rejected> {
        transfer.offer(|it| {
            self.connection
                .once(Call::Start, || self.connection.start(it, message, Collector::InOrder))
        })
    }

    /// Cancels a transfer of which nothing has been posted, and returns whether that was so. It is
    /// [finished](Self::finish) in its turn, with [`ErrorKind::Cancelled`], and its message is not sent.
    pub fn cancel(&self, id: TransferId) -> bool {
        self.connection.cancel(id)
    }

    /// Waits for the oldest transfer to succeed or fail, and returns its memory. `None` means
    /// that no transfer is outstanding. If one fails, so do the channel and all later ones.
    ///
    /// # Errors
    ///
    /// [The usual](Self#errors), except that a transfer's own failure is in its [`Finished`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn finish(&self) -> Result<Option<Finished>> {
        if self.connection.is_undisturbed()
            && let Some(finished) = self.connection.finish_next()
        {
            return Ok(Some(finished));
        }
        // Taken apart, so that the usual outcome need not be in memory too.
        let Some(Finished { id, buffer, slices, result, previous }) = self.finish_again()? else {
            return Ok(None);
        };
        Ok(Some(Finished { id, buffer, slices, result, previous }))
    }

    #[cold]
    #[inline(never)]
    fn finish_again(&self) -> Result<Option<Finished>> {
        self.block(Call::Finish, || self.connection.finish())
    }

    /// Like [`finish`](Self::finish), but never blocks.
    ///
    /// # Errors
    ///
    /// [The usual](Self#errors), except that a transfer's own failure is in its [`Finished`].
    pub fn try_finish(&self) -> Result<Option<Finished>> {
        self.connection.once(Call::Finish, || self.connection.finish())
    }
}
