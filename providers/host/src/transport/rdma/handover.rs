//! The providers whose queues other code can take over.

use std::io;

use immring_core::handover::{Description, LinkDescription, Queues};
use immring_rxe::{Doorbell, Rxe};
use immring_verbs::Driver;

use crate::transport::{AnyCq, AnyQp};

#[cfg(mlx5)]
type Mlx5Qp = <immring_mlx5::Mlx5 as Driver>::Qp;
type RxeQp = <Rxe as Driver>::Qp;

impl AnyQp {
    /// The bytes of a description, if the provider has one and `cq` is the device's own.
    pub(crate) fn describe(&mut self, cq: &mut AnyCq, link: LinkDescription) -> Option<Vec<u8>> {
        fn bytes(link: LinkDescription, queues: impl Queues) -> Vec<u8> {
            Description::new(link, queues).as_bytes().to_vec()
        }
        #[cfg(mlx5)]
        if let Some(qp) = self.downcast_mut::<Mlx5Qp>() {
            let cq: &mut <immring_mlx5::Mlx5 as Driver>::Cq = cq.downcast_mut()?;
            return Some(bytes(link, immring_mlx5::Queues::of(qp, cq)));
        }
        let cq: &mut <Rxe as Driver>::Cq = cq.downcast_mut()?;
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
