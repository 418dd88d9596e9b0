//! What a connection borrows while it works.

use core::fmt;
use core::mem::MaybeUninit;

use crate::keys::Memory;

/// Bytes to send, or room to receive into. It is laid out as POSIX's `struct iovec`.
///
/// It is not a slice, since the application or another connection may be writing those bytes.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Span {
    /// The first byte.
    pub start: *mut u8,
    /// The length in bytes, which is not zero.
    pub len: usize,
}

/// One direction of a [`Stream`] has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Closed;

/// A reliable byte stream that never blocks, such as a TCP socket.
///
/// # Safety
///
/// `read` and `write` touch only the spans, and only during the call. They return no more than the
/// spans' total length, and `read` has filled as many bytes as it returns, in order.
pub unsafe trait Stream {
    /// Takes what has arrived, which may be nothing. Leaving room means that there is no more.
    ///
    /// # Errors
    ///
    /// Once the stream has ended or failed, and all that arrived before has been read.
    ///
    /// # Safety
    ///
    /// The spans can be written.
    unsafe fn read(&mut self, into: &[Span]) -> Result<usize, Closed>;

    /// Sends as much as there is room for, which may be nothing.
    ///
    /// # Errors
    ///
    /// If nothing can ever be sent again. `read` must then come to an end too.
    ///
    /// # Safety
    ///
    /// The spans can be read.
    unsafe fn write(&mut self, from: &[Span]) -> Result<usize, Closed>;

    /// Ends the outgoing direction behind what has been written. It is called at most once.
    fn shut_down(&mut self);

    /// Where a frame waits for its CRC, so that no byte is placed unchecked. It keeps its content
    /// from call to call, and is asked for only on a connection that uses CRCs.
    ///
    /// [`MAX_FRAME`](crate::MAX_FRAME) bytes hold any frame, and a longer frame than fits ends the
    /// connection. With none, the default, a peer that asks for CRCs is turned away.
    fn staging(&mut self) -> &mut [u8] {
        &mut []
    }
}

/// All that one call of a connection works with.
pub struct Io<'a> {
    pub(crate) stream: &'a mut dyn Stream,
    pub(crate) memory: &'a dyn Memory,
    pub(crate) scratch: &'a mut [MaybeUninit<u8>],
}

impl<'a> Io<'a> {
    /// `scratch` gathers headers and small payloads, so that many frames take one call of the
    /// stream. It has at least 512 bytes, and holds nothing afterwards: use the stack.
    pub fn new<const BYTES: usize>(
        stream: &'a mut dyn Stream,
        memory: &'a dyn Memory,
        scratch: &'a mut MaybeUninit<[u8; BYTES]>,
    ) -> Self {
        const { assert!(BYTES >= 512, "the scratch space must have at least 512 bytes") };
        let scratch: &mut [MaybeUninit<u8>; BYTES] = scratch.as_mut();
        Self { stream, memory, scratch }
    }
}

impl fmt::Debug for Io<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Io").finish_non_exhaustive()
    }
}
