//! A connection on its socket, shared by the application's calls and the deputy.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use immring_core::provider::{Completion, CompletionQueue, Fault};
use immring_iwarp::{Device, Io, IwarpCompletionQueue, Slot};
use rustix::io::Errno;
use socket2::Socket;

use super::stream::{Kept, SocketStream};
use crate::transport::software::{Await, Cover, Duty, SoftwareDomain};
use crate::transport::{Completions, Watcher};
use crate::{Result, lock};

pub(super) type Connection = immring_iwarp::Connection<Box<[Slot]>>;

/// On the stack, so that a channel has no buffer of its own.
const SCRATCH: usize = 32 << 10;

/// The application's handle.
#[derive(Clone, Debug)]
pub(super) struct Nic {
    shared: Arc<Shared>,
    /// Beside `shared` and not in it, since the cover holds that.
    cover: Arc<OnceLock<Cover>>,
}

#[derive(Debug)]
struct Shared {
    state: Mutex<State>,
    socket: Arc<Socket>,
    domain: Arc<SoftwareDomain>,
    /// The completion queue's. It watches the socket, so a sleeper does its own reading.
    watcher: Arc<dyn Watcher>,
    /// Whether the application has polled. One that only sends leaves the peer unserved.
    attended: AtomicBool,
}

#[derive(Debug)]
struct State {
    connection: Connection,
    stream: Kept,
    /// The count of completions when the queue was armed.
    armed: Option<u32>,
    /// To be woken when MPA's opening is over, which makes no completion.
    handshake: Option<Arc<dyn Watcher>>,
    /// What the watcher has been told.
    watched: Await,
}

impl Nic {
    /// `watchers` are those of the completion queue and of the endpoint.
    pub(super) fn new(
        socket: Arc<Socket>,
        domain: Arc<SoftwareDomain>,
        connection: Connection,
        [watcher, handshake]: [Arc<dyn Watcher>; 2],
    ) -> Self {
        let state = Mutex::new(State {
            connection,
            stream: Kept::default(),
            armed: None,
            handshake: Some(handshake),
            watched: Await::Nothing,
        });
        let shared = Shared { state, socket, domain, watcher, attended: true.into() };
        Self { shared: shared.into(), cover: Arc::default() }
    }

    pub(super) fn is_started(&self) -> bool {
        self.cover.get().is_some()
    }

    /// From now on the socket may be read at any time, so the receives must have been posted.
    pub(super) fn start(&self) -> Result<()> {
        self.shared.watcher.watch(self.shared.socket.as_fd(), false)?;
        lock(&self.shared.state).watched = Await::Input;
        _ = self.cover.set(Cover::new(self.shared.clone())?);
        Ok(())
    }

    pub(super) fn errno(&self) -> Option<Errno> {
        lock(&self.shared.state).stream.errno
    }
}

impl Shared {
    /// Also returns what is to be waited for.
    fn work<R>(&self, call: impl FnOnce(&mut Connection, Io<'_>) -> R) -> (R, Await) {
        let state = &mut *lock(&self.state);
        let mut stream = SocketStream { socket: &self.socket, kept: &mut state.stream };
        let mut scratch = MaybeUninit::<[u8; SCRATCH]>::uninit();
        let result =
            call(&mut state.connection, Io::new(&mut stream, &*self.domain.read(), &mut scratch));
        (result, self.announce(state))
    }

    /// Wakes whoever waits for what has happened, and says what is to be waited for now.
    fn announce(&self, state: &mut State) -> Await {
        let connection = &state.connection;
        if state.armed.take_if(|then| *then != connection.completions()).is_some() {
            self.watcher.wake();
        }
        let is_settled = connection.is_open() || connection.has_ended();
        state.handshake.take_if(|_| is_settled).inspect(|handshake| handshake.wake());
        let next = if connection.has_ended() {
            Await::Nothing
        } else if connection.has_output() {
            Await::InputOrRoom
        } else {
            Await::Input
        };
        // A caller that spins finds room by itself, without two system calls for each full socket.
        let may_sleep = state.armed.is_some() || !is_settled;
        let is_news = next != state.watched && (next != Await::InputOrRoom || may_sleep);
        if is_news && state.watched != Await::Nothing {
            state.watched = next;
            match next {
                Await::Nothing => self.watcher.unwatch(self.socket.as_fd()),
                // Only adding a descriptor can fail, and the deputy would do the work anyway.
                _ => _ = self.watcher.watch(self.socket.as_fd(), next == Await::InputOrRoom),
            }
        }
        next
    }
}

// SAFETY: the clones share one connection, and a watcher calls nothing back.
unsafe impl Device for Nic {
    type Slots = Box<[Slot]>;

    fn with<R>(&self, call: impl FnOnce(&mut Connection) -> R) -> R {
        call(&mut lock(&self.shared.state).connection)
    }

    fn with_io<R>(&self, call: impl FnOnce(&mut Connection, Io<'_>) -> R) -> R {
        let (result, next) = self.shared.work(call);
        if next == Await::InputOrRoom {
            self.cover.get().inspect(|cover| cover.alert());
        }
        result
    }

    fn arm(&self) -> Result<(), Fault> {
        let state = &mut *lock(&self.shared.state);
        state.armed = Some(state.connection.completions());
        self.shared.announce(state);
        Ok(())
    }
}

impl Duty for Shared {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn was_attended(&self) -> bool {
        self.attended.swap(false, Relaxed)
    }

    fn serve(&self) -> Await {
        self.work(Connection::serve).1
    }
}

/// A completion queue, which is created before the connection that it belongs to.
#[derive(Debug)]
pub(super) enum TcpCompletions {
    Waiting(Arc<dyn Watcher>),
    Joined(IwarpCompletionQueue<Nic>, Nic),
}

// SAFETY: it passes on what the connection's own queue reports.
unsafe impl CompletionQueue for TcpCompletions {
    fn poll(&mut self) -> Option<Completion> {
        match self {
            Self::Joined(queue, nic) if nic.is_started() => {
                nic.shared.attended.store(true, Relaxed);
                queue.poll()
            }
            _ => None,
        }
    }

    fn arm(&mut self) -> Result<(), Fault> {
        match self {
            Self::Joined(queue, _) => queue.arm(),
            Self::Waiting(_) => Ok(()),
        }
    }
}

impl Completions for TcpCompletions {
    fn take_wakeup(&mut self) -> Result<()> {
        if let Self::Joined(_, nic) = self {
            lock(&nic.shared.state).armed = None;
        }
        Ok(())
    }
}
