//! The wire between processes: a Unix socket for each direction.
//!
//! A process is a node, and listens in the run's folder under its number. The
//! top bits of a queue pair's number are its node's.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use immring_mlx5_nic::Packet;

pub(crate) const NODE_SHIFT: u32 = 16;
const NODES: u32 = 1 << (24 - NODE_SHIFT);
/// Requests wait while this much is unsent. Responses are bounded by their requests.
const HIGH_WATER: usize = 256 << 10;
const READ_SIZE: usize = 512 << 10;
/// A frame is the payload's length, the packet, then the payload.
const FRAME_HEADER: usize = size_of::<u32>() + size_of::<Packet>();

pub(crate) struct Fabric {
    folder: PathBuf,
    pub(crate) node: u32,
    /// Locked for as long as the node's number is in use.
    _claim: File,
    listener: UnixListener,
    outgoing: BTreeMap<u32, Outgoing>,
    incoming: Vec<Incoming>,
}

struct Outgoing {
    stream: UnixStream,
    unsent: Vec<u8>,
}

pub(crate) struct Incoming {
    stream: UnixStream,
    buffer: Box<[u8]>,
    filled: usize,
}

/// What one look at the sockets found.
#[derive(Default)]
pub(crate) struct Arrivals {
    /// Lent out, so that packets can be answered while they are read.
    pub(crate) readable: Vec<Incoming>,
    /// Nodes that have gone. Their last packets are in `readable`.
    pub(crate) lost: Vec<u32>,
}

fn socket_path(folder: &Path, node: u32) -> PathBuf {
    folder.join(format!("{node}.socket"))
}

impl Fabric {
    pub(crate) fn join(folder: &Path) -> io::Result<Self> {
        // A dead process's number is used again only when no fresh one is left.
        let claim = |fresh: bool, node: u32| {
            let mut options = File::options();
            let path = folder.join(format!("{node}.lock"));
            let file = options.write(true).create_new(fresh).open(path).ok()?;
            file.try_lock().is_ok().then_some((node, file))
        };
        let (node, _claim) = [true, false]
            .into_iter()
            .find_map(|fresh| (1..NODES - 1).find_map(|node| claim(fresh, node)))
            .ok_or_else(|| io::Error::other(format!("no free node in {}", folder.display())))?;
        let _ = std::fs::remove_file(socket_path(folder, node));
        let listener = UnixListener::bind(socket_path(folder, node))?;
        listener.set_nonblocking(true)?;
        let (outgoing, incoming) = Default::default();
        Ok(Self { folder: folder.to_owned(), node, _claim, listener, outgoing, incoming })
    }

    pub(crate) fn has_room(&self, qpn: u32) -> bool {
        self.outgoing.get(&(qpn >> NODE_SHIFT)).is_none_or(|link| link.unsent.len() < HIGH_WATER)
    }

    pub(crate) fn transmit(&mut self, packet: &Packet, payload: &[u8]) -> io::Result<()> {
        let node = packet.destination() >> NODE_SHIFT;
        let link = match self.outgoing.entry(node) {
            Entry::Occupied(link) => link.into_mut(),
            Entry::Vacant(place) => {
                let stream = UnixStream::connect(socket_path(&self.folder, node))?;
                place.insert(Outgoing { stream, unsent: Vec::new() })
            }
        };
        link.unsent.extend_from_slice(&(payload.len() as u32).to_ne_bytes());
        link.unsent.reserve(size_of::<Packet>());
        // SAFETY: the room was just reserved. The padding is only ever copied.
        unsafe {
            link.unsent.as_mut_ptr_range().end.cast::<Packet>().write_unaligned(*packet);
            link.unsent.set_len(link.unsent.len() + size_of::<Packet>());
        }
        link.unsent.extend_from_slice(payload);
        Ok(())
    }

    /// Sends what the sockets will take, and returns whether any is left.
    pub(crate) fn flush(&mut self) -> bool {
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        let mut left = false;
        for Outgoing { stream, unsent } in self.outgoing.values_mut() {
            if unsent.is_empty() {
                continue;
            }
            // SAFETY: the pointer and length are one vector's.
            let sent = unsafe {
                libc::send(stream.as_raw_fd(), unsent.as_ptr().cast(), unsent.len(), flags)
            };
            match usize::try_from(sent) {
                Ok(sent) => drop(unsent.drain(..sent)),
                // `look` will find the hang-up.
                Err(_) if io::Error::last_os_error().kind() == ErrorKind::BrokenPipe => {
                    unsent.clear()
                }
                Err(_) => {}
            }
            left |= !unsent.is_empty();
        }
        left
    }

    /// What to wait for: the listener, the outgoing sockets, then the incoming ones.
    pub(crate) fn interests(&self) -> Vec<libc::pollfd> {
        let wait = |fd, events| libc::pollfd { fd, events, revents: 0 };
        let outgoing = self.outgoing.values().map(|link| {
            wait(link.stream.as_raw_fd(), if link.unsent.is_empty() { 0 } else { libc::POLLOUT })
        });
        let incoming = self.incoming.iter().map(|link| wait(link.stream.as_raw_fd(), libc::POLLIN));
        let listener = wait(self.listener.as_raw_fd(), libc::POLLIN);
        std::iter::once(listener).chain(outgoing).chain(incoming).collect()
    }

    pub(crate) fn look(&mut self) -> Arrivals {
        let (mut sockets, mut arrivals) = (self.interests(), Arrivals::default());
        // SAFETY: the pointer and length are one vector's.
        if unsafe { libc::poll(sockets.as_mut_ptr(), sockets.len() as _, 0) } <= 0 {
            return arrivals;
        }
        let mut results = sockets.iter().map(|socket| socket.revents);
        let calling = results.next() != Some(0);
        let hung_up = |_: &_, _: &mut _| results.next().unwrap_or(0) & libc::POLLHUP != 0;
        arrivals.lost.extend(self.outgoing.extract_if(.., hung_up).map(|(node, _)| node));
        let any_lost = !arrivals.lost.is_empty();
        let ready = |_: &mut _| results.next() != Some(0) || any_lost;
        arrivals.readable.extend(self.incoming.extract_if(.., ready));
        while (calling || any_lost)
            && let Ok((stream, _)) = self.listener.accept()
        {
            stream.set_nonblocking(true).expect("a new socket can be made non-blocking");
            arrivals.readable.push(Incoming {
                stream,
                buffer: vec![0; READ_SIZE].into(),
                filled: 0,
            });
        }
        arrivals
    }

    pub(crate) fn give_back(&mut self, link: Incoming) {
        self.incoming.push(link);
    }
}

impl Incoming {
    /// Passes on the packets that have come. Returns whether the sender is still there.
    pub(crate) fn read(&mut self, mut deliver: impl FnMut(&Packet, &[u8])) -> bool {
        // Bounded, so that a busy peer cannot hold up the rest, yet more than a socket holds.
        for _ in 0..16 {
            match self.stream.read(&mut self.buffer[self.filled..]) {
                Ok(0) => return false,
                Ok(len) => self.filled += len,
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
            }
            let mut rest = &self.buffer[..self.filled];
            while let Some((len, packet)) = rest.split_first_chunk()
                && let Some((frame, after)) =
                    rest.split_at_checked(FRAME_HEADER + u32::from_ne_bytes(*len) as usize)
            {
                // SAFETY: this same library wrote it, in a folder that is private to the run.
                let packet = unsafe { packet.as_ptr().cast::<Packet>().read_unaligned() };
                deliver(&packet, &frame[FRAME_HEADER..]);
                rest = after;
            }
            let left = rest.len();
            self.buffer.copy_within(self.filled - left..self.filled, 0);
            self.filled = left;
        }
        true
    }
}
