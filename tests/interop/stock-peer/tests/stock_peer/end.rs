//! Our end of a connection to the stock peer.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{slice, thread};

use immring_core::provider::{
    Access, CompletionQueue, Event, Flags, Gather, Imm, Local, QueuePair, Remote, Report, Request,
    Source,
};
use immring_verbs::{
    Connection, Driver, Listener, Mapping, Options, ProtectionDomain, QueueSizes, Region,
};

use crate::Device;

const AREA: usize = 1 << 17;
pub(crate) const TARGET: usize = 0;
pub(crate) const INBOX: usize = AREA;
const OUTBOX: usize = 2 * AREA;
const SPANS: usize = 4;

/// Which side we take.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Connecting,
    Accepting,
}

/// The C program, which is killed if a test fails.
pub(crate) struct Peer {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Peer {
    fn start(verb: &str, at: SocketAddr) -> Self {
        let mut child = immring_stock_peer::command()
            .args([verb, &at.ip().to_string(), &at.port().to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// Lets it leave, and returns what it printed.
    pub(crate) fn finish(&mut self) -> String {
        drop(self.child.stdin.take());
        let mut printed = String::new();
        self.output.read_to_string(&mut printed).unwrap();
        assert!(self.child.wait().unwrap().success(), "the peer failed after:\n{printed}");
        printed
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

pub(crate) struct End<D: Driver> {
    pub(crate) qp: D::Qp,
    pub(crate) cq: D::Cq,
    region: Region,
    remote: Remote,
    role: Role,
    unfinished: u32,
    /// Polled, but not yet asked for. They can come before the completion of what they answer.
    arrivals: VecDeque<Report>,
    _connection: Connection,
}

impl<D: Driver> End<D> {
    /// Starts the peer, connects, and swaps the places of the buffers.
    pub(crate) fn open(device: Device, role: Role) -> (Self, Peer) {
        let (mut options, any_port) = (Options::default(), SocketAddr::new(device.addr, 0));
        options.rnr_retry = 0;
        let (mut connection, peer) = if role == Role::Connecting {
            let (mut peer, mut port) = (Peer::start("listen", any_port), String::new());
            peer.output.read_line(&mut port).unwrap();
            let at = SocketAddr::new(device.addr, port.trim().parse().unwrap());
            (Connection::dial(at, &options).unwrap(), peer)
        } else {
            let mut listener = Listener::bind(any_port, &options).unwrap();
            let peer = Peer::start("connect", listener.local_addr());
            (until("a request", || listener.poll().unwrap()), peer)
        };
        let context = until("a device", || connection.poll_device().unwrap());
        assert_eq!(context.device().name, device.name);
        let domain = ProtectionDomain::new(&context).unwrap();
        let memory = Arc::new(Mapping::new(3 * AREA).unwrap());
        let region = Region::register(&domain, &memory, 0..3 * AREA, Access::REMOTE_WRITE).unwrap();
        // Small queues, so that every ring wraps.
        let cq = D::create_cq(&context, 4).unwrap();
        let mut qp =
            D::create_qp(&domain, &cq, QueueSizes::new(2, 2, 80).with_gather(SPANS as u32))
                .unwrap();
        connection.prepare(&mut qp).unwrap();
        for _ in 0..2 {
            // SAFETY: the queue has room, and the region outlives the queue pair.
            unsafe { qp.post_recv(region.local(INBOX, AREA as u32)) };
        }
        until("the connection", || connection.poll_established(&mut qp).unwrap().then_some(()));

        let remote = Remote { addr: 0, key: 0 };
        let mut end = Self {
            qp,
            cq,
            region,
            remote,
            role,
            unfinished: 0,
            arrivals: VecDeque::new(),
            _connection: connection,
        };
        end.in_turn(Self::give_place, Self::take_place);
        (end, peer)
    }

    pub(crate) fn in_turn(&mut self, give: impl FnOnce(&mut Self), take: impl FnOnce(&mut Self)) {
        if self.role == Role::Connecting {
            give(self);
            take(self);
        } else {
            take(self);
            give(self);
        }
    }

    fn give_place(&mut self) {
        let Remote { addr, key } = self.region.remote();
        self.send(&[&addr.to_be_bytes()[..], &key.to_be_bytes()].concat());
    }

    fn take_place(&mut self) {
        let mut polls = 0;
        let arrival = until("the peer's place", || {
            polls += 1;
            // siw can leave the first message undelivered until more bytes follow.
            if self.role == Role::Connecting && polls % 40 == 0 && self.unfinished == 0 {
                self.write(&[], None);
            }
            self.poll();
            self.arrivals.pop_front()
        });
        assert_eq!(arrival.completion.event, Event::Received(12));
        let place = self.bytes(INBOX, 12);
        let addr = u64::from_be_bytes(place[..8].try_into().unwrap());
        self.remote = Remote { addr, key: u32::from_be_bytes(place[8..].try_into().unwrap()) };
        self.post_receive();
    }

    pub(crate) fn send(&mut self, bytes: &[u8]) {
        let from = self.stage(bytes);
        // SAFETY: nothing else is unfinished, and the region outlives the queue pair.
        unsafe { self.qp.send(from, Flags::SIGNALLED) };
        self.qp.ring().unwrap();
    }

    pub(crate) fn write(&mut self, bytes: &[u8], imm: Option<Imm>) {
        let from = self.stage(bytes);
        // SAFETY: as in `send`. Only the test for rxe passes an immediate.
        unsafe { self.qp.write(from, self.remote, imm, Flags::SIGNALLED) };
        self.qp.ring().unwrap();
    }

    /// Sends, or `writes`, `bytes` from quarters that lie backwards in the outbox.
    pub(crate) fn gather(&mut self, bytes: &[u8], writes: bool, imm: Option<Imm>) {
        self.drain();
        self.unfinished += 1;
        let quarter = |index| {
            let (start, end) = (bytes.len() * index / SPANS, bytes.len() * (index + 1) / SPANS);
            self.put(OUTBOX + bytes.len() - end, &bytes[start..end])
        };
        let spans: [_; SPANS] = std::array::from_fn(quarter);
        let mut request = Request::send(Gather::List(&spans), imm, Flags::SIGNALLED);
        request.to = writes.then_some(self.remote);
        // SAFETY: as in `send`.
        unsafe { self.qp.post_request(request) }.unwrap();
        self.qp.ring().unwrap();
    }

    /// Waits for the next arrival, and replaces the receive that it used.
    pub(crate) fn receive(&mut self) -> Report {
        let arrival = until("an arrival", || {
            self.poll();
            self.arrivals.pop_front()
        });
        self.post_receive();
        arrival
    }

    /// Waits until every request has finished.
    pub(crate) fn drain(&mut self) {
        until("a completion", || {
            self.poll();
            (self.unfinished == 0).then_some(())
        });
    }

    pub(crate) fn bytes(&self, offset: usize, len: usize) -> Vec<u8> {
        // SAFETY: the range is within the region, and the peer writes only in its turn.
        unsafe { slice::from_raw_parts(self.region.as_ptr().as_ptr().add(offset), len) }.to_vec()
    }

    fn post_receive(&mut self) {
        // SAFETY: a receive has just completed, and the region outlives the queue pair.
        unsafe { self.qp.post_recv(self.region.local(INBOX, AREA as u32)) };
    }

    fn stage<'a>(&mut self, bytes: &'a [u8]) -> Source<'a> {
        self.drain();
        self.unfinished += 1;
        if bytes.len() <= self.qp.limits().max_inline as usize {
            return Source::Inline(bytes);
        }
        Source::Registered(self.put(OUTBOX, bytes))
    }

    /// Only while no request is unfinished.
    fn put(&self, offset: usize, bytes: &[u8]) -> Local {
        let span = self.region.local(offset, bytes.len() as u32);
        // SAFETY: `local` checked the range, and no request is reading it.
        unsafe { self.region.as_ptr().add(offset).as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
        span
    }

    fn poll(&mut self) {
        while let Some(report @ Report { completion, .. }) = self.cq.poll_report() {
            assert_eq!(completion.queue, self.qp.id());
            match completion.event {
                // SAFETY: every ticket comes through here, in order.
                Event::Finished(ticket) => self.unfinished -= unsafe { self.qp.retire(ticket) },
                Event::Failed(status) => panic!("{status}"),
                _ => self.arrivals.push_back(report),
            }
        }
    }
}

pub(crate) fn until<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_micros(500));
    }
}
