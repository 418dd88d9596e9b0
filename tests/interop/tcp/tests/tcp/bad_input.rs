//! Raw peers against a real listener, which goes on after each.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use immring::{Channel, Error, ErrorKind, Listener};
use immring_core::provider::Remote;
use immring_iwarp::{Breach, Denied, Failure};

use crate::frames::*;
use crate::support::*;

/// It promises a keepalive after 2 quiet seconds.
const ACCEPTED: &[u8] = b"MPA ID Rep Frame\x10\x02\x00\x0c\x00\x20\x00\x20imka\0\0\0\x02";

fn dial(listener: &Listener, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(listener.local_addr()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

/// All that arrives before the connection is closed or reset.
fn rest(mut stream: TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    bytes
}

fn failure(error: &Error) -> Option<Failure> {
    error.get_ref()?.downcast_ref().copied()
}

fn assert_goes_on(listener: &Listener) {
    let (a, b) = join(listener, &config());
    converse(a, b, 2);
}

#[test]
fn a_stranger_gets_a_typed_error_and_the_listener_goes_on() {
    let listener = Listener::bind(LOOPBACK, &config()).unwrap();
    let markers = [&REQUEST[..16], &hex("8001 0000")].concat();
    for (bytes, kind, answer) in [
        (&b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"[..], ErrorKind::Stranger, vec![]),
        (b"PING\r\n", ErrorKind::Stranger, vec![]),
        (
            &markers,
            ErrorKind::Mismatch,
            [&REPLY[..16], &hex("2001 0008"), &ACCEPTED[24..]].concat(),
        ),
        (&[REQUEST, &send(1, b"not a HELLO")].concat(), ErrorKind::Stranger, ACCEPTED.into()),
    ] {
        let stream = dial(&listener, bytes);
        let error = listener.accept_timeout(PATIENCE).unwrap_err();
        assert_eq!((error.kind(), rest(stream)), (kind, answer), "{error}");
    }
    // A health check, and peers that leave midway.
    for bytes in [&[], &REQUEST[..10], REQUEST, &[REQUEST, &send(1, b"cut")[..21]].concat()] {
        dial(&listener, bytes).shutdown(Shutdown::Both).unwrap();
        assert_eq!(listener.accept_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::Disconnected);
    }
    assert_goes_on(&listener);
}

#[test]
fn a_listener_of_another_kind_is_named() {
    let server = TcpListener::bind(LOOPBACK).unwrap();
    let rejection = [&REPLY[..16], &hex("2002 0000")].concat();
    for (answer, kind) in [
        (&b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], ErrorKind::Stranger),
        (&rejection, ErrorKind::ConnectionRefused),
        (b"", ErrorKind::ConnectionRefused),
    ] {
        let (error, ()) = both(
            || Channel::connect(server.local_addr().unwrap(), &config()).unwrap_err(),
            || server.accept().unwrap().0.write_all(answer).unwrap(),
        );
        assert_eq!(error.kind(), kind, "{error}");
    }
}

/// A peer with CRCs that has been through both handshakes and sent one message. Also returns the
/// listener's end, and its ring.
fn greet(listener: &Listener) -> (TcpStream, Channel, Remote) {
    // It offers WRITE+SEND, a ring of 4 KiB, messages of 1 KiB and 8 receives.
    let hello = hex("696d6d72696e6700 01010000 00000002 0000000000001000 00000001
                     00001000 00000400 00000008 00000000");
    let mut stream = dial(listener, &[asking_for_crc(REQUEST), sealed(send(1, &hello))].concat());
    let channel = patient(listener.accept_timeout(PATIENCE).unwrap());
    let (mut reply, mut answer) = ([0; 32], vec![0; send(1, &hello).len()]);
    stream.read_exact(&mut reply).and_then(|()| stream.read_exact(&mut answer)).unwrap();
    assert!(asking_for_crc(ACCEPTED) == reply && sealed(answer.clone()) == answer);
    let addr = u64::from_be_bytes(answer[36..44].try_into().unwrap());
    let key = u32::from_be_bytes(answer[44..48].try_into().unwrap());
    let records = hex("02 00 0000 00000000  00000002 00000001 6869 000000000000");
    stream.write_all(&sealed(send(2, &records))).unwrap();
    (stream, channel, Remote { addr, key })
}

#[test]
fn each_breach_ends_its_channel_with_a_terminate_after_what_was_delivered() {
    type Case = (fn(Remote) -> Vec<u8>, Breach, ErrorKind, [u8; 2]);
    use ErrorKind::{Access, Protocol};
    let cases: [Case; 9] = [
        (|ring| write(ring, b"no CRC"), Breach::Crc, Protocol, [0x20, 2]),
        (|_| sealed(write(SINK, b"x")), Breach::Write(Denied::Key), Access, [0x11, 0]),
        (
            |ring| sealed(write(ring.offset(1 << 40), b"x")),
            Breach::Write(Denied::Bounds),
            Access,
            [0x11, 1],
        ),
        // The key after the ring's opens the channel's private memory.
        (
            |ring| sealed(read(1, Remote { key: ring.key + 1, ..ring }, 1)),
            Breach::Read(Denied::Rights),
            Access,
            [0x01, 2],
        ),
        (|_| sealed(untagged(0x4143, [5, 3, 0], b"x")), Breach::Queue, Protocol, [0x12, 1]),
        (|_| sealed(send(9, b"x")), Breach::MessageNumber, Protocol, [0x12, 3]),
        (|_| sealed(send(3, &[0; 257])), Breach::TooLong, Protocol, [0x12, 5]),
        (
            |_| sealed(untagged(0x4141, [1, 1, 0], &[0; 4000])),
            Breach::FrameLength,
            Protocol,
            [0x02, 7],
        ),
        (
            |ring| (1..=33).flat_map(|number| sealed(read(number, ring, 1))).collect(),
            Breach::TooManyReads,
            Protocol,
            [0x12, 2],
        ),
    ];
    let listener = Listener::bind(LOOPBACK, &config()).unwrap();
    for (case, breach, kind, reason) in cases {
        let (mut stream, channel, ring) = greet(&listener);
        stream.write_all(&case(ring)).unwrap();
        // The application has made no call yet.
        assert_eq!(terminate(&rest(stream)), reason, "{breach}");
        assert_eq!(next(&channel), b"hi");
        let error = channel.recv().unwrap_err();
        assert_eq!((error.kind(), failure(&error)), (kind, Some(breach.into())), "{error}");
    }
    assert_goes_on(&listener);
}

#[test]
fn a_breach_during_the_handshake_fails_only_that() {
    let listener = Listener::bind(LOOPBACK, &config()).unwrap();
    let stream = dial(&listener, &[REQUEST, &send(7, b"x")].concat());
    let error = listener.accept_timeout(PATIENCE).unwrap_err();
    assert_eq!(failure(&error), Some(Breach::MessageNumber.into()), "{error}");
    assert_eq!(terminate(&rest(stream)[ACCEPTED.len()..]), [0x12, 3]);
    assert_goes_on(&listener);
}

#[test]
fn a_reset_loses_nothing_that_had_arrived() {
    let listener = Listener::bind(LOOPBACK, &config()).unwrap();
    let (stream, channel, _) = greet(&listener);
    // Closing with unread bytes resets the connection, and the next write fails.
    channel.send(b"unread").unwrap();
    stream.peek(&mut [0]).unwrap();
    drop(stream);
    _ = channel.send(b"too late");
    assert_eq!(next(&channel), b"hi");
    assert_eq!(channel.recv().unwrap_err().kind(), ErrorKind::Disconnected);
}
