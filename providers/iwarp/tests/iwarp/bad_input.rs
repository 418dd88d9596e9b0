//! Each breach ends the connection with its Terminate and its error, and touches nothing.

use immring_core::Role;
use immring_core::provider::{Access, Event, Flags, QueuePair, Remote, Source, Status};
use immring_iwarp::{Breach, Denied, Failure, Terminate};

use crate::frames::{
    SINK, atomic, frame, hex, read, sealed, send, split, tagged, terminate, untagged, write,
};
use crate::rig::{Lone, MEMORY};

type Case = (fn(&mut Lone) -> Vec<u8>, Breach, [u8; 2]);

const ADD: [u64; 4] = [1, 0, 0, !0];

fn forged(end: &Lone) -> Remote {
    Remote { key: end.key + 16, ..end.remote(0) }
}

fn without(end: &Lone, right: Access) -> Remote {
    end.register(0, 64, Access::all() - right)
}

/// Has the end ask for 8 bytes, and returns where it wants them.
fn reading(end: &mut Lone) -> Remote {
    let into = end.local(64, 8);
    // SAFETY: the queue has room, and the memory is the end's own.
    unsafe { end.queue.read(SINK, into, Flags::SIGNALLED) };
    end.queue.ring().unwrap();
    end.remote(64)
}

fn receiving(end: &mut Lone, frame: Vec<u8>) -> Vec<u8> {
    end.post_recv(0, 4);
    frame
}

const CASES: &[Case] = &[
    (|end| write(forged(end), b"x"), Breach::Write(Denied::Key), [0x11, 0]),
    (|end| write(Remote { key: 0, ..end.remote(0) }, b"x"), Breach::Write(Denied::Key), [0x11, 0]),
    (|end| write(end.remote(MEMORY - 1), b"xy"), Breach::Write(Denied::Bounds), [0x11, 1]),
    (|end| write(end.remote(0).offset(!0), b"xy"), Breach::Write(Denied::Bounds), [0x11, 1]),
    (
        |end| write(Remote { addr: !0, key: end.key }, b"xy"),
        Breach::Write(Denied::Bounds),
        [0x11, 1],
    ),
    (|end| write(without(end, Access::REMOTE_WRITE), b"x"), Breach::Write(Denied::Rights), [1, 2]),
    (|end| read(1, forged(end), 1), Breach::Read(Denied::Key), [1, 0]),
    (|end| read(1, end.remote(0), u32::MAX), Breach::Read(Denied::Bounds), [1, 1]),
    (|end| read(1, without(end, Access::REMOTE_READ), 1), Breach::Read(Denied::Rights), [1, 2]),
    (|end| atomic(1, 0, end.remote(MEMORY), ADD), Breach::Read(Denied::Bounds), [1, 1]),
    (
        |end| atomic(1, 0, without(end, Access::REMOTE_ATOMIC), ADD),
        Breach::Read(Denied::Rights),
        [1, 2],
    ),
    (|end| atomic(1, 0, end.remote(4), ADD), Breach::Misaligned, [2, 7]),
    (|end| atomic(1, 1, end.remote(0), ADD), Breach::Opcode, [2, 6]),
    (|_| send(1, b"x"), Breach::NoReceive, [0x12, 2]),
    (|_| untagged(0x4148, [0, 1, 0], &[1; 8]), Breach::NoReceive, [0x12, 2]),
    (|end| receiving(end, send(1, b"hello")), Breach::TooLong, [0x12, 5]),
    (|end| receiving(end, send(0, b"x")), Breach::MessageNumber, [0x12, 3]),
    (|end| receiving(end, send(2, b"x")), Breach::MessageNumber, [0x12, 3]),
    (|end| read(2, end.remote(0), 1), Breach::MessageNumber, [0x12, 3]),
    (|end| receiving(end, untagged(0x4143, [1, 1, 0], b"x")), Breach::Queue, [0x12, 1]),
    (|end| receiving(end, untagged(0x4143, [!0, 1, 0], b"x")), Breach::Queue, [0x12, 1]),
    (|end| receiving(end, untagged(0x4143, [0, 1, 1], b"x")), Breach::Offset, [0x12, 4]),
    (|end| tagged(0xc240, end.remote(0), b"x"), Breach::DdpVersion { tagged: true }, [0x11, 4]),
    (|_| untagged(0x4043, [0, 1, 0], b"x"), Breach::DdpVersion { tagged: false }, [0x12, 6]),
    (|end| tagged(0xc180, end.remote(0), b"x"), Breach::RdmapVersion, [2, 5]),
    (|end| tagged(0xc143, end.remote(0), b"x"), Breach::Opcode, [2, 6]),
    (|end| receiving(end, untagged(0x4144, [0, 1, 0], b"x")), Breach::Opcode, [2, 6]),
    (|_| untagged(0x414f, [0, 1, 0], b""), Breach::Opcode, [2, 6]),
    (|_| frame(&[]), Breach::FrameLength, [2, 7]),
    (|_| frame(&[&hex("c140 00000001")]), Breach::FrameLength, [2, 7]),
    (|_| untagged(0x4141, [1, 1, 0], &[0; 27]), Breach::FrameLength, [2, 7]),
    (|_| untagged(0x4141, [1, 1, 0], &[0; 60_000]), Breach::FrameLength, [2, 7]),
    (|_| untagged(0x0141, [1, 1, 0], &[0; 28]), Breach::FrameLength, [2, 7]),
    (|end| tagged(0xc142, end.remote(0), b"x"), Breach::Response, [2, 7]),
    (|end| tagged(0xc142, reading(end), b"seven.."), Breach::Response, [2, 7]),
    (|end| tagged(0x8142, reading(end), b"nine....."), Breach::Response, [2, 7]),
    (|end| tagged(0xc142, reading(end).offset(8), b"eight..."), Breach::Response, [2, 7]),
    (
        |end| {
            reading(end);
            untagged(0x414b, [3, 1, 0], &hex("00000000 0101010101010101"))
        },
        Breach::Response,
        [2, 7],
    ),
];

#[track_caller]
fn assert_refused(mut end: Lone, breach: Breach, reason: [u8; 2]) {
    assert_eq!(end.failure(), Some(breach.into()));
    assert_eq!(terminate(&end.said()), reason, "{breach:?}");
    assert!(end.output.borrow().is_shut && end.is_untouched(), "{breach:?}");
    assert_eq!(end.events(), [Event::Failed(Failure::from(breach).status())]);
}

#[test]
fn each_breach_is_refused_and_nothing_behind_it_is_executed() {
    for &(case, breach, reason) in CASES {
        for (crc, chunk) in [(false, usize::MAX), (false, 1), (true, usize::MAX), (true, 1)] {
            let mut end = Lone::opened(Role::Connector, crc);
            let bytes = [case(&mut end), write(end.remote(0), b"later")].map(sealed).concat();
            bytes.chunks(chunk).for_each(|part| end.hear(part));
            assert_refused(end, breach, reason);
        }
    }
}

/// A polled ring or marker would be delivered as soon as it was placed.
#[test]
fn no_byte_of_a_damaged_frame_is_ever_placed() {
    // Damage to the length moves the CRC, which zeros then stand in for.
    let filler = [0; 1 << 15];
    for bit in 0..8 * write(SINK, b"marker").len() {
        let end = Lone::opened(Role::Acceptor, true);
        let mut bytes = sealed(write(end.remote(4096), b"marker"));
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes.chunks(1).chain([&filler[..]]).for_each(|part| end.hear(part));
        assert_refused(end, Breach::Crc, [0x20, 2]);
    }
}

#[test]
fn a_frame_that_cannot_be_held_for_its_crc_is_refused() {
    let end = Lone::opened(Role::Acceptor, true);
    end.nic.0.socket.borrow_mut().staging.truncate(100);
    end.hear(&sealed(write(end.remote(0), &[0; 80])));
    assert_eq!(end.failure(), None);
    end.hear(&sealed(write(end.remote(0), &[1; 81])));
    assert_refused(end, Breach::FrameLength, [2, 7]);
}

#[test]
fn responses_that_wait_are_bounded_and_those_owed_still_leave() {
    let end = Lone::opened(Role::Acceptor, false);
    end.output.borrow_mut().capacity = 0;
    (1..=32).for_each(|number| end.hear(&read(number, end.remote(0), 1)));
    assert_eq!(end.failure(), None);
    end.hear(&atomic(33, 0, end.remote(0), ADD));
    end.output.borrow_mut().capacity = usize::MAX;
    end.nic.serve();
    assert_eq!(split(end.output.borrow_mut().bytes.make_contiguous()).len(), 33);
    assert_refused(end, Breach::TooManyReads, [0x12, 2]);
}

#[test]
fn a_frame_that_has_begun_is_finished_before_the_terminate() {
    let mut end = Lone::opened(Role::Connector, false);
    end.output.borrow_mut().capacity = 100;
    let long = Source::Registered(end.local(0, 200_000));
    // SAFETY: the queue has room, and the memory is the end's own.
    unsafe { end.queue.write(long, SINK, None, Flags::SIGNALLED) };
    end.queue.ring().unwrap();
    end.hear(&send(1, b"x"));
    end.output.borrow_mut().capacity = usize::MAX;
    end.nic.serve();
    assert_eq!(split(end.output.borrow_mut().bytes.make_contiguous()).len(), 2);
    assert_refused(end, Breach::NoReceive, [0x12, 2]);
}

#[test]
fn a_terminate_is_reported_after_what_came_before_it_and_gets_no_answer() {
    for (layer, kind, code, status) in [
        (1, 1, 0, Status::RemoteAccess),
        (0, 1, 2, Status::RemoteAccess),
        (1, 2, 2, Status::ReceiverNotReady),
        (0, 2, 6, Status::RemoteInvalidRequest),
        (2, 0, 2, Status::RemoteAborted),
    ] {
        let mut end = Lone::opened(Role::Connector, false);
        end.post_recv(0, 4);
        let last = untagged(0x4147, [2, 1, 0], &[layer << 4 | kind, code, 0, 0]);
        end.hear(&[send(1, b"bye"), last].concat());
        assert_eq!(end.events(), [Event::Received(3), Event::Failed(status)]);
        assert_eq!(end.failure(), Some(Failure::Terminated(Terminate { layer, kind, code })));
        assert_eq!(end.said(), []);
    }
}

#[test]
fn a_stream_that_cannot_be_written_is_still_read_to_its_end() {
    let mut end = Lone::opened(Role::Connector, false);
    end.output.borrow_mut().is_shut = true;
    reading(&mut end);
    end.post_recv(0, 4);
    end.post_recv(8, 4);
    assert_eq!(end.events(), []);
    end.hear(&[&send(1, b"one"), &send(2, b"cut")[..22]].concat());
    end.input.borrow_mut().is_shut = true;
    assert_eq!(end.events(), [Event::Received(3), Event::Failed(Status::Flushed)]);
    assert_eq!(end.failure(), Some(Failure::Closed));
}
