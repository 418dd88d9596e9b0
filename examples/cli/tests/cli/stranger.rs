//! A peer that says whatever a test likes, over a real connection.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use immring_core::provider::{Access, CompletionQueue, Flags, QueuePair, Remote, Source};
use immring_verbs::{
    Connection, Driver, Listener, Mapping, Options, Plain, PlainCq, PlainQp, ProtectionDomain,
    QueueSizes, Region,
};

use crate::process::PROMPT;

/// It posts one receive, which the command's HELLO takes. The fields are in the order of teardown.
pub(crate) struct Stranger {
    qp: PlainQp,
    _connection: Connection,
    cq: PlainCq,
    region: Region,
}

impl Stranger {
    pub(crate) fn dial(address: &str) -> Self {
        Self::join(Connection::dial(address.parse().unwrap(), &Options::default()).unwrap())
    }

    pub(crate) fn accept(listener: &mut Listener) -> Self {
        Self::join(until(|| listener.poll().unwrap()))
    }

    fn join(mut connection: Connection) -> Self {
        let context = until(|| connection.poll_device().unwrap());
        let domain = ProtectionDomain::new(&context).unwrap();
        let cq = Plain::create_cq(&context, 8).unwrap();
        let mut qp = Plain::create_qp(&domain, &cq, QueueSizes::new(4, 4, 64)).unwrap();
        let mapping = Arc::new(Mapping::new(8192).unwrap());
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        let region = Region::register(&domain, &mapping, 0..8192, access).unwrap();
        connection.prepare(&mut qp).unwrap();
        // SAFETY: the queue is empty, and the region outlives it.
        unsafe { qp.post_recv(region.local(0, 256)) };
        qp.ring().unwrap();
        until(|| connection.poll_established(&mut qp).unwrap().then_some(()));
        Self { qp, _connection: connection, cq, region }
    }

    /// Waits for the command's HELLO.
    pub(crate) fn after_hearing(mut self) -> Self {
        until(|| self.cq.poll());
        self
    }

    /// A HELLO that speaks only `version`, and claims a 4 KiB ring and 8 receives.
    pub(crate) fn hello(&self, version: u8) -> Vec<u8> {
        let ring = self.region.remote();
        let head = [version, version, 0, 0, 0, 0, 0, 3];
        let tail = [ring.key, 4096, 1024, 8, 0].map(u32::to_be_bytes);
        [b"immring\0", &head[..], &ring.addr.to_be_bytes(), tail.as_flattened()].concat()
    }

    pub(crate) fn say(mut self, message: &[u8]) -> Self {
        assert!(message.len() <= self.qp.limits().max_inline as usize);
        // SAFETY: a test says one thing, so there is room, and both payloads fit inline.
        unsafe { self.qp.send(Source::Inline(message), Flags::SIGNALLED) };
        self.qp.ring().unwrap();
        // siw can sit on a first message until more bytes follow.
        thread::sleep(Duration::from_millis(200));
        // SAFETY: as above.
        unsafe {
            self.qp.write(Source::Inline(&[]), Remote { addr: 0, key: 0 }, None, Flags::SIGNALLED)
        };
        // The command may have hung up by now.
        _ = self.qp.ring();
        self
    }
}

fn until<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < PROMPT, "the command is silent");
        thread::sleep(Duration::from_millis(5));
    }
}

/// How often rxe has been told that a receiver was not ready.
pub(crate) fn rnr_naks() -> u64 {
    let counter = "/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_rnr_err";
    // The kernel serves a reading for 10 ms.
    thread::sleep(Duration::from_millis(20));
    fs::read_to_string(counter).unwrap().trim().parse().unwrap()
}
