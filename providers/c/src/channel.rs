//! A link in the caller's storage.

use core::cell::Cell;
use core::ptr::NonNull;

use immring_core::{Link, Message, Slot};
use immring_mlx5::{Mlx5CompletionQueue, Mlx5QueuePair};

use crate::arguments::{Housed, vacate};
use crate::attach::Fresh;
use crate::platform::Hooks;
#[cfg(feature = "rxe")]
use crate::platform::rxe;
use crate::queue::Completions;
use crate::status::Status;
use crate::transfer::Moved;

/// Room for one channel. Zero it before use, and do not move it once it is attached.
#[repr(C)]
pub struct Channel {
    /// For the library alone.
    pub opaque: [u64; 80],
}

pub(crate) struct Attached {
    // These two borrow `link`, so they are dropped first.
    pub(crate) slot: Cell<Option<Slot<'static>>>,
    pub(crate) message: Cell<Option<Message<'static>>>,
    pub(crate) link: AnyLink,
}

#[allow(clippy::large_enum_variant, reason = "there is no allocator to box a link with")]
pub(crate) enum AnyLink {
    Mlx5(Link<Mlx5QueuePair<Hooks>, Completions<Mlx5CompletionQueue<Hooks>>>),
    #[cfg(feature = "rxe")]
    Rxe(Link<rxe::Qp, Completions<rxe::Cq>>),
    Transferring(Moved),
}

macro_rules! on_link {
    ($channel:expr, $link:ident => $call:expr) => {
        match &$channel.link {
            $crate::channel::AnyLink::Mlx5($link) => $call,
            #[cfg(feature = "rxe")]
            $crate::channel::AnyLink::Rxe($link) => $call,
            $crate::channel::AnyLink::Transferring($link) => $call,
        }
    };
}
pub(crate) use on_link;

impl From<Fresh> for AnyLink {
    fn from(link: Fresh) -> Self {
        // SAFETY: the wrapper passes every completion on.
        unsafe {
            match link {
                Fresh::Mlx5(link) => Self::Mlx5(link.map_completions(Completions::Own)),
                #[cfg(feature = "rxe")]
                Fresh::Rxe(link) => Self::Rxe(link.map_completions(Completions::Own)),
            }
        }
    }
}

impl Channel {
    /// # Safety
    ///
    /// `home` is writable, and no other call is using it.
    pub(crate) unsafe fn put(home: NonNull<Self>, link: AnyLink) {
        // SAFETY: the caller's promise.
        unsafe { Housed::put(home, Attached { slot: None.into(), message: None.into(), link }) };
    }

    /// # Safety
    ///
    /// `home` is null, or initialised storage that no other call is using.
    pub(crate) unsafe fn open(home: *mut Self) -> Result<&'static Attached, Status> {
        // SAFETY: the caller's promise.
        Ok(unsafe { Housed::<Attached>::get(home)?.as_ref() })
    }

    /// Ends the reservation and the message, and leaves the storage vacant.
    ///
    /// # Safety
    ///
    /// As for [`open`](Self::open).
    pub(crate) unsafe fn take(home: *mut Self) -> Result<AnyLink, Status> {
        // SAFETY: the caller's promise. Nothing borrows the link when it moves.
        unsafe {
            let attached = Self::open(home)?;
            attached.slot.set(None);
            attached.message.set(None);
            let link = (&raw const attached.link).read();
            vacate(home);
            Ok(link)
        }
    }
}
