//! Giving a channel to firmware or to C code.

use std::{fmt, io};

#[cfg(doc)]
use crate::ErrorKind;
use crate::{Channel, Error, Result};

/// A connection whose data path other code has taken over, from [`Channel::hand_over`].
///
/// It keeps the queues, memory and connection alive, and cannot send or receive. Dropping it stops
/// the device, disconnects and frees the memory, so the other code must have finished by then.
pub struct Handover {
    /// Its link has been described, so from now on it is only ever stopped.
    channel: Channel,
    description: Vec<u8>,
}

/// A channel that could not be handed over, and goes on as before.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct NotHandedOver {
    /// Why not.
    pub error: Error,
    /// The channel.
    pub channel: Box<Channel>,
}

impl From<NotHandedOver> for Error {
    fn from(refusal: NotHandedOver) -> Self {
        refusal.error
    }
}

impl Channel {
    /// Gives the data path up, so that firmware or C code can carry on with it. That may happen in
    /// mid-stream: messages that are committed, in flight or unread go along.
    ///
    /// ```no_run
    /// let channel = immring::Channel::connect("192.0.2.1:7471", &immring::Config::new())?;
    /// let handover = channel.hand_over()?;
    /// # let run_firmware = |_: &[u8]| ();
    /// run_firmware(handover.description());
    /// # Ok::<(), immring::Error>(())
    /// ```
    ///
    /// The host can then no longer post:
    ///
    /// ```compile_fail,E0382
    /// # let channel = immring::Channel::connect("192.0.2.1:7471", &immring::Config::new())?;
    /// let handover = channel.hand_over()?;
    /// channel.send(b"too late")?;
    /// # Ok::<(), immring::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] unless the provider is mlx5 or rxe, [`ErrorKind::WouldBlock`]
    /// until every transfer has been reported, or the channel's failure.
    pub fn hand_over(self) -> Result<Handover, NotHandedOver> {
        match self.connection.describe() {
            Ok(description) => Ok(Handover { channel: self, description }),
            Err(error) => Err(NotHandedOver {
                error: error.during("hand the channel over"),
                channel: Box::new(self),
            }),
        }
    }
}

impl Handover {
    /// The bytes of an [`immring_core::handover::Description`], with this process's addresses.
    /// They are good for one `attach`.
    pub fn description(&self) -> &[u8] {
        &self.description
    }

    /// Rings on behalf of the code that took over. On rxe that is a system call, which ignores the
    /// arguments. On mlx5 it stores `word` in `register`, under the lock of a shared register.
    ///
    /// # Safety
    ///
    /// The arguments are those of a doorbell callback, or of `Platform::write_doorbell`, for this
    /// connection, with the register as this process addresses it.
    ///
    /// # Errors
    ///
    /// rxe's `errno`, or a null register on mlx5.
    pub unsafe fn ring_doorbell(&self, register: *mut u64, word: u64) -> io::Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.channel.connection.ring_doorbell(register, word) }
    }

    /// Whether the peer has disconnected. The queues may show nothing of that, so ask now and
    /// then, and tell the code that took over. It does not block.
    pub fn is_disconnected(&self) -> bool {
        let connection = &self.channel.connection;
        !connection.generation().is_current() || connection.is_disconnected()
    }
}

impl fmt::Debug for Handover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handover").field(&self.channel).finish()
    }
}
