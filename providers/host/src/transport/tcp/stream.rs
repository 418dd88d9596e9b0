//! The system calls that move bytes.
//!
//! rustix would need references to memory that others may be writing. libc's own wrappers are
//! cancellation points, which costs two atomic operations once a process has a second thread.

use std::ffi::c_long;
use std::mem::{self, offset_of};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::{io, ptr};

use immring_iwarp::{Closed, MAX_FRAME, Span, Stream};
use rustix::io::Errno;
use socket2::Socket;

const _: () = assert!(
    size_of::<Span>() == size_of::<libc::iovec>()
        && offset_of!(Span, start) == offset_of!(libc::iovec, iov_base)
        && offset_of!(Span, len) == offset_of!(libc::iovec, iov_len)
);

/// No flags, or no address.
const NONE: c_long = 0;
const NO_SIGNAL: c_long = libc::MSG_NOSIGNAL as c_long;

/// What is kept of a stream from one call to the next.
#[derive(Debug, Default)]
pub(super) struct Kept {
    /// Why it ended, unless by the peer's FIN.
    pub(super) errno: Option<Errno>,
    /// Empty unless the peer has asked for CRCs.
    staging: Vec<u8>,
}

/// A socket that does not block, for the length of one call.
pub(super) struct SocketStream<'a> {
    pub(super) socket: &'a Socket,
    pub(super) kept: &'a mut Kept,
}

impl SocketStream<'_> {
    fn outcome(&mut self, result: c_long) -> Result<usize, Closed> {
        usize::try_from(result).or_else(|_| {
            match Errno::from_io_error(&io::Error::last_os_error()) {
                Some(Errno::AGAIN | Errno::INTR) => Ok(0),
                errno => {
                    self.kept.errno = self.kept.errno.or(errno);
                    Err(Closed)
                }
            }
        })
    }
}

fn message(spans: &[Span]) -> libc::msghdr {
    // SAFETY: zeros make a header with no address and no control data.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    message.msg_iov = ptr::from_ref(spans).cast_mut().cast();
    message.msg_iovlen = spans.len() as _;
    message
}

// SAFETY: the kernel copies within the spans, before the call returns.
unsafe impl Stream for SocketStream<'_> {
    unsafe fn read(&mut self, into: &[Span]) -> Result<usize, Closed> {
        let fd = c_long::from(self.socket.as_raw_fd());
        // SAFETY: the spans can be written. The kernel only reads the list of them.
        let result = unsafe {
            match into {
                [only] => {
                    libc::syscall(libc::SYS_recvfrom, fd, only.start, only.len, NONE, NONE, NONE)
                }
                _ => libc::syscall(libc::SYS_recvmsg, fd, &mut message(into), NONE),
            }
        };
        if result == 0 { Err(Closed) } else { self.outcome(result) }
    }

    unsafe fn write(&mut self, from: &[Span]) -> Result<usize, Closed> {
        let fd = c_long::from(self.socket.as_raw_fd());
        // SAFETY: the spans can be read.
        let result = unsafe {
            match from {
                [only] => {
                    libc::syscall(libc::SYS_sendto, fd, only.start, only.len, NO_SIGNAL, NONE, NONE)
                }
                _ => libc::syscall(libc::SYS_sendmsg, fd, &message(from), NO_SIGNAL),
            }
        };
        let written = self.outcome(result);
        if written.is_err() {
            // Whatever the cause, reading must end too, after what has arrived.
            _ = self.socket.shutdown(Shutdown::Both);
        }
        written
    }

    /// Closing would not do: a forked child may hold the socket too.
    fn shut_down(&mut self) {
        _ = self.socket.shutdown(Shutdown::Write);
    }

    fn staging(&mut self) -> &mut [u8] {
        self.kept.staging.resize(MAX_FRAME, 0);
        &mut self.kept.staging
    }
}
