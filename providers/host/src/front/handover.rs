//! Giving a channel to firmware or to C code.

use std::{fmt, io};

use super::descriptor;
#[cfg(doc)]
use crate::ErrorKind;
use crate::{Channel, Domain, Error, Result};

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
            Ok(description) => Ok(Handover::new(self, description)),
            Err(error) => Err(NotHandedOver {
                error: error.during("hand the channel over"),
                channel: Box::new(self),
            }),
        }
    }
}

impl Handover {
    /// `description` is that of `channel`, which has not been used since.
    pub(super) fn new(channel: Channel, description: Vec<u8>) -> Self {
        Self { channel, description }
    }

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

    /// Arms the completion queue on behalf of the code that took over. Only rxe needs that, since
    /// there it is a system call.
    ///
    /// # Errors
    ///
    /// rxe's `errno`. [`io::ErrorKind::Unsupported`] on mlx5, where that code arms by itself.
    pub fn arm(&self) -> io::Result<()> {
        self.channel.connection.arm_for_other_code()
    }

    /// Takes what has made the descriptor readable, and returns how many completion events were
    /// among it. It does not block.
    ///
    /// The code that took over has to [count](immring_core::Link::event_received) each of those, or
    /// mlx5 wakes it no more. Then ask [`is_disconnected`](Self::is_disconnected), which is the
    /// other reason for a wake-up.
    ///
    /// ```no_run
    /// # use immring_core::provider::{CompletionQueue, QueuePair};
    /// # use immring_core::{Error, Link};
    /// # fn sleep_until_readable(_: impl std::os::fd::AsFd) {}
    /// # fn example(handover: immring::Handover, link: Link<impl QueuePair, impl CompletionQueue>)
    /// # -> immring::Result<()> {
    /// link.arm()?;
    /// while link.try_recv().is_err_and(|error| error == Error::WouldBlock) {
    ///     sleep_until_readable(&handover); // epoll, mio, poll ...
    ///     (0..handover.take_events()?).for_each(|_| link.event_received());
    ///     if handover.is_disconnected() {
    ///         link.fail(Error::Disconnected);
    ///     }
    ///     link.arm()?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the events cannot be read.
    pub fn take_events(&self) -> Result<u32> {
        self.channel.connection.take_events_for_other_code().map_err(|it| it.during("take events"))
    }

    /// Stops the queue pair, and keeps its memory. This is the host's part of `Platform::stop`,
    /// which a link that has failed needs before it gives the memory of its transfers back.
    ///
    /// # Errors
    ///
    /// If the device may still be at work.
    pub fn stop(&self) -> Result<()> {
        self.channel.connection.stop().map_err(|error| error.during("stop the queue pair"))
    }

    /// Where the connection's keys hold, to [register](Domain::register_raw) the memory of the code
    /// that took over.
    pub fn domain(&self) -> Domain {
        self.channel.domain()
    }

    /// Whether the peer has disconnected. The queues may show nothing of that, so ask after each
    /// wake-up or now and then, and tell the code that took over. It does not block.
    pub fn is_disconnected(&self) -> bool {
        let connection = &self.channel.connection;
        !connection.generation().is_current() || connection.is_disconnected()
    }
}

descriptor! {
    /// Readable at a completion event, and at a disconnection. See [`Handover::take_events`].
    Handover, |handover| handover.channel.connection.reactor()
}

impl fmt::Debug for Handover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handover").field(&self.channel).finish()
    }
}
