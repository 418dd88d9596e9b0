//! Choosing the code that drives a device, and creating queues with it.

#![forbid(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use immring_core::Params;
use immring_verbs::{Context, Device, Driver, DriverKind, Plain, ProtectionDomain, QueueSizes};

use super::{AnyCq, AnyQp};
use crate::os::Bell;
use crate::{Error, ErrorKind, Result};

/// The code that drives a device.
#[derive(Clone, Copy)]
pub struct Provider(Option<Factory>);

impl Provider {
    /// The direct provider for mlx5, rxe or siw, and [`VERBS`](Self::VERBS) for any other device.
    pub const AUTO: Self = Self(None);

    /// Plain libibverbs, which works on any device and talks to the direct providers.
    pub const VERBS: Self = Self::of::<Plain>();

    /// A provider from another crate. Those implement the `Driver` trait of `immring-verbs`.
    pub const fn of<D: Driver>() -> Self {
        Self(Some(Factory {
            name: D::NAME,
            create_cq: |context, entries| {
                Ok(AnyCq::Boxed(Box::new(D::create_cq(context, entries)?)))
            },
            create_qp: |domain, cq, sizes| {
                Ok(AnyQp::Boxed(Box::new(create_qp::<D>(domain, cq, sizes)?)))
            },
        }))
    }

    /// The name of the provider that the device called `device` would get.
    pub fn name_for(self, device: &str) -> Result<&'static str> {
        Ok(self.factory(Context::open(device)?.device()).name)
    }

    pub(crate) fn factory(self, device: &Device) -> Factory {
        self.0.unwrap_or_else(|| {
            let direct = match device.kind {
                #[cfg(mlx5)]
                DriverKind::Mlx5 => MLX5,
                DriverKind::Rxe => Self::of::<immring_rxe::Rxe>(),
                DriverKind::Siw => Self::of::<immring_siw::Siw>(),
                _ => Self::VERBS,
            };
            direct.factory(device)
        })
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
        create_cq: |context, entries| Ok(AnyCq::Mlx5(Mlx5::create_cq(context, entries)?)),
        create_qp: |domain, cq, sizes| Ok(AnyQp::Mlx5(create_qp::<Mlx5>(domain, cq, sizes)?)),
    }))
};

/// A [`Driver`], with its types erased.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Factory {
    pub(crate) name: &'static str,
    pub(crate) create_cq: fn(&Arc<Context>, u32) -> Result<AnyCq>,
    create_qp: fn(&Arc<ProtectionDomain>, &mut AnyCq, QueueSizes) -> Result<AnyQp>,
}

impl Factory {
    pub(crate) fn create_qp(
        &self,
        domain: &Arc<ProtectionDomain>,
        cq: &mut AnyCq,
        params: &Params,
    ) -> Result<AnyQp> {
        (self.create_qp)(
            domain,
            cq,
            QueueSizes::new(params.send_depth, params.receives, params.max_inline),
        )
    }
}

fn create_qp<D: Driver>(
    domain: &Arc<ProtectionDomain>,
    cq: &mut AnyCq,
    sizes: QueueSizes,
) -> Result<D::Qp> {
    let cq = cq.downcast().ok_or_else(|| {
        Error::new(ErrorKind::Unsupported, "the completion queue is another provider's")
    })?;
    Ok(D::create_qp(domain, cq, sizes)?)
}

/// Where a new channel's completions go.
pub(crate) trait QueueSource {
    /// Creates a queue pair, and a completion queue with room for all its work. If that has no
    /// descriptor, it rings `bell` during the handshake instead.
    fn open(
        &mut self,
        factory: &Factory,
        domain: &Arc<ProtectionDomain>,
        params: &Params,
        bell: &Arc<Bell>,
    ) -> Result<(AnyQp, AnyCq)>;
}

/// Gives each channel a completion queue to itself.
pub(crate) struct OwnQueue;

impl QueueSource for OwnQueue {
    fn open(
        &mut self,
        factory: &Factory,
        domain: &Arc<ProtectionDomain>,
        params: &Params,
        _: &Arc<Bell>,
    ) -> Result<(AnyQp, AnyCq)> {
        let mut cq = (factory.create_cq)(domain.context(), params.completions())?;
        Ok((factory.create_qp(domain, &mut cq, params)?, cq))
    }
}
