//! A completion queue that many channels share.

use core::ffi::c_void;
use core::ptr::{self, NonNull};

use immring_core::demux::{self, Member, Ready, SharedQueue};
use immring_core::provider::{Completion, CompletionQueue, Fault, Imm};
use immring_mlx5::Mlx5CompletionQueue;

use crate::arguments::{Housed, array, bytes, output, vacant};
use crate::attach::Fresh;
use crate::channel::{AnyLink, Channel};
#[cfg(feature = "rxe")]
use crate::platform::rxe;
use crate::platform::{Hooks, Platform};
use crate::status::Status;

/// Room for a completion queue that channels share. Zero it before use. Once it is attached, leave
/// it as and where it is until its channels are detached. Only one call at a time may use it or any
/// of them.
#[repr(C)]
pub struct Queue {
    /// For the library alone.
    pub opaque: [u64; 32],
}

/// Room for one channel's share of an `immring_queue`.
#[repr(C)]
pub struct Inbox {
    /// For the library alone.
    pub opaque: [u64; 8],
}

/// Room for one completion that awaits its channel.
#[repr(C)]
pub struct Entry {
    /// For the library alone.
    pub opaque: [u64; 2],
}

enum AnyQueue {
    Mlx5(SharedQueue<'static, Mlx5CompletionQueue<Hooks>>),
    #[cfg(feature = "rxe")]
    Rxe(SharedQueue<'static, rxe::Cq>),
}

macro_rules! on_queue {
    ($any:expr, $queue:ident => $call:expr) => {
        match $any {
            AnyQueue::Mlx5($queue) => $call,
            #[cfg(feature = "rxe")]
            AnyQueue::Rxe($queue) => $call,
        }
    };
}

/// Takes over the completion queue that a description names, for the channels that were handed over
/// together with it. The description may be any one of theirs, and is still to be attached.
///
/// It needs an inbox for each channel, and an entry for each of their receives and send-queue slots.
/// Those, and `platform`, stay in use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_queue_attach(
    queue: *mut Queue,
    description: *const c_void,
    len: usize,
    platform: *const Platform,
    inboxes: *mut Inbox,
    inbox_count: usize,
    entries: *mut Entry,
    entry_count: usize,
) -> Status {
    // SAFETY: the caller's pointers are null or valid, and what they lead to outlives the queue.
    Status::of(|| unsafe {
        let home = vacant(queue)?;
        let (inboxes, entries) = (array(inboxes, inbox_count)?, array(entries, entry_count)?);
        let link = Fresh::attach(bytes(description, len)?, Hooks::check(platform)?)?;
        let (inboxes, entries) =
            (fill(inboxes, demux::Inbox::EMPTY), fill(entries, demux::Entry::EMPTY));
        let queue = match link {
            Fresh::Mlx5(link) => {
                let (_, _, cq) = link.hand_over().map_err(|(_, error)| error)?;
                AnyQueue::Mlx5(SharedQueue::new(cq, inboxes, entries))
            }
            #[cfg(feature = "rxe")]
            Fresh::Rxe(link) => {
                let (_, _, cq) = link.hand_over().map_err(|(_, error)| error)?;
                AnyQueue::Rxe(SharedQueue::new(cq, inboxes, entries))
            }
        };
        Housed::put(home, queue);
        Ok(())
    })
}

/// Like `immring_attach`, for a channel that reports to `queue`. Attach all of those before the
/// first `immring_queue_next`, which gives the completions of the others up as strays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_attach_shared(
    channel: *mut Channel,
    description: *const c_void,
    len: usize,
    platform: *const Platform,
    queue: *mut Queue,
) -> Status {
    // SAFETY: the caller's pointers are null or valid, and the queue and the platform outlive the
    // channel. The wrapper passes every completion on.
    Status::of(|| unsafe {
        let (home, queue, tag) = (vacant(channel)?, open(queue)?, channel.expose_provenance());
        let link = match (Fresh::attach(bytes(description, len)?, Hooks::check(platform)?)?, queue)
        {
            (Fresh::Mlx5(link), AnyQueue::Mlx5(queue)) => {
                AnyLink::Mlx5(queue.adopt(link, tag)?.map_completions(Completions::Shared))
            }
            #[cfg(feature = "rxe")]
            (Fresh::Rxe(link), AnyQueue::Rxe(queue)) => {
                AnyLink::Rxe(queue.adopt(link, tag)?.map_completions(Completions::Shared))
            }
            #[cfg(feature = "rxe")]
            _ => return Err(Status::ImmringOtherQueue),
        };
        Channel::put(home, link);
        Ok(())
    })
}

/// Stores the channel that has had news for longest. Use it until its calls give `IMMRING_AGAIN`:
/// it is not reported again for what was left undone.
///
/// `IMMRING_AGAIN` means that none has news. `IMMRING_STRAY` reports a completion of no attached
/// channel, and the queue goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_queue_next(
    queue: *mut Queue,
    channel: *mut *mut Channel,
) -> Status {
    Status::of(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (queue, channel) = unsafe { (open(queue)?, output(channel)?) };
        match on_queue!(queue, queue => queue.next_ready()).ok_or(Status::ImmringAgain)? {
            Ready::Link(tag) => *channel = ptr::with_exposed_provenance_mut(tag),
            Ready::Stray(_) => return Err(Status::ImmringStray),
        }
        Ok(())
    })
}

/// Asks for one wake-up, at the next completion of any channel. Sleep only once
/// `immring_queue_next` has then given `IMMRING_AGAIN`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_queue_arm(queue: *mut Queue) -> Status {
    // SAFETY: the caller's pointer is null or valid.
    Status::of(|| Ok(on_queue!(unsafe { open(queue)? }, queue => queue.arm())?))
}

/// Counts a wake-up, as `immring_event_received` does for a channel that shares nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_queue_event_received(queue: *mut Queue) -> Status {
    // SAFETY: the caller's pointer is null or valid.
    Status::of(|| unsafe { open(queue) }.map(|it| on_queue!(it, queue => queue.event_received())))
}

/// # Safety
///
/// `home` is null, or initialised storage that no other call is using.
unsafe fn open(home: *mut Queue) -> Result<&'static AnyQueue, Status> {
    // SAFETY: the caller's promise.
    Ok(unsafe { Housed::<AnyQueue>::get(home)?.as_ref() })
}

/// # Safety
///
/// The storage is writable, and nothing else uses it from now on.
unsafe fn fill<S, T: Copy>(storage: NonNull<[S]>, empty: T) -> &'static mut [T] {
    const { assert!(size_of::<T>() <= size_of::<S>() && align_of::<T>() <= align_of::<S>()) };
    let start = if storage.is_empty() { NonNull::dangling() } else { storage.cast::<T>() };
    // SAFETY: the caller's promise, and as many of them fit.
    unsafe {
        (0..storage.len()).for_each(|index| start.add(index).write(empty));
        NonNull::slice_from_raw_parts(start, storage.len()).as_mut()
    }
}

/// One type for both cases, so that a link's code is there once.
pub(crate) enum Completions<C: 'static> {
    Own(C),
    Shared(Member<'static, C>),
}

macro_rules! forward {
    ($(fn $method:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[inline]
        fn $method(&mut self $(, $argument: $type)*) $(-> $result)? {
            match self {
                Self::Own(queue) => queue.$method($($argument),*),
                Self::Shared(member) => member.$method($($argument),*),
            }
        }
    )*};
}

// SAFETY: every call goes to one completion queue.
unsafe impl<C: CompletionQueue> CompletionQueue for Completions<C> {
    forward! {
        fn poll() -> Option<Completion>;
        fn poll_immediate(queue: u32) -> Option<Imm>;
        fn is_empty() -> bool;
        fn arm() -> Result<(), Fault>;
        fn event_received();
    }
}
