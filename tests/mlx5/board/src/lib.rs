//! mlx5 queues and links on the NIC model, in static memory and without std.
//!
//! This does a host's part for tests of firmware: it creates the queues, registers the memory and
//! shakes hands. The model runs only in [`Board::step`], and panics if a driver breaks a rule.

#![no_std]

mod doorbells;
mod links;
mod queues;

use core::ptr::NonNull;
use core::sync::atomic::{Ordering, fence};

use immring_core::{Notify, Params};
use immring_mlx5::Platform;
use immring_mlx5_nic::{
    Counters, Cq, Event, Host, MemoryRegion, Nic, Options, Qp, Slot, Tables, Violation,
};

pub use self::links::hand_over;

/// Enough for one end's queues and memory, and its part of a shared completion queue.
const BYTES_PER_END: usize = 40 << 10;
const FIRST_QUEUE_PAIR: u32 = 0x1_0200;

/// The sizes of every link.
pub const fn params(notify: Notify) -> Params {
    let mut params = Params::new(4096);
    params.notify = notify;
    params
}

/// All the memory of a [`Board`] with so many queue pairs. It can be a `static`.
#[allow(missing_debug_implementations, reason = "it is raw memory")]
#[repr(C, align(4096))]
pub struct Storage<const ENDS: usize = 2> {
    memory: [[u8; BYTES_PER_END]; ENDS],
    qps: [Slot<Qp>; ENDS],
    cqs: [Slot<Cq>; ENDS],
    regions: [[Slot<MemoryRegion>; 4]; ENDS],
    rung: [u16; ENDS],
    events: [Option<u32>; ENDS],
}

impl<const ENDS: usize> Storage<ENDS> {
    /// Memory that no board has used.
    pub const EMPTY: Self = Self {
        memory: [[0; _]; _],
        qps: [Slot::EMPTY; _],
        cqs: [Slot::EMPTY; _],
        regions: [const { [Slot::EMPTY; _] }; _],
        rung: [0; _],
        events: [None; _],
    };
}

/// The barriers for a device that is software on this CPU. They suit every architecture.
#[derive(Clone, Copy, Debug)]
pub struct Software;

/// Implements the barriers of [`Platform`] as [`Software`] does.
#[macro_export]
macro_rules! software_barriers {
    () => {
        $crate::software_barriers!(write_barrier, read_barrier, release_barrier, flush_writes);
    };
    ($($barrier:ident),*) => {$(
        fn $barrier(&self) {
            $crate::Software.$barrier();
        }
    )*};
}

// SAFETY: the model runs on the caller's own CPU, and never between the halves of a doorbell.
unsafe impl Platform for Software {
    fn write_barrier(&self) {
        fence(Ordering::Release);
    }

    fn read_barrier(&self) {
        fence(Ordering::Acquire);
    }

    fn release_barrier(&self) {
        fence(Ordering::Release);
    }

    fn flush_writes(&self) {
        fence(Ordering::SeqCst);
    }
}

/// The NIC model, and the memory that its queues are made of.
#[derive(Debug)]
pub struct Board<'a> {
    nic: Nic<'a>,
    memory: NonNull<[u8]>,
    used: usize,
    in_order: bool,
    /// For each queue pair, the index that it was last [rung](Self::ring) with.
    rung: &'a mut [u16],
    host: Strict<'a>,
}

impl<'a> Board<'a> {
    /// A NIC without queues. With `in_order`, it places bytes in order and says so.
    pub fn new<const ENDS: usize>(storage: &'a mut Storage<ENDS>, in_order: bool) -> Self {
        let Storage { memory, qps, cqs, regions, rung, events } = storage;
        let options =
            Options { check_doorbells: true, data_in_order: in_order, ..Options::default() };
        let tables = Tables { qps, cqs, srqs: &mut [], regions: regions.as_flattened_mut() };
        Self {
            nic: Nic::new(tables, FIRST_QUEUE_PAIR, options),
            memory: memory.as_flattened_mut().into(),
            used: 0,
            in_order,
            rung,
            host: Strict { events, expects_errors: false },
        }
    }

    /// All that [`allocate`](Self::allocate) takes from.
    pub fn memory(&self) -> NonNull<[u8]> {
        self.memory
    }

    /// Takes `len` bytes of the storage, in whole cache lines.
    pub fn allocate(&mut self, len: usize) -> NonNull<[u8]> {
        let start = self.used;
        self.used += len.next_multiple_of(64);
        assert!(self.used <= self.memory.len(), "the board is out of memory");
        // SAFETY: that is within the memory.
        NonNull::slice_from_raw_parts(unsafe { self.memory.cast().add(start) }, len)
    }

    /// Lets the NIC execute all that is posted, and returns whether there was anything.
    pub fn step(&mut self) -> bool {
        self.nic.step(&mut self.host)
    }

    /// Takes the event of a completion queue, and returns whether it had one.
    pub fn take_event(&mut self, queue: u32) -> bool {
        self.host.events.iter_mut().any(|event| event.take_if(|it| *it == queue).is_some())
    }

    /// From now on, a mistake for which verbs defines an error causes that error, and no panic.
    pub fn expect_errors(&mut self) {
        self.host.expects_errors = true;
    }

    /// What the NIC has done.
    pub fn counters(&self) -> Counters {
        self.nic.counters()
    }
}

#[derive(Debug)]
struct Strict<'a> {
    /// The completion queues whose events have not been taken.
    events: &'a mut [Option<u32>],
    expects_errors: bool,
}

impl Host for Strict<'_> {
    fn violation(&mut self, violation: Violation, queue: u32) {
        let is_expected = self.expects_errors && violation.has_defined_error();
        assert!(is_expected, "queue {queue:#x} broke a rule of the NIC: {violation}");
    }

    fn event(&mut self, event: Event) {
        if let Event::Completion(queue) = event {
            let room = self.events.iter_mut().find(|it| it.is_none());
            *room.expect("a queue is armed again only once its event is taken") = Some(queue);
        }
    }
}
