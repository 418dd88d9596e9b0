//! A platform that has no register, and rings by queue number and index alone.

use std::cell::RefCell;
use std::ptr::NonNull;
use std::rc::Rc;
use std::time::Duration;

use immring_conformance::{End, Expected, Harness, Keys, Shape};
use immring_core::handover::{Area, Invalid};
use immring_core::provider::{Access, CompletionQueue, Fault, QueuePair};
use immring_core::{Notify, Params};
use immring_mlx5::{IndexDoorbell, Mlx5CompletionQueue, Mlx5QueuePair, Platform, attach};
use immring_mlx5_board::{Board, Software, hand_over, params, software_barriers};

use crate::{MODES, board, connect, message};

#[derive(Clone)]
struct OnNic(Rc<RefCell<Board<'static>>>);

unsafe impl Platform for OnNic {
    software_barriers!();

    fn index_doorbell(&self) -> Option<&dyn IndexDoorbell> {
        Some(self)
    }

    unsafe fn write_doorbell(&self, _: NonNull<u64>, _: u64) {
        panic!("there is no register");
    }

    unsafe fn write_block(&self, _: NonNull<[u64; 8]>, _: NonNull<[u64; 8]>) {
        panic!("there is no BlueFlame");
    }

    fn stop(&mut self, queue_pair: u32) -> Result<(), Fault> {
        self.0.borrow_mut().stop(queue_pair);
        Ok(())
    }
}

impl IndexDoorbell for OnNic {
    fn ring(&self, queue_pair: u32, producer: u16) {
        self.0.borrow_mut().ring(queue_pair, producer);
    }

    fn arm(&self, completion_queue: u32, consumer: u32, sequence: u8) {
        self.0.borrow_mut().arm(completion_queue, consumer, sequence);
    }
}

struct Port {
    nic: OnNic,
    qp: Mlx5QueuePair<OnNic>,
    /// `None` if it reports to another's.
    cq: Option<Mlx5CompletionQueue<OnNic>>,
}

impl Port {
    fn new(nic: &OnNic, shape: Shape, beside: Option<u32>) -> Self {
        let mut sizes = Params::new(4096).with_send_depth(shape.send_depth);
        (sizes.receives, sizes.max_inline) = (shape.recv_depth, shape.max_inline);
        let mut board = nic.0.borrow_mut();
        let mut cq = board.create_cq(2 * sizes.completions());
        let mut qp = board.create_qp(beside.unwrap_or(cq.number), &sizes);
        (qp.register, cq.register) = (0, 0);
        let qp = unsafe { Mlx5QueuePair::attach(&qp, nic.clone()) }.unwrap();
        let cq = unsafe { Mlx5CompletionQueue::attach(&cq, nic.clone()) }.unwrap();
        Self { nic: nic.clone(), qp, cq: beside.is_none().then_some(cq) }
    }

    fn pair(nic: &OnNic, shape: Shape, beside: Option<u32>) -> [Self; 2] {
        let ends = [Self::new(nic, shape, beside), Self::new(nic, shape, None)];
        nic.0.borrow_mut().join(ends[0].qp.id(), ends[1].qp.id());
        ends
    }

    fn cq_number(&self) -> u32 {
        self.cq.as_ref().unwrap().describe().number
    }
}

impl End for Port {
    fn queue(&mut self) -> &mut dyn QueuePair {
        &mut self.qp
    }

    fn completions(&mut self) -> &mut dyn CompletionQueue {
        self.cq.as_mut().unwrap()
    }

    unsafe fn register(&mut self, start: *mut u8, len: usize, access: Access) -> Keys {
        let bytes = NonNull::slice_from_raw_parts(NonNull::new(start).unwrap(), len);
        let region = unsafe { self.nic.0.borrow_mut().register(self.qp.id(), bytes, access) };
        Keys { addr: region.addr, local: region.key, remote: region.key }
    }

    fn deregister(&mut self, keys: Keys) {
        self.nic.0.borrow_mut().deregister(keys.local);
    }

    fn progress(&mut self) {
        self.nic.0.borrow_mut().step();
    }

    fn wait(&mut self, _: Duration) -> bool {
        let woken = self.nic.0.borrow_mut().take_event(self.cq_number());
        if woken {
            self.completions().event_received();
        }
        woken
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.qp.stop().unwrap();
        }
    }
}

/// Each connection has a board of its own.
struct Boards;

impl Harness for Boards {
    type End = Port;

    fn expected(&self) -> Expected {
        Expected { capabilities: board::<1>().capabilities(), shares_completion_queues: true }
    }

    fn is_stepped(&self) -> bool {
        true
    }

    fn connect(&mut self, shape: Shape) -> [Port; 2] {
        let mut board = board::<4>();
        board.expect_errors();
        Port::pair(&OnNic(Rc::new(board.into())), shape, None)
    }

    fn connect_beside(&mut self, host: &mut Port, shape: Shape) -> Option<[Port; 2]> {
        Some(Port::pair(&host.nic, shape, Some(host.cq_number())))
    }
}

#[test]
fn it_passes_the_conformance_suite() {
    immring_conformance::run(&mut Boards);
}

#[test]
fn a_handed_over_link_needs_no_view_of_the_registers() {
    let (mut board, [link, peer]) = connect(MODES[0]);
    let mut description = hand_over(link);
    let is_register = |area| matches!(area, Area::Doorbell | Area::ArmRegister);
    description.translate(|area, at, _| Some(if is_register(area) { 0 } else { at })).unwrap();
    assert_eq!(
        unsafe { attach(&description, Software) }.err(),
        Some(Invalid::Null(Area::Doorbell))
    );

    board.skip_to(description.queues.qp.number, description.queues.qp.send_posted as u16);
    let nic = OnNic(Rc::new(board.into()));
    let link = unsafe { attach(&description, nic.clone()) }.unwrap();
    for message in (0..20 * params(Notify::Imm).send_depth as usize).map(message) {
        link.try_send(&message).unwrap();
        nic.0.borrow_mut().step();
        assert!(unsafe { peer.try_recv().unwrap().unwrap().as_bytes() == message });
        peer.poll().unwrap();
        nic.0.borrow_mut().step();
    }
    assert_eq!(hand_over(link).queues.qp.register, 0);
}
