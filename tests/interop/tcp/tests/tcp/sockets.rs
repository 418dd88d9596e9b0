//! Conformance, addresses and descriptors.

use std::fs;
use std::net::TcpListener;

use immring::{Channel, ErrorKind, Event, Hub, Listener, Mode, Notify, Transport};
use immring_conformance::transport::TransportHarness;
use immring_core::provider::Capabilities;

use crate::support::*;

#[test]
fn conforms() {
    let capabilities = Capabilities::IMMEDIATE | Capabilities::ATOMICS;
    let mut harness = TransportHarness::new(Transport::TCP.network(), LOOPBACK, capabilities);
    immring_conformance::run(&mut harness);
}

#[test]
fn each_notify_mode_works_on_both_families() {
    let modes =
        [(Notify::Auto, Mode::Imm), (Notify::Send, Mode::Send), (Notify::Poll, Mode::Marker)];
    for address in [LOOPBACK, "[::1]:0"] {
        for (notify, mode) in modes {
            let config = config().notify(notify);
            let (a, b) = join(&Listener::bind(address, &config).unwrap(), &config);
            assert_eq!((a.provider(), a.send_mode(), a.has_atomics()), ("tcp", mode, true));
            assert_eq!((a.local_addr(), a.peer_addr()), (b.peer_addr(), b.local_addr()));
            let (a, b) = converse(a, b, 30);
            close_both(a, b);
        }
    }
}

#[test]
fn a_port_that_is_free_refuses_and_one_that_is_taken_is_named() {
    let taken = TcpListener::bind(LOOPBACK).unwrap();
    let address = taken.local_addr().unwrap();
    let error = Listener::bind(address, &config()).unwrap_err();
    assert!(error.to_string().contains("in use"), "{error}");
    // The port of a connected socket is the test's own, and nothing listens on it.
    let connected = std::net::TcpStream::connect(address).unwrap();
    let error = Channel::connect(connected.local_addr().unwrap(), &config()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused, "{error}");
}

#[test]
fn a_channel_in_a_hub_holds_one_descriptor() {
    const PAIRS: usize = 20;
    if !alone() {
        return;
    }
    let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    // The first channel of a process also starts the thread.
    drop(pair(&config()));
    let mut hub = Hub::new(&config().ring_size(4096)).unwrap();
    let address = hub.listen(LOOPBACK).unwrap();
    let before = descriptors();
    (0..PAIRS).for_each(|_| _ = hub.connect(address).unwrap());
    let mut opened = Vec::new();
    while opened.len() < 2 * PAIRS {
        match hub.wait(Some(PATIENCE)).unwrap() {
            Event::Opened(id) => opened.push(id),
            event => assert!(matches!(event, Event::Ready(_)), "{event:?}"),
        }
    }
    assert_eq!(descriptors(), before + 2 * PAIRS);
    opened.into_iter().for_each(|id| assert!(hub.remove(id)));
    assert_eq!(descriptors(), before);
}
