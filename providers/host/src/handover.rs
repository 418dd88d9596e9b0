//! Giving a channel to firmware or to C code.

use std::any::Any;
use std::{fmt, io};

use immring_core::handover::{Description, LinkDescription, Queues};
use immring_rxe::{Doorbell, Rxe};
use immring_verbs::Driver;

use crate::device::{AnyCq, AnyQp};
use crate::{Channel, Error, ErrorKind, Result};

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
        match self.describe() {
            Ok(description) => Ok(Handover { channel: self, description }),
            Err(error) => Err(NotHandedOver {
                error: error.during("hand the channel over"),
                channel: Box::new(self),
            }),
        }
    }

    fn describe(&self) -> Result<Vec<u8>> {
        self.link.generation.check()?;
        let link = self.link.describe()?;
        // SAFETY: describing posts nothing: the link has rung for all that it posted.
        let description = unsafe { self.link.with_queues(|qp, cq| with_queues(link, qp, cq)) };
        description.ok_or_else(|| {
            let reason =
                "that takes the mlx5 or the rxe provider, and a completion queue of its own";
            Error::new(ErrorKind::Unsupported, reason)
        })
    }
}

fn with_queues(link: LinkDescription, qp: &mut AnyQp, cq: &AnyCq) -> Option<Vec<u8>> {
    fn bytes(link: LinkDescription, queues: impl Queues) -> Vec<u8> {
        Description::new(link, queues).as_bytes().to_vec()
    }
    match (qp, cq) {
        #[cfg(mlx5)]
        (AnyQp::Mlx5(qp), AnyCq::Mlx5(cq)) => Some(bytes(link, immring_mlx5::Queues::of(qp, cq))),
        (qp, AnyCq::Boxed(cq)) => {
            let cq: &<Rxe as Driver>::Cq = (&**cq as &dyn Any).downcast_ref()?;
            Some(bytes(link, immring_rxe::Queues::of(as_rxe(qp)?, cq)))
        }
        _ => None,
    }
}

fn as_rxe(qp: &mut AnyQp) -> Option<&mut <Rxe as Driver>::Qp> {
    (qp.device()? as &mut dyn Any).downcast_mut()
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
    #[cfg_attr(not(mlx5), expect(unused_variables))]
    pub unsafe fn ring_doorbell(&self, register: *mut u64, word: u64) -> io::Result<()> {
        self.channel.link.generation.check().map_err(Error::from)?;
        let ring = |qp: &mut AnyQp, _: &mut AnyCq| {
            #[cfg(mlx5)]
            if let AnyQp::Mlx5(qp) = qp {
                let register =
                    std::ptr::NonNull::new(register).ok_or(io::ErrorKind::InvalidInput)?;
                // SAFETY: the caller gives this queue pair's register.
                unsafe { immring_mlx5::Platform::write_doorbell(qp.platform(), register, word) };
                return Ok(());
            }
            let qp = as_rxe(qp).ok_or(io::ErrorKind::Unsupported)?;
            qp.doorbell().ring().map_err(io::Error::from_raw_os_error)
        };
        // SAFETY: a doorbell leaves the queues as the link knows them.
        unsafe { self.channel.link.with_queues(ring) }
    }

    /// Whether the peer has disconnected. The queues may show nothing of that, so ask now and
    /// then, and tell the code that took over. It does not block.
    pub fn is_disconnected(&self) -> bool {
        let Channel { link, peer, events, .. } = &self.channel;
        !link.generation.is_current() || peer.borrow_mut().is_gone(events)
    }
}

impl fmt::Debug for Handover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handover").field(&self.channel).finish()
    }
}
