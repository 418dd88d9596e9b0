//! Choosing the code that drives a device, and creating queues with it.

#![forbid(unsafe_code)]

use std::fmt;
use std::sync::{Arc, Once};

use immring_verbs::{
    Context, Device, Driver, DriverKind, Plain, ProtectionDomain, QpMaker, QueueSizes,
};

use crate::transport::AnyCq;
use crate::transport::queues::{Cq, Qp};
use crate::{Error, ErrorKind, Result};

/// The code that drives an RDMA device.
#[derive(Clone, Copy)]
pub struct Provider(Option<Factory>);

impl Provider {
    /// The direct provider for mlx5, rxe or siw, and [`VERBS`](Self::VERBS) for any other device.
    /// It is that too, with a warning, where the direct one [refuses](Self::check_direct).
    pub const AUTO: Self = Self(None);

    /// Plain libibverbs, which works on any device and talks to the direct providers.
    pub const VERBS: Self = Self::of::<Plain>();

    /// A provider from another crate. Those implement the `Driver` trait of `immring-verbs`.
    pub const fn of<D: Driver>() -> Self {
        Self(Some(Factory {
            name: D::NAME,
            check: D::check,
            create_cq: |context, entries| Ok(Cq::Rdma(Box::new(D::create_cq(context, entries)?))),
            create_qp: |domain, cq, sizes| {
                Ok(Qp::Rdma(Box::new(create_qp::<D>(domain, cq, sizes)?)))
            },
            qp_maker: |cq| qp_maker::<D>(cq, |qp| Qp::Rdma(Box::new(qp))),
        }))
    }

    /// The name of the provider that the device called `device` would get.
    ///
    /// # Errors
    ///
    /// If the device cannot be opened.
    pub fn name_for(self, device: &str) -> Result<&'static str> {
        Ok(self.factory(Context::open(device)?.device()).name)
    }

    /// Checks that [`AUTO`](Self::AUTO) need not pass over a direct provider for the device called
    /// `device`.
    ///
    /// # Errors
    ///
    /// Why that provider refuses: an unknown version of the driver, for instance, or no `/sys` to
    /// read it from. Also if the device cannot be opened.
    pub fn check_direct(device: &str) -> Result<()> {
        let context = Context::open(device)?;
        Ok((Self::direct(context.device()).check)(context.device())?)
    }

    pub(super) fn factory(self, device: &Device) -> Factory {
        static WARNING: Once = Once::new();
        self.0.unwrap_or_else(|| {
            let direct = Self::direct(device);
            let Err(error) = (direct.check)(device) else { return direct };
            WARNING.call_once(|| tracing::warn!(%error, "falling back to the verbs provider"));
            Self::VERBS.factory(device)
        })
    }

    fn direct(device: &Device) -> Factory {
        let provider = match device.kind {
            #[cfg(mlx5)]
            DriverKind::Mlx5 => MLX5,
            DriverKind::Rxe => Self::of::<immring_rxe::Rxe>(),
            DriverKind::Siw => Self::of::<immring_siw::Siw>(),
            _ => Self::VERBS,
        };
        provider.factory(device)
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.map_or("auto", |factory| factory.name))
    }
}

#[cfg(mlx5)]
const MLX5: Provider = {
    use immring_mlx5::Mlx5;
    Provider(Some(Factory {
        name: Mlx5::NAME,
        check: Mlx5::check,
        create_cq: |context, entries| Ok(Cq::Mlx5(Mlx5::create_cq(context, entries)?)),
        create_qp: |domain, cq, sizes| Ok(Qp::Mlx5(create_qp::<Mlx5>(domain, cq, sizes)?)),
        qp_maker: |cq| qp_maker::<Mlx5>(cq, Qp::Mlx5),
    }))
};

/// A [`Driver`], with its types erased.
#[derive(Clone, Copy, Debug)]
pub(super) struct Factory {
    pub(super) name: &'static str,
    check: fn(&Device) -> immring_verbs::Result<()>,
    pub(super) create_cq: fn(&Arc<Context>, u32) -> Result<Cq>,
    pub(super) create_qp: fn(&Arc<ProtectionDomain>, &mut AnyCq, QueueSizes) -> Result<Qp>,
    pub(super) qp_maker: fn(&mut AnyCq) -> Option<QpMaker<Qp>>,
}

fn qp_maker<D: Driver>(cq: &mut AnyCq, erase: fn(D::Qp) -> Qp) -> Option<QpMaker<Qp>> {
    Some(erased(D::qp_maker(cq.downcast_mut()?)?, erase))
}

fn erased<Q: 'static>(make: QpMaker<Q>, erase: fn(Q) -> Qp) -> QpMaker<Qp> {
    Box::new(move |domain, sizes| make(domain, sizes).map(erase))
}

fn create_qp<D: Driver>(
    domain: &Arc<ProtectionDomain>,
    cq: &mut AnyCq,
    sizes: QueueSizes,
) -> Result<D::Qp> {
    let cq = cq.downcast_mut().ok_or_else(|| {
        Error::new(ErrorKind::Unsupported, "the completion queue is another provider's")
    })?;
    Ok(D::create_qp(domain, cq, sizes)?)
}
