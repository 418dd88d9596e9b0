//! The simulated device, in each of its modes.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use immring_conformance::{End, Expected, Harness, Keys, Shape, run};
use immring_core::provider::{
    Access, Capabilities, Completion, CompletionQueue, Fault, QueuePair, Report, Shapes,
};
use immring_sim::{
    Fabric, Options, SharedFabric, Side, SimCompletionQueue, SimQueuePair, Transport, open,
};

#[derive(Clone)]
pub(crate) struct Shared(Rc<RefCell<Fabric>>);

// SAFETY: the clones share one cell, which this only borrows.
unsafe impl SharedFabric for Shared {
    fn with<R>(&self, use_it: impl FnOnce(&mut Fabric) -> R) -> R {
        use_it(&mut self.0.borrow_mut())
    }
}

/// A fabric holds one connection, so sharing a completion queue means polling several.
struct Merged(Vec<SimCompletionQueue<Shared>>);

// SAFETY: it only passes on what its members report.
unsafe impl CompletionQueue for Merged {
    fn poll(&mut self) -> Option<Completion> {
        self.0.iter_mut().find_map(CompletionQueue::poll)
    }

    fn poll_report(&mut self) -> Option<Report> {
        self.0.iter_mut().find_map(CompletionQueue::poll_report)
    }

    fn arm(&mut self) -> Result<(), Fault> {
        self.0.iter_mut().try_for_each(CompletionQueue::arm)
    }
}

pub(crate) struct SimEnd {
    fabric: Shared,
    side: Side,
    queue: SimQueuePair<Shared>,
    completions: Merged,
}

impl End for SimEnd {
    fn queue(&mut self) -> &mut dyn QueuePair {
        &mut self.queue
    }

    fn completions(&mut self) -> &mut dyn CompletionQueue {
        &mut self.completions
    }

    unsafe fn register(&mut self, start: *mut u8, len: usize, access: Access) -> Keys {
        // SAFETY: the memory outlives this end, whose queue pair stops when dropped.
        let region = self.fabric.with(|it| unsafe { it.register(self.side, start, len, access) });
        let region = region.unwrap();
        Keys { addr: region.addr, local: region.local_key, remote: region.remote_key }
    }

    fn deregister(&mut self, keys: Keys) {
        assert!(self.fabric.with(|fabric| fabric.deregister(self.side, keys.local)));
    }

    fn progress(&mut self) {
        self.fabric.with(Fabric::step);
    }

    fn wait(&mut self, _: Duration) -> bool {
        self.fabric.with(|fabric| fabric.take_wakeup(self.side))
    }
}

pub(crate) struct Sim(pub(crate) Options);

impl Harness for Sim {
    type End = SimEnd;

    fn expected(&self) -> Expected {
        let mut capabilities = match self.0.transport {
            Transport::Iwarp => Capabilities::empty(),
            _ => Capabilities::IMMEDIATE | Capabilities::ATOMICS | Capabilities::ACKNOWLEDGED,
        };
        capabilities.set(Capabilities::IN_ORDER_PLACEMENT, self.0.in_order_placement);
        capabilities.set(Capabilities::UNORDERED_WRITES, self.0.reorder_writes);
        Expected { capabilities, shares_completion_queues: true }
    }

    fn driver_level(&self) -> Option<Shapes> {
        Some(Shapes::new((self.0.max_inline / 16).max(1), self.0.transport == Transport::Roce))
    }

    fn is_stepped(&self) -> bool {
        true
    }

    fn connect(&mut self, shape: Shape) -> [SimEnd; 2] {
        self.0.first_id += 2;
        let mut options = self.0;
        options.send_depth = shape.send_depth;
        options.recv_depth = shape.recv_depth;
        options.completion_depth = Some(shape.send_depth + shape.recv_depth);
        let fabric = Shared(Rc::new(RefCell::new(Fabric::new(options).unwrap())));
        Side::BOTH.map(|side| {
            let (queue, completions) = open(fabric.clone(), side);
            SimEnd { fabric: fabric.clone(), side, queue, completions: Merged(vec![completions]) }
        })
    }

    fn connect_beside(&mut self, host: &mut SimEnd, shape: Shape) -> Option<[SimEnd; 2]> {
        let mut ends = self.connect(shape);
        host.completions.0.append(&mut ends[0].completions.0);
        Some(ends)
    }
}

fn run_on_both_transports(seeds: u64, adjust: impl Fn(&mut Options)) {
    for transport in [Transport::Roce, Transport::Iwarp] {
        for seed in 0..seeds {
            let mut options = Options::default();
            (options.transport, options.seed) = (transport, seed);
            // The suite has key 0 accepted, since the first release sends it.
            options.accept_key_zero = true;
            adjust(&mut options);
            println!("{options:?}");
            run(&mut Sim(options));
        }
    }
}

pub(crate) fn unruly(options: &mut Options) {
    (options.stepped, options.reorder, options.max_delay) = (true, true, 3);
}

#[test]
fn instant() {
    run_on_both_transports(1, |_| {});
}

#[test]
fn stepped() {
    run_on_both_transports(1, |options| options.stepped = true);
}

#[test]
fn instant_and_reordered() {
    run_on_both_transports(2, |options| options.reorder = true);
}

#[test]
fn delayed_and_reordered() {
    run_on_both_transports(8, unruly);
}

#[test]
fn with_writes_reordered() {
    run_on_both_transports(4, |options| {
        unruly(options);
        options.reorder_writes = true;
    });
}

#[test]
fn with_in_order_placement() {
    run_on_both_transports(2, |options| {
        unruly(options);
        options.in_order_placement = true;
    });
}

#[test]
fn with_everything_signalled_across_a_ticket_wrap() {
    run_on_both_transports(2, |options| {
        unruly(options);
        (options.signal_all, options.first_ticket) = (true, u32::MAX - 700);
    });
}

#[test]
fn with_other_inline_limits() {
    for limit in [0, 512] {
        run_on_both_transports(1, |options| options.max_inline = limit);
    }
}
