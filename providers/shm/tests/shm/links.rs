//! Whole links on two threads, with a third and a fourth for the engines. All of them sleep
//! whenever they can, so a lost wake-up shows as a timeout.

use std::cell::RefCell;
use std::thread;
use std::time::Duration;

use immring_core::provider::{Access, Remote};
use immring_core::transfer::{Operation, Token, Transfer, Transfers};
use immring_core::{Error, Link, Memory, Notify, Params, Region, Role, Setup};
use immring_shm::{Handle, Layout};

use crate::rig::{self, Bell, Parts, Port};

const PATIENCE: Duration = Duration::from_secs(30);
const ROUNDS: usize = if cfg!(miri) { 6 } else { 3000 };
const BULK: usize = 5000;

type Queues<'a> = Handle<&'a RefCell<Port>>;

struct Driver<'a> {
    link: Link<Queues<'a>, Queues<'a>, Transfers>,
    bell: &'a Bell,
}

impl Driver<'_> {
    fn block<T>(&self, mut attempt: impl FnMut() -> Result<T, Error>) -> T {
        let mut is_armed = false;
        loop {
            match attempt() {
                Err(Error::WouldBlock) if self.link.recv_mode().is_polled() => thread::yield_now(),
                Err(Error::WouldBlock) if is_armed => {
                    assert!(self.bell.take(PATIENCE), "a wake-up was lost");
                    is_armed = false;
                }
                Err(Error::WouldBlock) => is_armed = self.link.arm().is_ok(),
                result => return result.unwrap(),
            }
        }
    }

    fn receive(&self) -> Vec<u8> {
        let message = self.block(|| self.link.try_recv()).unwrap();
        let mut bytes = vec![0; message.len()];
        message.copy_to(0, &mut bytes);
        bytes
    }

    fn transfer(&self, transfer: &Transfer, note: &[u8]) {
        // SAFETY: the end keeps the memory, and the transfer is finished below.
        self.block(|| unsafe { self.link.try_start(transfer, Some(note)) });
        self.block(|| self.link.try_finish()).unwrap().unwrap();
        self.block(|| self.link.try_flush());
    }
}

fn bytes(round: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (round * 31 + at) as u8).collect()
}

fn message(round: usize) -> Vec<u8> {
    bytes(round, round * 37 % 600)
}

/// Raw pointers to memory that the end keeps.
struct Regions {
    link: Memory,
    peer_ring: Region,
}

// SAFETY: one thread uses them.
unsafe impl Send for Regions {}

/// In each round the connector sends a burst, then WRITEs or READs with a message behind it.
fn converse(port: Port, parts: &Parts, regions: Regions, params: &Params, role: Role) {
    let (port, bulk) = (RefCell::new(port), parts.memory[4].clone());
    // SAFETY: the end keeps all its memory, and the peer's ring.
    let mut setup = unsafe {
        port.borrow_mut().connect(parts.peer, Some(regions.peer_ring));
        Setup::new(Handle(&port), Handle(&port), regions.link, params, role).unwrap()
    };
    // As a connection manager would have it: the peer's receives are posted before HELLO.
    match role {
        Role::Connector => assert!(parts.bells.port().take(PATIENCE)),
        Role::Acceptor => immring_shm::Doorbell::ring(&parts.bells, immring_shm::Sleeper::PeerPort),
    }
    while !setup.poll().unwrap() {
        thread::yield_now();
    }
    let link = setup.finish().with_transfers(Transfers::default());
    let driver = Driver { link, bell: parts.bells.port() };
    let token = Token::new(Remote { addr: 0, key: 2 }, BULK as u64, Access::all());
    for round in 0..ROUNDS {
        let operation = [Operation::Write, Operation::Read][round % 2];
        let burst = (round..).take(round % 12).map(message);
        if role == Role::Connector {
            burst.for_each(|message| driver.block(|| driver.link.try_send(&message)));
            bulk.put(0, &bytes(round, BULK));
            let len = BULK as u64;
            let transfer =
                Transfer { operation, local_addr: 0, local_key: 2, len, token, offset: 0 };
            driver.transfer(&transfer, b"done");
            assert_eq!(bulk.get(0, BULK), bytes(round + round % 2 * 100, BULK));
            assert_eq!(driver.receive(), b"next");
        } else {
            burst.for_each(|message| assert_eq!(driver.receive(), message));
            assert_eq!(driver.receive(), b"done");
            assert_eq!(bulk.get(0, BULK), bytes(round + round % 2 * 100, BULK));
            bulk.put(0, &bytes(round + 101, BULK));
            driver.block(|| driver.link.try_send(b"next"));
        }
    }
    driver.block(|| driver.link.try_close());
    driver.link.stop().unwrap();
}

fn run(notify: Notify) {
    let mut params = Params::new(4096);
    params.notify = notify;
    let mut ends = rig::pair(Layout::new(params.receives, 2048).unwrap(), params.send_depth);
    let [a, b] = ends.each_mut().map(|(_, parts)| {
        let (ring, exposed) = parts.allocate(params.exposed_bytes(), Access::REMOTE_WRITE);
        let (_, private) = parts.allocate(params.private_bytes(), Access::LOCAL_WRITE);
        parts.allocate(BULK, Access::all());
        (ring, Memory { exposed, private })
    });
    let [(port_a, parts_a), (port_b, parts_b)] = ends;
    let ends = [
        (port_a, &parts_a, Regions { link: a.1, peer_ring: b.1.exposed }, Role::Connector),
        (port_b, &parts_b, Regions { link: b.1, peer_ring: a.1.exposed }, Role::Acceptor),
    ];
    thread::scope(|scope| {
        for (port, parts, regions, role) in ends {
            scope.spawn(move || {
                converse(port, parts, regions, &params, role);
                parts.bells.engine().ring();
            });
            scope.spawn(|| while parts.engine.serve() && parts.bells.engine().take(PATIENCE) {});
        }
    });
}

#[test]
fn immediates() {
    run(Notify::Imm);
}

#[test]
fn sends() {
    run(Notify::Send);
}

#[test]
fn polling() {
    run(Notify::Poll);
}
