//! Connecting and accepting.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use immring::{Channel, Config, Connecting, ErrorKind, Listener, Notify, Provider, latest};

use crate::census::{assert_leaves_nothing, pinned_bytes};
use crate::hub::echo_and_close;
use crate::rig::{Rig, join, patient};
use crate::server::Server;
use crate::spy::SPY;
use crate::support::*;

on_devices!(
    unequal_ends_agree_on_the_smaller_sizes,
    ends_that_do_not_fit_are_both_told,
    a_silent_peer_delays_no_other_handshake,
    a_hub_gives_up_on_a_silent_listener_in_time,
);

on_rdma_devices!(a_provider_from_another_crate_is_used);

in_guest!(strangers_pin_a_bounded_amount, twenty_cycles_leak_nothing);

mod deep {
    in_guest!(five_hundred_cycles_leak_nothing);

    fn five_hundred_cycles_leak_nothing(rig: &super::Rig) {
        super::cycle(rig, 500);
    }
}

fn unequal_ends_agree_on_the_smaller_sizes(rig: &Rig) {
    let listener = Listener::bind(rig.any_port(), &rig.config().max_message(1500)).unwrap();
    assert_eq!(kind(listener.accept_timeout(MOMENT)), ErrorKind::TimedOut);
    let (a, b) = join(&listener, &rig.config().ring_size(8192).receives(3));
    for end in [&a, &b] {
        assert_eq!((end.ring_size(), end.max_message()), (8192, 1500));
    }
    both(|| exchange(a, 50), || exchange(b, 50));
}

fn ends_that_do_not_fit_are_both_told(rig: &Rig) {
    let (config, polled) = (rig.small(), rig.small().notify(Notify::Poll));
    let listener = Listener::bind(rig.any_port(), &config).unwrap();
    let (address, accept) = (listener.local_addr(), || kind(listener.accept_timeout(PATIENCE)));
    let mismatch = (ErrorKind::Mismatch, ErrorKind::Mismatch);
    assert_eq!(both(|| kind(Channel::connect(address, &polled)), accept), mismatch);
    assert_eq!(both(|| kind(latest::Writer::<u64>::connect(address, &config)), accept), mismatch);
    let (a, b) = join(&listener, &config);
    assert_works(&a, &b);
}

fn a_provider_from_another_crate_is_used(rig: &Rig) {
    let listener = Listener::bind(rig.any_port(), &rig.small()).unwrap();
    let (a, b) = join(&listener, &rig.small().provider(SPY));
    assert_eq!(a.provider(), "spy");
    assert_eq!(b.provider(), Provider::AUTO.name_for(b.device()).unwrap());
    both(|| exchange(a, 50), || exchange(b, 50));
}

/// Asks to connect, and goes no further. The listener must not be served meanwhile.
fn fall_silent(address: SocketAddr, config: &Config) -> Connecting {
    let mut connecting = Connecting::start(address, config).unwrap();
    while done(connecting.try_finish()).is_none() && readable(&[connecting.as_fd()], 5 * MOMENT) {}
    connecting
}

fn a_silent_peer_delays_no_other_handshake(rig: &Rig) {
    let mut server = Server::new(rig, &rig.sleepy());
    let _silent = fall_silent(server.address, &rig.small());
    let (client, _) = server.connect(&rig.sleepy());
    both(|| server.serve_until(1), || echo_and_close(client));
    assert_eq!(server.endings, [Ok(())]);
}

/// siw takes 10 seconds to withdraw a request that is never answered.
fn a_hub_gives_up_on_a_silent_listener_in_time(rig: &Rig) {
    let silent = Listener::bind(rig.any_port(), &rig.small()).unwrap();
    let mut hub = immring::Hub::new(&rig.small().connect_timeout(10 * MOMENT)).unwrap();
    let start = Instant::now();
    hub.connect(silent.local_addr()).unwrap();
    let event = hub.wait(Some(PATIENCE)).unwrap();
    let immring::Event::ConnectFailed(_, error) = event else { panic!("{event:?}") };
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(start.elapsed() < Duration::from_secs(9), "the hub stood still");
}

fn strangers_pin_a_bounded_amount(rig: &Rig) {
    let config = rig.config().max_handshakes(2);
    let each = config.locked_bytes().unwrap();
    let listener = Listener::bind(rig.any_port(), &config).unwrap();
    let _strangers = [(); 3].map(|()| fall_silent(listener.local_addr(), &rig.small()));
    let before = pinned_bytes();
    let connect = || Channel::connect(listener.local_addr(), &rig.small()).unwrap();
    let (mut most, mut turned_away) = (0, 0);
    let accept = || {
        eventually(|| {
            let outcome = listener.try_accept();
            most = most.max(pinned_bytes().saturating_sub(before));
            turned_away += outcome.as_ref().is_err_and(|error| !error.would_block()) as usize;
            outcome.ok()
        })
    };
    let (server, client) = both(accept, connect);
    assert_works(&patient(server), &patient(client));
    assert_eq!((most / each, turned_away), (2, 2));
}

fn cycle(rig: &Rig, count: usize) {
    let config = rig.config().ring_size(16 << 10);
    let listener = Listener::bind(rig.any_port(), &config).unwrap();
    let serve = || {
        for n in 0..count {
            let channel = patient(listener.accept_timeout(PATIENCE).unwrap());
            assert_eq!(next(&channel), nth(n));
            channel.close().unwrap();
        }
    };
    let visit = || {
        for n in 0..count {
            let channel = patient(Channel::connect(listener.local_addr(), &config).unwrap());
            channel.send(&nth(n)).unwrap();
            channel.close().unwrap();
        }
    };
    // The connection manager opens the device at first use, and keeps it.
    drop(join(&listener, &config));
    assert_leaves_nothing(|| _ = both(serve, visit));
}

fn twenty_cycles_leak_nothing(rig: &Rig) {
    cycle(rig, 20);
}
