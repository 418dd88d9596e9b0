//! A peer whose host answers is alive, whatever its program does.

use std::time::Duration;

use immring::{Channel, Config, ErrorKind, Listener};

use crate::support::*;

const TIMEOUT: Duration = Duration::from_millis(100);
/// Far more than both sockets hold.
const FLOOD: [usize; 2] = [6, 4 << 20];

fn hasty() -> Config {
    config().peer_timeout(Some(TIMEOUT)).ring_size(32 << 20)
}

#[track_caller]
fn assert_patient(channel: &Channel, timeouts: u32) {
    channel.set_recv_timeout(Some(timeouts * TIMEOUT));
    assert_eq!(channel.recv().unwrap_err().kind(), ErrorKind::TimedOut);
    channel.set_recv_timeout(Some(PATIENCE));
}

#[test]
fn a_stopped_peer_is_not_dead_even_behind_a_closed_window() {
    let [count, len] = FLOOD;
    let message = pattern(3, len);
    if let Some(address) = part() {
        let channel = patient(Channel::connect(address, &hasty()).unwrap());
        (0..count).for_each(|_| assert!(next(&channel) == message));
        return channel.close().unwrap();
    }
    let listener = Listener::bind(LOOPBACK, &hasty()).unwrap();
    let peer = Peer::start(&listener.local_addr().to_string());
    let channel = patient(listener.accept_timeout(PATIENCE).unwrap());
    peer.stop();

    assert_patient(&channel, 5);
    (0..count).for_each(|_| channel.send(&message).unwrap());
    // Long enough for the window probe that Linux does not answer.
    assert_patient(&channel, 20);
    peer.resume();
    channel.close().unwrap();
    peer.assert_succeeds();
}

#[test]
fn a_peer_that_does_not_read_is_not_dead() {
    let (sender, receiver) = pair(&hasty().ring_size(4096));
    sender.set_send_timeout(Some(5 * TIMEOUT));
    let mut sent = 0;
    let error = loop {
        match sender.send(&pattern(sent, 1000)) {
            Ok(()) => sent += 1,
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
    (0..sent).for_each(|nth| assert_eq!(next(&receiver), pattern(nth, 1000)));
    close_both(patient(sender), receiver);
}
