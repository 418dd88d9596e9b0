//! The harness for any transport of the `immring` crate.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use immring::transport::{
    self, AnyCq, AnyQp, Completions, Domain, Endpoint, Listener, Network, Settings, Watcher,
};
use immring_core::Params;
use immring_core::provider::{
    Access, Capabilities, Completion, CompletionQueue, Fault, Imm, QueuePair, Report,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{End, Expected, Harness, Keys, Shape};

const PATIENCE: Duration = Duration::from_secs(30);

/// Connects a transport's endpoints to each other.
#[derive(Debug)]
pub struct TransportHarness {
    transport: immring::Transport,
    listener: Box<dyn Listener>,
    capabilities: Capabilities,
}

impl TransportHarness {
    /// Listens on `address`. `capabilities` are those that a queue pair is known to have.
    pub fn new(network: &'static dyn Network, address: &str, capabilities: Capabilities) -> Self {
        let address = address.parse().expect("a socket address");
        let listener = network.listen(address, &Settings::default()).expect("listening");
        Self { transport: immring::Transport::new(network), listener, capabilities }
    }
}

impl Harness for TransportHarness {
    type End = TransportEnd;

    fn expected(&self) -> Expected {
        Expected { capabilities: self.capabilities, shares_completion_queues: false }
    }

    fn connect(&mut self, shape: Shape) -> [TransportEnd; 2] {
        let (start, network) = (Instant::now(), self.transport.network());
        let dialled = network.dial(self.listener.local_addr(), &Settings::default());
        let (mut first, mut second) = (Joining::new(dialled.expect("dialling")), None);
        loop {
            first = first.advance(shape);
            second =
                second.or_else(|| self.listener.accept().expect("accepting").map(Joining::new));
            match (first, second.map(|end| end.advance(shape))) {
                (Joining::Ready(first), Some(Joining::Ready(second))) => return [first, second],
                unfinished => (first, second) = unfinished,
            }
            assert!(start.elapsed() < PATIENCE, "connecting timed out");
            thread::yield_now();
        }
    }
}

enum Joining {
    Resolving(Box<dyn Endpoint>, Arc<dyn Watcher>),
    Connecting(TransportEnd),
    Ready(TransportEnd),
}

impl Joining {
    fn new(endpoint: Box<dyn Endpoint>) -> Self {
        Self::Resolving(endpoint, Arc::new(Attention::default()))
    }

    fn advance(self, shape: Shape) -> Self {
        let mut end = match self {
            Self::Resolving(mut endpoint, watcher) => match endpoint.poll_device(&watcher).unwrap()
            {
                Some(device) => TransportEnd::new(endpoint, device.domain, shape),
                None => return Self::Resolving(endpoint, watcher),
            },
            Self::Connecting(end) => end,
            ready @ Self::Ready(_) => return ready,
        };
        let is_ready = end.endpoint.poll_established(&mut end.qp).expect("connecting");
        if is_ready { Self::Ready(end) } else { Self::Connecting(end) }
    }
}

/// A connected queue pair.
#[derive(Debug)]
pub struct TransportEnd {
    qp: AnyQp,
    cq: Armable,
    endpoint: Box<dyn Endpoint>,
    domain: Arc<dyn Domain>,
    registered: Vec<transport::Keys>,
    attention: Arc<Attention>,
}

impl TransportEnd {
    fn new(mut endpoint: Box<dyn Endpoint>, domain: Arc<dyn Domain>, shape: Shape) -> Self {
        let mut params = Params::new(4096).with_send_depth(shape.send_depth);
        (params.receives, params.max_inline) = (shape.recv_depth, shape.max_inline);
        let attention = Arc::<Attention>::default();
        // A device may double the depths.
        let mut cq = endpoint.create_cq(2 * params.completions(), attention.clone()).unwrap();
        // SAFETY: all three stay in this end, whose calls take it mutably.
        let qp = unsafe { endpoint.create_qp(&mut cq, &params) }.unwrap();
        let cq = Armable { cq, armed: false };
        Self { qp, cq, endpoint, domain, registered: Vec::new(), attention }
    }
}

impl End for TransportEnd {
    fn queue(&mut self) -> &mut dyn QueuePair {
        &mut self.qp
    }

    fn completions(&mut self) -> &mut dyn CompletionQueue {
        &mut self.cq
    }

    unsafe fn register(&mut self, start: *mut u8, len: usize, access: Access) -> Keys {
        let memory = NonNull::slice_from_raw_parts(NonNull::new(start).unwrap(), len);
        // SAFETY: the caller keeps the pages until this end is dropped, which deregisters them.
        let keys =
            *self.registered.push_mut(unsafe { self.domain.register(memory, access) }.unwrap());
        Keys { addr: keys.addr, local: keys.local, remote: keys.remote }
    }

    fn deregister(&mut self, keys: Keys) {
        for keys in self.registered.extract_if(.., |known| known.local == keys.local) {
            self.domain.deregister(keys).unwrap();
        }
    }

    /// A channel heeds its watcher only while the queue is armed.
    fn wait(&mut self, timeout: Duration) -> bool {
        let start = Instant::now();
        while self.cq.armed && !self.attention.is_wanted() && start.elapsed() < timeout {
            thread::yield_now();
        }
        let woken = self.cq.armed && self.attention.is_wanted();
        if woken {
            self.cq.armed = false;
            self.attention.woken.store(false, SeqCst);
            self.cq.cq.take_wakeup().unwrap();
        }
        woken
    }
}

impl Drop for TransportEnd {
    fn drop(&mut self) {
        _ = self.qp.stop();
        self.endpoint.disconnect();
        self.registered.drain(..).for_each(|keys| _ = self.domain.deregister(keys));
    }
}

/// A completion queue that remembers being armed.
#[derive(Debug)]
struct Armable {
    cq: AnyCq,
    armed: bool,
}

// SAFETY: every call is passed on.
unsafe impl CompletionQueue for Armable {
    fn poll(&mut self) -> Option<Completion> {
        self.cq.poll()
    }

    fn poll_report(&mut self) -> Option<Report> {
        self.cq.poll_report()
    }

    fn poll_immediate(&mut self, queue: u32) -> Option<Imm> {
        self.cq.poll_immediate(queue)
    }

    fn is_empty(&mut self) -> bool {
        self.cq.is_empty()
    }

    fn arm(&mut self) -> Result<(), Fault> {
        self.armed = true;
        self.cq.arm()
    }
}

/// What has been asked of a watcher.
#[derive(Debug, Default)]
struct Attention {
    woken: AtomicBool,
    watched: Mutex<HashMap<RawFd, (OwnedFd, PollFlags)>>,
}

impl Attention {
    fn is_wanted(&self) -> bool {
        let watched = self.watched.lock().unwrap();
        let mut fds: Vec<_> = watched.values().map(|(fd, flags)| PollFd::new(fd, *flags)).collect();
        poll(&mut fds, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
            || self.woken.load(SeqCst)
    }
}

impl Watcher for Attention {
    fn watch(&self, fd: BorrowedFd<'_>, writable: bool) -> immring::Result<()> {
        let flags = if writable { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        self.watched
            .lock()
            .unwrap()
            .insert(fd.as_raw_fd(), (fd.try_clone_to_owned().unwrap(), flags));
        Ok(())
    }

    fn unwatch(&self, fd: BorrowedFd<'_>) {
        self.watched.lock().unwrap().remove(&fd.as_raw_fd());
    }

    fn wake(&self) {
        self.woken.store(true, SeqCst);
    }
}
