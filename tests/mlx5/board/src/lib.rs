//! Two connected mlx5 links on the NIC model, in static memory and without std.
//!
//! This does a host's part for tests of firmware: it creates the queues, registers the memory and
//! shakes hands. The model runs only in [`Board::step`], and panics if a driver breaks a rule.

#![no_std]

mod port;

use core::ptr::NonNull;
use core::sync::atomic::{Ordering, fence};

use immring_core::handover::Description;
use immring_core::{Notify, Params, Role, Setup};
use immring_mlx5::{Mlx5Link, Platform, Queues};
use immring_mlx5_nic::{
    Attributes, Counters, Cq, Host, MemoryRegion, Nic, Options, Path, Qp, Slot, State, Tables,
    Violation, access,
};

use self::port::Port;

/// The sizes of both links. Their memory is sized by this, at compile time.
pub const fn params(notify: Notify) -> Params {
    let mut params = Params::new(4096);
    params.notify = notify;
    params
}

/// All the memory of a [`Board`]. It can be a `static`.
#[allow(missing_debug_implementations, reason = "it is raw memory")]
pub struct Storage {
    ports: [Port; 2],
    qps: [Slot<Qp>; 2],
    cqs: [Slot<Cq>; 2],
    regions: [Slot<MemoryRegion>; 4],
}

impl Storage {
    /// Memory that no board has used.
    pub const EMPTY: Self = Self {
        ports: [Port::EMPTY; 2],
        qps: [Slot::EMPTY; 2],
        cqs: [Slot::EMPTY; 2],
        regions: [Slot::EMPTY; 4],
    };
}

/// The barriers for a device that is software on this CPU. They suit every architecture.
#[derive(Clone, Copy, Debug)]
pub struct Software;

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

/// The NIC model, with two queue pairs that are connected to each other.
#[derive(Debug)]
pub struct Board<'a> {
    nic: Nic<'a>,
}

impl<'a> Board<'a> {
    /// Sets up both ends of a connection. With `in_order`, the model places bytes in order and
    /// says so.
    ///
    /// # Safety
    ///
    /// `storage` is fresh, and outlives the links and any that take their place.
    pub unsafe fn connect(
        storage: &'a mut Storage,
        notify: Notify,
        in_order: bool,
    ) -> (Self, [Mlx5Link<Software>; 2]) {
        let Storage { ports, qps, cqs, regions } = storage;
        let options =
            Options { check_doorbells: true, data_in_order: in_order, ..Options::default() };
        let mut nic = Nic::new(Tables { qps, cqs, srqs: &mut [], regions }, 0x1_0200, options);
        let mut create = |port, domain, role| {
            // SAFETY: the port is fresh, and the caller keeps it for the links.
            unsafe {
                let (qp, cq, memory) =
                    Port::create(NonNull::from(port), &mut nic, domain, in_order);
                let number = immring_core::provider::QueuePair::id(&qp);
                (Setup::new(qp, cq, memory, &params(notify), role).expect("valid sizes"), number)
            }
        };
        let [first, second] = ports;
        let (mut connector, connector_number) = create(first, 1, Role::Connector);
        let (mut acceptor, acceptor_number) = create(second, 2, Role::Acceptor);

        let mut board = Self { nic };
        board.make_ready(connector_number, acceptor_number);
        board.make_ready(acceptor_number, connector_number);
        while !(connector.poll().expect("a handshake") & acceptor.poll().expect("a handshake")) {
            assert!(board.step(), "the handshake has stalled");
        }
        (board, [connector.finish(), acceptor.finish()])
    }

    /// RNR retries stay off, so that a credit that was never there fails the connection.
    fn make_ready(&mut self, number: u32, peer: u32) {
        let attributes = Attributes {
            state: State::ReadyToSend,
            access: access::REMOTE_WRITE | access::REMOTE_READ,
            peer,
            path: Path { mtu: 1024, ..Path::default() },
            max_rd_atomic: 1,
            ..Attributes::default()
        };
        self.nic.modify_qp(number, attributes, &mut Strict).expect("a queue pair");
    }

    /// Lets the NIC execute all that is posted, and returns whether there was anything.
    pub fn step(&mut self) -> bool {
        self.nic.step(&mut Strict)
    }

    /// What the NIC has done.
    pub fn counters(&self) -> Counters {
        self.nic.counters()
    }
}

/// Gives a link up, as a host does.
pub fn hand_over<P: Platform>(link: Mlx5Link<P>) -> Description<Queues> {
    match link.hand_over() {
        Ok((link, mut qp, cq)) => Description::new(link, Queues::of(&mut qp, &cq)),
        Err((_, error)) => panic!("the link cannot be handed over: {error}"),
    }
}

struct Strict;

impl Host for Strict {
    fn violation(&mut self, violation: Violation, queue: u32) {
        panic!("queue {queue:#x} broke a rule of the NIC: {violation}");
    }
}
