//! The providers whose queues other code can take over.

use std::io;

use immring_core::handover::{Description, LinkDescription, Queues};
use immring_core::provider::{CompletionQueue, Fault};
use immring_rxe::{Doorbell, Rxe};
use immring_verbs::{DeviceCq, Driver};

use crate::Result;
use crate::transport::{AnyCq, AnyQp};

#[cfg(mlx5)]
type Mlx5Qp = <immring_mlx5::Mlx5 as Driver>::Qp;
#[cfg(mlx5)]
type Mlx5Cq = <immring_mlx5::Mlx5 as Driver>::Cq;
type RxeQp = <Rxe as Driver>::Qp;
type RxeCq = <Rxe as Driver>::Cq;

impl AnyCq {
    /// Reads and counts the events of a queue that can be handed over.
    pub(crate) fn take_events(&mut self) -> Result<u32> {
        #[cfg(mlx5)]
        if let Some(cq) = self.downcast_mut::<Mlx5Cq>() {
            return Ok(cq.take_events()?);
        }
        Ok(self.downcast_mut::<RxeCq>().map_or(Ok(0), RxeCq::take_events)?)
    }

    /// mlx5 is armed with an index, which only the code that polls knows.
    pub(crate) fn arm_for_other_code(&mut self) -> io::Result<()> {
        match self.downcast_mut::<RxeCq>().ok_or(io::ErrorKind::Unsupported)?.arm() {
            Err(Fault::Arm(errno)) => Err(io::Error::from_raw_os_error(errno)),
            armed => armed.map_err(io::Error::other),
        }
    }
}

impl AnyQp {
    pub(crate) fn can_be_handed_over(&mut self) -> bool {
        #[cfg(mlx5)]
        if self.downcast_mut::<Mlx5Qp>().is_some() {
            return true;
        }
        self.downcast_mut::<RxeQp>().is_some()
    }

    /// The bytes of a description, if the provider has one and `cq` is the device's own.
    pub(crate) fn describe(&mut self, cq: &mut AnyCq, link: LinkDescription) -> Option<Vec<u8>> {
        fn bytes(link: LinkDescription, queues: impl Queues) -> Vec<u8> {
            Description::new(link, queues).as_bytes().to_vec()
        }
        #[cfg(mlx5)]
        if let Some(qp) = self.downcast_mut::<Mlx5Qp>() {
            let cq: &mut Mlx5Cq = cq.downcast_mut()?;
            return Some(bytes(link, immring_mlx5::Queues::of(qp, cq)));
        }
        let cq: &mut RxeCq = cq.downcast_mut()?;
        Some(bytes(link, immring_rxe::Queues::of(self.downcast_mut::<RxeQp>()?, cq)))
    }

    /// # Safety
    ///
    /// As for [`Handover::ring_doorbell`](crate::Handover::ring_doorbell).
    #[cfg_attr(not(mlx5), expect(unused_variables))]
    pub(crate) unsafe fn ring_doorbell(&mut self, register: *mut u64, word: u64) -> io::Result<()> {
        #[cfg(mlx5)]
        if let Some(qp) = self.downcast_mut::<Mlx5Qp>() {
            let register = std::ptr::NonNull::new(register).ok_or(io::ErrorKind::InvalidInput)?;
            // SAFETY: the caller gives this queue pair's register.
            unsafe { immring_mlx5::Platform::write_doorbell(qp.platform(), register, word) };
            return Ok(());
        }
        let qp = self.downcast_mut::<RxeQp>().ok_or(io::ErrorKind::Unsupported)?;
        qp.doorbell().ring().map_err(io::Error::from_raw_os_error)
    }
}
