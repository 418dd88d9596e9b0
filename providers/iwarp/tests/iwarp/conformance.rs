//! The suite that every provider passes.

use std::time::Duration;

use immring_conformance::{End, Expected, Harness, Keys, Shape, run};
use immring_core::Role;
use immring_core::provider::{Access, Capabilities, CompletionQueue, QueuePair};
use immring_iwarp::{IwarpCompletionQueue, IwarpQueuePair, Options, open};

use crate::rig::{Nic, Pipe};

struct Piped<const SCRATCH: usize> {
    options: Options,
    capacity: usize,
}

struct PipedEnd<const SCRATCH: usize> {
    nic: Nic<SCRATCH>,
    queues: (IwarpQueuePair<Nic<SCRATCH>>, IwarpCompletionQueue<Nic<SCRATCH>>),
}

impl<const SCRATCH: usize> Harness for Piped<SCRATCH> {
    type End = PipedEnd<SCRATCH>;

    fn expected(&self) -> Expected {
        let capabilities = Capabilities::IMMEDIATE | Capabilities::ATOMICS;
        Expected { capabilities, shares_completion_queues: false }
    }

    fn is_stepped(&self) -> bool {
        true
    }

    fn connect(&mut self, _: Shape) -> [Self::End; 2] {
        let [there, back] = [self.capacity; 2].map(Pipe::new);
        let connector = Nic::new(Role::Connector, self.options, [back.clone(), there.clone()]);
        let acceptor = Nic::new(Role::Acceptor, self.options, [there, back]);
        [connector, acceptor].map(|nic| PipedEnd { queues: open(nic.clone()), nic })
    }
}

impl<const SCRATCH: usize> End for PipedEnd<SCRATCH> {
    fn queue(&mut self) -> &mut dyn QueuePair {
        &mut self.queues.0
    }

    fn completions(&mut self) -> &mut dyn CompletionQueue {
        &mut self.queues.1
    }

    unsafe fn register(&mut self, start: *mut u8, len: usize, access: Access) -> Keys {
        // SAFETY: the memory outlives this end, and nothing works without it.
        let key = unsafe { self.nic.0.keys.borrow_mut().register(start, len, access) }.unwrap();
        Keys { addr: start.addr() as u64, local: key, remote: key }
    }

    fn deregister(&mut self, keys: Keys) {
        assert!(self.nic.0.keys.borrow_mut().revoke(keys.local));
    }

    fn progress(&mut self) {
        self.nic.serve();
    }

    fn wait(&mut self, _: Duration) -> bool {
        let wakeups = self.nic.0.wakeups.get();
        self.nic.0.wakeups.set(wakeups.saturating_sub(1));
        wakeups > 0
    }
}

fn options(crc: bool, max_segment: u16) -> Options {
    let mut options = Options::default();
    (options.crc, options.max_segment) = (crc, max_segment);
    options
}

#[test]
fn conforms_as_on_a_host() {
    for crc in [false, true] {
        run(&mut Piped::<32768> { options: options(crc, u16::MAX), capacity: 1 << 20 });
    }
}

#[test]
fn conforms_with_the_least_scratch_space() {
    for crc in [false, true] {
        run(&mut Piped::<512> { options: options(crc, 1453), capacity: 5000 });
    }
}

#[test]
fn conforms_on_a_stream_that_takes_a_few_bytes_at_a_time() {
    for crc in [false, true] {
        run(&mut Piped::<1024> { options: options(crc, 0), capacity: 23 });
    }
}
