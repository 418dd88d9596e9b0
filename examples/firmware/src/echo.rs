//! The firmware: takes a connection over, and returns each message to its sender.

use core::task::Poll;

use defmt::{info, warn};
use immring_core::Error;
use immring_core::handover::{Description, Invalid};
use immring_mlx5::{Mlx5Link, Native};

/// Where the host sees the address that is zero to this core.
pub const HOST_WINDOW: u64 = 0x7f00_0000_0000;

pub struct Echo {
    link: Mlx5Link<Native>,
}

impl Echo {
    /// # Safety
    ///
    /// As for [`immring_mlx5::attach`], once the addresses are translated.
    pub unsafe fn attach(description: &[u8]) -> Result<Self, Invalid> {
        let link = Description::from_bytes(description)
            .and_then(|mut description| {
                description.translate(|_, address, _| address.checked_sub(HOST_WINDOW))?;
                // SAFETY: passed on to the caller.
                unsafe { immring_mlx5::attach(&description, Native) }
            })
            .inspect_err(|reason| warn!("echo: refused a description: {}", reason))?;
        info!("echo: attached, mode {}, ring of {} bytes", link.send_mode(), link.ring_size());
        Ok(Self { link })
    }

    /// Does all that can be done now. It is ready once the channel has closed.
    pub fn turn(&self) -> Result<Poll<()>, Error> {
        match self.serve() {
            Ok(()) => {
                let stats = self.link.stats();
                info!(
                    "echo: closed after {} messages, {} bytes",
                    stats.messages_sent, stats.bytes_sent
                );
                Ok(Poll::Ready(()))
            }
            Err(Error::WouldBlock) => Ok(Poll::Pending),
            Err(error) => Err(error),
        }
    }

    /// Room for the reply is reserved first, so no message is ever left in hand. A receive that
    /// finds nothing flushes the replies, as one batch.
    fn serve(&self) -> Result<(), Error> {
        loop {
            let mut reply = match self.link.try_reserve(self.link.max_message()) {
                Err(Error::Shutdown) => break,
                reserved => reserved?,
            };
            let Some(request) = self.link.try_recv()? else { break };
            request.copy_to(0, &mut reply);
            reply.truncate(request.len());
            reply.commit();
        }
        self.link.try_close()
    }
}
