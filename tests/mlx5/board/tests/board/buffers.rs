//! Transfers on static memory give their buffers back, whatever happens.

use std::cell::Cell;
use std::ptr::NonNull;

use immring_core::Error;
use immring_core::buffers::{Buffer, BufferedLink};
use immring_core::provider::{Access, Atomic, Fault, Remote, Status};
use immring_core::transfer::{Operation, Refusal, Token, Transfers};
use immring_mlx5::{Mlx5CompletionQueue, Mlx5QueuePair, Platform, attach};
use immring_mlx5_board::{Board, Software, hand_over, software_barriers};

use crate::{Link, MODES, connect, keep};

const NOT_YET: Fault = Fault::Stop(11);

/// Says whether the host has stopped the queue pair.
#[derive(Clone, Copy)]
struct Mailbox(&'static Cell<bool>);

unsafe impl Platform for Mailbox {
    software_barriers!();

    fn stop(&mut self, _: u32) -> Result<(), Fault> {
        if self.0.get() { Ok(()) } else { Err(NOT_YET) }
    }
}

struct Rig {
    board: Board<'static>,
    link: BufferedLink<Mlx5QueuePair<Mailbox>, Mlx5CompletionQueue<Mailbox>, 2>,
    peer: Link,
    qp: u32,
    stopped: &'static Cell<bool>,
    granted: NonNull<[u8]>,
    token: Token,
}

/// The link, and three buffers that each hold their number.
fn rig() -> (Rig, [Buffer; 3]) {
    let (mut board, links) = connect(MODES[0]);
    let [link, peer] = links.map(hand_over);
    let (qp, stopped, granted) = (link.link.queue, &*keep(Cell::new(false)), board.allocate(64));
    unsafe {
        let grant = board.register(peer.link.queue, granted, Access::all());
        let token = Token::new(Remote { addr: grant.addr, key: grant.key }, 64, Access::all());
        let buffers = [1, 2, 3].map(|number| {
            let mut bytes = board.allocate(32);
            let region = board.register(qp, bytes, Access::LOCAL_WRITE);
            bytes.as_mut().fill(number);
            Buffer::new(bytes.as_mut(), region.addr, region.key)
        });
        let link = attach(&link, Mailbox(stopped)).unwrap();
        let link = BufferedLink::new(link, Transfers::default());
        let peer = attach(&peer, Software).unwrap();
        (Rig { board, link, peer, qp, stopped, granted, token }, buffers)
    }
}

#[test]
fn each_operation_moves_its_range_and_returns_its_buffer() {
    let (Rig { mut board, mut link, peer, granted, token, .. }, [one, two, three]) = rig();
    link.try_start(Operation::Write, one, 0..8, token.part(8..).unwrap(), Some(b"note")).unwrap();
    link.try_start(Operation::Read, two, 4..20, token, None).unwrap();
    let add = Operation::Atomic(Atomic::FetchAdd(0));
    let (error, three) = link.try_start(add, three, 0..8, token, None).unwrap_err();
    assert_eq!((error, link.try_finish().err()), (Error::WouldBlock, Some(Error::WouldBlock)));
    board.step();
    assert_eq!(peer.try_recv().unwrap().unwrap().len(), 4);
    assert_eq!(unsafe { &granted.as_ref()[..24] }, [[0; 8], [1; 8], [0; 8]].concat());

    assert_eq!(*link.try_finish().unwrap().unwrap().buffer, [1; 32]);
    link.try_start(add, three, 8..16, token.part(8..).unwrap(), None).unwrap();
    board.step();
    let [two, three] = [(); 2].map(|()| link.try_finish().unwrap().unwrap());
    assert_eq!((two.outcome, three.outcome), (Ok(()), Ok(())));
    assert_eq!(*two.buffer, [&[2; 4][..], &[0; 8], &[1; 8], &[2; 12]].concat());
    assert_eq!(three.buffer.into_bytes(), [[3; 8], [1; 8], [3; 8], [3; 8]].concat());
    assert!(link.try_finish().unwrap().is_none());
}

#[test]
fn a_refused_transfer_returns_its_buffer_at_once() {
    let (Rig { mut link, token, .. }, [buffer, ..]) = rig();
    let (error, buffer) = link.try_start(Operation::Read, buffer, 0..33, token, None).unwrap_err();
    assert_eq!(error, Error::Refused(Refusal::OutsideBuffer));
    let short = token.part(..8).unwrap();
    let (error, buffer) = link.try_start(Operation::Read, buffer, 0..9, short, None).unwrap_err();
    assert_eq!((error, buffer[0]), (Error::Refused(Refusal::OutsideGrant), 1));
    assert!(link.try_finish().unwrap().is_none());
}

#[test]
fn a_failed_link_returns_its_buffers_once_the_device_has_stopped() {
    for cause in [Error::Disconnected, Error::Device(Status::RemoteAccess)] {
        let (Rig { mut board, mut link, qp, stopped, .. }, [one, two, _]) = rig();
        let forged = Token::new(Remote { addr: 0, key: 7 }, 64, Access::all());
        link.try_start(Operation::Write, one, 0..8, forged, None).unwrap();
        link.try_start(Operation::Read, two, 0..8, forged, None).unwrap();
        if cause == Error::Disconnected {
            link.fail(cause);
        } else {
            board.expect_errors();
            board.step();
        }
        assert_eq!(link.try_finish().err(), Some(Error::Provider(NOT_YET)));
        board.stop(qp);
        stopped.set(true);
        for number in [1, 2] {
            let finished = link.try_finish().unwrap().unwrap();
            assert_eq!((finished.buffer[0], finished.outcome), (number, Err(cause)));
        }
        assert!(link.try_finish().unwrap().is_none());
    }
}
