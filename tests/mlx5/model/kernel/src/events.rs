//! Descriptors that deliver events: completion channels and each context's asynchronous one.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

/// A packet socket, so that each `read` gives one event, as the kernel's does.
pub(crate) struct EventFile {
    /// The program owns and closes this end.
    reader: RawFd,
    writer: OwnedFd,
    /// Events for which the socket had no room.
    backlog: VecDeque<Vec<u8>>,
}

impl EventFile {
    pub(crate) fn new() -> io::Result<Self> {
        let (mut ends, kind) = ([0; 2], libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC);
        // SAFETY: the array has room for both descriptors.
        if unsafe { libc::socketpair(libc::AF_UNIX, kind, 0, ends.as_mut_ptr()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: just made, and owned by nothing else.
        let writer = unsafe { OwnedFd::from_raw_fd(ends[1]) };
        Ok(Self { reader: ends[0], writer, backlog: VecDeque::new() })
    }

    pub(crate) fn reader(&self) -> RawFd {
        self.reader
    }

    /// Every event starts with its object's user handle. Returns whether it had to wait.
    pub(crate) fn push(&mut self, event: &[u8]) -> bool {
        self.backlog.push_back(event.to_vec());
        self.flush()
    }

    /// Returns whether events still wait.
    pub(crate) fn flush(&mut self) -> bool {
        let (fd, flags) = (self.writer.as_raw_fd(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        while let Some(event) = self.backlog.front() {
            // SAFETY: the pointer and length are one vector's.
            if unsafe { libc::send(fd, event.as_ptr().cast(), event.len(), flags) } < 0 {
                return true;
            }
            self.backlog.pop_front();
        }
        false
    }

    /// Takes back an object's unread events, and returns how many there were.
    pub(crate) fn withdraw(&mut self, user_handle: u64) -> u32 {
        let unread = std::iter::from_fn(|| {
            let mut event = [0; 16];
            // SAFETY: the pointer and length are one array's.
            let len = unsafe {
                libc::recv(self.reader, event.as_mut_ptr().cast(), event.len(), libc::MSG_DONTWAIT)
            };
            (len > 0).then(|| event[..len as usize].to_vec())
        });
        let (withdrawn, kept): (VecDeque<_>, _) = unread
            .chain(self.backlog.drain(..))
            .partition(|event| event.starts_with(&user_handle.to_ne_bytes()));
        self.backlog = kept;
        self.flush();
        withdrawn.len() as u32
    }
}
