//! Transfers. A channel that has them moves to larger storage and is called through a table, so a
//! program that enables none links none of their code.

use core::ffi::{c_uint, c_void};
use core::ops::Deref;
use core::ptr::NonNull;

use immring_core::provider::{self, Access, Atomic, CompletionQueue, Direction, QueuePair, Remote};
use immring_core::transfer::{self, Token as Grant};
use immring_core::{Error, Link, Message, Slot};

use crate::arguments::{Housed, array, bytes, output, pointer, sized, vacant, vacate};
use crate::channel::{AnyLink, Channel, on_link};
use crate::status::Status;

/// Room for one channel's transfers. Zero it before use, and leave it as and where it is until the
/// channel is detached.
#[repr(C)]
pub struct Transfers {
    /// For the library alone.
    pub opaque: [u64; 512],
}

/// Names memory that one end has opened to its peer. These bytes travel in a message.
#[repr(C)]
#[derive(Default)]
pub struct Token {
    /// As `Token::to_bytes` gives them in Rust.
    pub bytes: [u8; 24],
}

/// What a peer may do to a grant. They can be added up.
#[repr(C)]
pub enum Right {
    /// WRITE to it.
    ImmringMayWrite = 2,
    /// READ from it.
    ImmringMayRead = 4,
    /// Apply atomics to it.
    ImmringMayApplyAtomics = 8,
}

/// What a transfer does to the peer's memory.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Operation {
    /// Copies local bytes to it.
    ImmringWrite = 1,
    /// Copies it to local bytes.
    ImmringRead = 2,
    /// Adds `operand` to a word, and copies its earlier value to 8 local bytes.
    ImmringFetchAdd = 3,
    /// The same, but replaces the word with `operand` if it is `expected`.
    ImmringCompareSwap = 4,
}

/// One operation between local registered memory and a range of a grant.
#[repr(C)]
pub struct Transfer {
    /// `sizeof(immring_transfer)`, so that later releases can add members.
    pub size: usize,
    /// An `immring_operation`.
    pub operation: c_uint,
    /// The local registration's key.
    pub local_key: u32,
    /// The first local byte, as the device addresses it.
    pub local_address: u64,
    /// How many bytes. For an atomic, 8.
    pub len: u64,
    /// The peer's grant.
    pub token: Token,
    /// Where in the grant the range starts.
    pub offset: u64,
    /// For an atomic.
    pub operand: u64,
    /// For `IMMRING_COMPARE_SWAP`.
    pub expected: u64,
}

/// One piece of a paged transfer.
#[repr(C)]
pub struct Page {
    /// The first local byte, as the device addresses it.
    pub local_address: u64,
    /// Where in the grant it starts.
    pub offset: u64,
    /// The local registration's key.
    pub local_key: u32,
    /// The length in bytes.
    pub len: u32,
}

const _: () = assert!(size_of::<Page>() == size_of::<provider::Page>());

/// Lets a channel carry transfers, with at most `window` bytes under way, or with zero 4 MiB. It
/// releases the last message, and needs the platform's `stop`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_enable_transfers(
    channel: *mut Channel,
    room: *mut Transfers,
    window: u64,
) -> Status {
    // SAFETY: the caller's pointers are null or valid, and `room` outlives the channel.
    Status::of(|| unsafe {
        let (attached, room) = (Channel::open(channel)?, vacant(room)?);
        match &attached.link {
            AnyLink::Transferring(_) => return Err(Status::ImmringInUse),
            AnyLink::Mlx5(link) => link.with_queues(|qp, _| qp.platform().require_stop())?,
            #[cfg(feature = "rxe")]
            AnyLink::Rxe(link) => link.with_queues(|qp, _| qp.doorbell().hooks.require_stop())?,
        }
        if let Some(slot) = attached.slot.take() {
            attached.slot.set(Some(slot));
            return Err(Status::ImmringReserved);
        }
        let window = if window == 0 { transfer::Transfers::DEFAULT_WINDOW } else { window };
        let moved = match Channel::take(channel)? {
            AnyLink::Mlx5(link) => Moved::new(link, window, room),
            #[cfg(feature = "rxe")]
            AnyLink::Rxe(link) => Moved::new(link, window, room),
            AnyLink::Transferring(moved) => moved,
        };
        Channel::put(pointer(channel)?, AnyLink::Transferring(moved));
        Ok(())
    })
}

/// Stores the token of `len` bytes that the host has registered, at the device's `address` and with
/// the remote `key`. `rights` is a sum of `immring_right`s.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_make_token(
    token: *mut Token,
    address: u64,
    key: u32,
    len: u64,
    rights: c_uint,
) -> Status {
    Status::of(|| {
        let rights = u8::try_from(rights).ok().and_then(Access::from_bits);
        let rights = rights.filter(|it| !it.contains(Access::LOCAL_WRITE));
        let (rights, _) = rights.zip(address.checked_add(len)).ok_or(Status::ImmringBadArgument)?;
        // SAFETY: the caller's pointer is null or valid.
        let token = unsafe { output(token)? };
        token.bytes = Grant::new(Remote { addr: address, key }, len, rights).to_bytes();
        Ok(())
    })
}

/// Queues a transfer, and then the message `note` unless that is null. The peer sees the note only
/// once the transfer is done. After anything but `IMMRING_OK`, nothing was queued.
///
/// Leave the local memory alone until `immring_finish` reports the transfer. Behind a cache, clean
/// it first, and afterwards invalidate what the device has written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_start(
    channel: *mut Channel,
    transfer: *const Transfer,
    note: *const c_void,
    note_len: usize,
) -> Status {
    // SAFETY: the caller's pointers are null or valid, and it keeps the memory.
    Status::of(|| unsafe {
        let (link, it) = (open(channel)?, sized(transfer, size_of::<Transfer>())?.as_ref());
        let transfer = transfer::Transfer {
            operation: match operation(it.operation)? {
                Operation::ImmringWrite => transfer::Operation::Write,
                Operation::ImmringRead => transfer::Operation::Read,
                Operation::ImmringFetchAdd => {
                    transfer::Operation::Atomic(Atomic::FetchAdd(it.operand))
                }
                Operation::ImmringCompareSwap => transfer::Operation::Atomic(Atomic::CompareSwap {
                    expected: it.expected,
                    new: it.operand,
                }),
            },
            local_addr: it.local_address,
            local_key: it.local_key,
            len: it.len,
            token: it.token.parse()?,
            offset: it.offset,
        };
        Ok(link.try_start(&transfer, optional(note, note_len)?)?)
    })
}

/// The same for one `IMMRING_WRITE` or `IMMRING_READ` of `count` pages, in one grant. The list too
/// must stay as it is until the transfer is reported.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_start_pages(
    channel: *mut Channel,
    direction: c_uint,
    token: *const Token,
    pages: *const Page,
    count: usize,
    note: *const c_void,
    note_len: usize,
) -> Status {
    // SAFETY: as in `immring_start`. The two kinds of page have one layout.
    Status::of(|| unsafe {
        let (link, token) = (open(channel)?, pointer(token)?.as_ref().parse()?);
        let direction = match operation(direction)? {
            Operation::ImmringWrite => Direction::Write,
            Operation::ImmringRead => Direction::Read,
            _ => return Err(Status::ImmringBadArgument),
        };
        let pages = array(pages.cast(), count)?.as_ref();
        Ok(link.try_start_pages(direction, &token, pages, optional(note, note_len)?)?)
    })
}

/// Reports the oldest transfer. After `IMMRING_OK` its memory is the caller's again, and `outcome`
/// holds `IMMRING_OK` or the channel's failure. `IMMRING_IDLE` means that none is outstanding.
///
/// A channel that has failed first calls the platform's `stop`, and gives `IMMRING_NOT_STOPPED`
/// until that succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_finish(channel: *mut Channel, outcome: *mut Status) -> Status {
    Status::of(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (link, outcome) = unsafe { (open(channel)?, output(outcome)?) };
        *outcome = Status::ImmringAgain;
        let finished = link.try_finish()?.ok_or(Status::ImmringIdle)?;
        *outcome = Status::of(|| Ok(finished?));
        Ok(())
    })
}

/// Ends the channel through the platform's `stop`. After `IMMRING_OK` the device touches none of its
/// memory, nor that of its transfers. Repeat it after `IMMRING_NOT_STOPPED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn immring_stop(channel: *mut Channel) -> Status {
    // SAFETY: the caller's pointer is null or valid.
    Status::of(|| Ok(on_link!(unsafe { Channel::open(channel)? }, link => link.stop())?))
}

impl Token {
    fn parse(&self) -> Result<Grant, Error> {
        Grant::from_bytes(&self.bytes).map_err(Error::Refused)
    }
}

fn operation(code: c_uint) -> Result<Operation, Status> {
    use Operation::*;
    let all = [ImmringWrite, ImmringRead, ImmringFetchAdd, ImmringCompareSwap];
    all.into_iter().find(|&it| it as c_uint == code).ok_or(Status::ImmringBadArgument)
}

/// # Safety
///
/// As for [`bytes`].
unsafe fn optional<'a>(data: *const c_void, len: usize) -> Result<Option<&'a [u8]>, Status> {
    // SAFETY: the caller's promise.
    unsafe { bytes(data, len) }.map(|bytes| (!data.is_null()).then_some(bytes))
}

/// # Safety
///
/// As for [`Channel::open`].
unsafe fn open(channel: *mut Channel) -> Result<&'static Moved, Status> {
    // SAFETY: the caller's promise.
    match &unsafe { Channel::open(channel)? }.link {
        AnyLink::Transferring(link) => Ok(link),
        _ => Err(Status::ImmringNoTransfers),
    }
}

/// Owns a link that lies in a [`Transfers`].
pub(crate) struct Moved {
    link: NonNull<dyn Transferring>,
    room: NonNull<Transfers>,
}

impl Moved {
    /// # Safety
    ///
    /// `room` is this value's for as long as it lives.
    unsafe fn new<Q: QueuePair + 'static, C: CompletionQueue + 'static>(
        link: Link<Q, C>,
        window: u64,
        room: NonNull<Transfers>,
    ) -> Self {
        let link = link.with_transfers(transfer::Transfers::with_window(window));
        // SAFETY: the caller's promise.
        Self { link: unsafe { Housed::put(room, link) }, room }
    }
}

impl Deref for Moved {
    type Target = dyn Transferring;

    fn deref(&self) -> &Self::Target {
        // SAFETY: it owns the link.
        unsafe { self.link.as_ref() }
    }
}

impl Drop for Moved {
    fn drop(&mut self) {
        // SAFETY: it owns the link and the room.
        unsafe {
            self.link.drop_in_place();
            vacate(self.room.as_ptr());
        }
    }
}

/// Declares the trait, whose methods are [`Link`]'s own, with their duties.
macro_rules! calls {
    ($($($safety:ident)? ($method:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?);)*) => {
        pub(crate) trait Transferring {
            $($($safety)? fn $method(&self $(, $argument: $type)*) $(-> $result)?;)*
        }

        impl<Q: QueuePair, C: CompletionQueue> Transferring for Link<Q, C, transfer::Transfers> {
            $($($safety)? fn $method(&self $(, $argument: $type)*) $(-> $result)? {
                $($safety)? { Link::$method(self $(, $argument)*) }
            })*
        }
    };
}

calls! {
    (max_message() -> usize);
    (try_send(message: &[u8]) -> Result<(), Error>);
    (try_reserve(len: usize) -> Result<Slot<'_>, Error>);
    (try_flush() -> Result<(), Error>);
    (try_recv() -> Result<Option<Message<'_>>, Error>);
    (poll() -> Result<(), Error>);
    (arm() -> Result<(), Error>);
    (event_received());
    (probe());
    (signs_of_life() -> u64);
    (fail(cause: Error));
    (shutdown() -> Result<(), Error>);
    (try_close() -> Result<(), Error>);
    (stop() -> Result<(), Error>);
    unsafe (try_start(transfer: &transfer::Transfer, note: Option<&[u8]>) -> Result<(), Error>);
    unsafe (try_start_pages(
        direction: Direction, token: &Grant, pages: &[provider::Page], note: Option<&[u8]>
    ) -> Result<(), Error>);
    (try_finish() -> Result<Option<Result<(), Error>>, Error>);
}
