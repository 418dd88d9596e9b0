//! A link in the caller's storage.

use core::cell::Cell;

use immring_core::handover::{Description, Invalid, Queues};
use immring_core::{Message, Slot};
use immring_mlx5::Mlx5Link;

use crate::platform::{Hooks, Platform};
use crate::status::Status;

/// Room for one channel. Zero it before use, and do not move it once it is attached.
#[repr(C)]
pub struct Channel {
    /// For the library alone.
    pub opaque: [u64; 80],
}

pub(crate) struct Attached {
    /// Its own address, which zeroed or moved storage does not have.
    home: *mut Channel,
    pub(crate) link: AnyLink,
    // These two borrow `link`.
    pub(crate) slot: Cell<Option<Slot<'static>>>,
    pub(crate) message: Cell<Option<Message<'static>>>,
}

const _: () = assert!(size_of::<Attached>() <= size_of::<Channel>());
const _: () = assert!(align_of::<Attached>() <= align_of::<Channel>());

pub(crate) enum AnyLink {
    Mlx5(Mlx5Link<Hooks>),
    #[cfg(feature = "rxe")]
    Rxe(immring_core::Link<immring_rxe::QueuePair<Hooks>, immring_rxe::CompletionQueue<Hooks>>),
}

macro_rules! on_link {
    ($channel:expr, $link:ident => $call:expr) => {
        match &$channel.link {
            $crate::channel::AnyLink::Mlx5($link) => $call,
            #[cfg(feature = "rxe")]
            $crate::channel::AnyLink::Rxe($link) => $call,
        }
    };
}
pub(crate) use on_link;

impl Channel {
    /// # Safety
    ///
    /// `home` is null or writable, and the provider's `attach` has its conditions met.
    pub(crate) unsafe fn attach(
        home: *mut Self,
        description: &[u8],
        platform: &'static Platform,
    ) -> Result<(), Status> {
        if home.is_null() || !home.is_aligned() {
            return Err(Status::ImmringBadArgument);
        }
        // SAFETY: the caller's promises. `Attached` fits the storage.
        unsafe {
            let link = match read(description, platform) {
                Ok(description) => attach_mlx5(description, platform)?,
                #[cfg(feature = "rxe")]
                Err(Invalid::Provider) => attach_rxe(read(description, platform)?, platform)?,
                Err(invalid) => return Err(invalid.into()),
            };
            let (slot, message) = (Cell::new(None), Cell::new(None));
            home.cast::<Attached>().write(Attached { home, link, slot, message });
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `home` is null, or initialised storage that no other call is using.
    pub(crate) unsafe fn open(home: *mut Self) -> Result<&'static Attached, Status> {
        if home.is_null() || !home.is_aligned() {
            return Err(Status::ImmringBadArgument);
        }
        let attached = home.cast::<Attached>();
        // SAFETY: only `attach` stores that address there, and it stores the rest as well.
        unsafe {
            if (*attached).home == home { Ok(&*attached) } else { Err(Status::ImmringNotAttached) }
        }
    }
}

fn read<Q: Queues>(bytes: &[u8], platform: &Platform) -> Result<Description<Q>, Invalid> {
    let mut description = Description::from_bytes(bytes)?;
    description.translate(|_, address, len| platform.locate(address, len))?;
    description.validate().map(|()| description)
}

/// # Safety
///
/// As for [`immring_mlx5::attach`].
unsafe fn attach_mlx5(
    mut description: Description<immring_mlx5::Queues>,
    platform: &'static Platform,
) -> Result<AnyLink, Status> {
    if !platform.has_barriers() {
        return Err(Status::ImmringMissingCallback);
    }
    // BlueFlame would write the register behind the callback's back.
    if platform.doorbell.is_some() {
        description.queues.qp.blueflame_bytes = 0;
        description.queues.qp.blueflame_offset = 0;
    }
    // SAFETY: the caller's promise.
    Ok(AnyLink::Mlx5(unsafe { immring_mlx5::attach(&description, Hooks(platform)) }?))
}

/// # Safety
///
/// As for [`immring_rxe::attach`].
#[cfg(feature = "rxe")]
unsafe fn attach_rxe(
    description: Description<immring_rxe::Queues>,
    platform: &'static Platform,
) -> Result<AnyLink, Status> {
    if platform.doorbell.is_none() {
        return Err(Status::ImmringMissingCallback);
    }
    let hooks = Hooks(platform);
    // SAFETY: the caller's promise.
    Ok(AnyLink::Rxe(unsafe { immring_rxe::attach(&description, hooks, hooks) }?))
}
