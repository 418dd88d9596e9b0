//! A received message.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// A received message, still in the ring. Dropping it gives its room back to the sender.
///
/// Several may be held and dropped in any order, but the ring is reused only up to the oldest.
///
/// The bytes lie where the peer can write, so there is no safe slice of them. A peer that
/// rewrites a message while it is being copied causes wrong bytes, and nothing worse.
#[derive(Debug)]
pub struct Message<'a>(pub(crate) immring_core::Message<'a>);

impl Message<'_> {
    /// The length in bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the message has no bytes. It is a message all the same, and not an end.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Copies the bytes from `offset` on, as many as `out` takes, and returns how many.
    #[inline(always)]
    pub fn copy_to(&self, offset: usize, out: &mut [u8]) -> usize {
        self.0.copy_to(offset, out)
    }

    /// A copy of the whole message.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len());
        // SAFETY: the message is this long, and the copy initialises as many bytes.
        unsafe {
            immring_core::racy::copy(self.0.as_ptr(), bytes.as_mut_ptr(), self.len());
            bytes.set_len(self.len());
        }
        bytes
    }

    /// The same as a value that is cheap to clone and to cut. It is a copy, so it holds no room in
    /// the ring and can outlive the channel.
    #[cfg(feature = "bytes")]
    pub fn to_bytes(&self) -> bytes::Bytes {
        self.to_vec().into()
    }

    /// Writes the whole message to a file, pipe or socket. Only the kernel copies it.
    ///
    /// # Errors
    ///
    /// Those of the descriptor. Part of the message may have been written.
    pub fn write_to(&self, fd: impl AsFd) -> io::Result<()> {
        let fd = fd.as_fd();
        let mut written = 0;
        while written < self.len() {
            // SAFETY: the span lies within the message. No reference to it is formed.
            let count = unsafe {
                libc::write(
                    fd.as_raw_fd(),
                    self.0.as_ptr().add(written).cast(),
                    self.len() - written,
                )
            };
            match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(count) => written += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    crate::reactor::wait_writable(fd)?
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// The first byte, for a system call or foreign code that copies the message.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr()
    }

    /// The bytes, without a copy.
    ///
    /// # Safety
    ///
    /// The peer obeys the protocol, and so does not write to a message that is held.
    #[inline]
    pub unsafe fn as_bytes(&self) -> &[u8] {
        // SAFETY: passed on to the caller.
        unsafe { self.0.as_bytes() }
    }
}
