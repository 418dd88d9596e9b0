//! From a description's bytes to a link.

use immring_core::handover::{Description, Invalid, Queues};
use immring_mlx5::{Mlx5Link, Platform as _};

use crate::platform::Hooks;
#[cfg(feature = "rxe")]
use crate::platform::rxe;
use crate::status::Status;

/// A link that has not been used, with its own view of its completion queue.
pub(crate) enum Fresh {
    Mlx5(Mlx5Link<Hooks>),
    #[cfg(feature = "rxe")]
    Rxe(immring_core::Link<rxe::Qp, rxe::Cq>),
}

impl Fresh {
    /// # Safety
    ///
    /// As for the provider's `attach`.
    pub(crate) unsafe fn attach(description: &[u8], hooks: Hooks) -> Result<Self, Status> {
        // SAFETY: the caller's promise.
        unsafe {
            match read(description, hooks) {
                Ok(description) => attach_mlx5(description, hooks),
                #[cfg(feature = "rxe")]
                Err(Invalid::Provider) => attach_rxe(read(description, hooks)?, hooks),
                Err(invalid) => Err(invalid.into()),
            }
        }
    }
}

fn read<Q: Queues>(bytes: &[u8], hooks: Hooks) -> Result<Description<Q>, Invalid> {
    let mut description = Description::from_bytes(bytes)?;
    description.translate(|area, address, len| hooks.locate(area, address, len))?;
    Ok(description)
}

/// # Safety
///
/// As for [`immring_mlx5::attach`].
unsafe fn attach_mlx5(
    mut description: Description<immring_mlx5::Queues>,
    hooks: Hooks,
) -> Result<Fresh, Status> {
    if !hooks.suit_mlx5() {
        return Err(Status::ImmringMissingCallback);
    }
    // BlueFlame would write the register behind the callback's back.
    if hooks.has_doorbell() && hooks.index_doorbell().is_none() {
        description.validate()?;
        description.queues.qp.blueflame_bytes = 0;
        description.queues.qp.blueflame_offset = 0;
    }
    // SAFETY: the caller's promise.
    Ok(Fresh::Mlx5(unsafe { immring_mlx5::attach(&description, hooks) }?))
}

/// # Safety
///
/// As for [`immring_rxe::attach`].
#[cfg(feature = "rxe")]
unsafe fn attach_rxe(
    description: Description<immring_rxe::Queues>,
    hooks: Hooks,
) -> Result<Fresh, Status> {
    if !hooks.has_doorbell() {
        return Err(Status::ImmringMissingCallback);
    }
    let doorbell = rxe::Doorbell { hooks, queue_pair: description.link.queue };
    // SAFETY: the caller's promise.
    Ok(Fresh::Rxe(unsafe { immring_rxe::attach(&description, doorbell, hooks) }?))
}
