//! Polled delivery, on a device that scatters each WRITE.

use immring_core::provider::{Capabilities, QueuePair};
use immring_core::{Mode, Setup};
use immring_sim::{Side, Transport, open};

use crate::app::{Load, run};
use crate::rig::{Config, Net, Rig};

fn stream(transport: Transport, mode: Mode, messages: u32) {
    let rig = Config::new(transport, mode).ring(1024).unruly(1).connect();
    run(&rig, Load { messages: [messages, 0], longest: 48 });
    let stats = rig.b.stats();
    assert_eq!((stats.messages_received, stats.data_receives), (messages.into(), 0));
}

#[test]
fn a_million_messages_by_marker() {
    stream(Transport::Roce, Mode::Marker, 1_000_000);
    stream(Transport::Iwarp, Mode::Marker, 50_000);
}

#[test]
fn a_million_messages_by_trailer() {
    stream(Transport::Roce, Mode::Trailer, 1_000_000);
    stream(Transport::Iwarp, Mode::Trailer, 50_000);
}

#[test]
fn data_makes_no_completion_at_the_receiver() {
    for config in Config::each().filter(|config| config.mode.is_polled()) {
        let rig = config.connect();
        let before = rig.net.counters(Side::B);
        for nth in 0..50 {
            rig.send(Side::A, &[nth]);
            assert_eq!(rig.recv(Side::B).unwrap(), [nth]);
        }
        assert_eq!(rig.net.counters(Side::B), before);
    }
}

#[test]
fn the_trailer_is_used_only_towards_an_end_that_places_in_order() {
    for promising in Side::BOTH {
        let net = Net::new(Config::new(Transport::Roce, Mode::Marker).unruly(2));
        // Dropping this handle would stop the queue pair, so it lasts as long as the test.
        let (handle, _) = open(net.clone(), promising);
        let mut limits = handle.limits();
        limits.capabilities |= Capabilities::IN_ORDER_PLACEMENT;
        net.fabric().set_limits(promising, limits).unwrap();

        let mut setups = Side::BOTH.map(|side| net.setup(side).unwrap());
        assert_eq!(net.shake_hands(&mut setups), [Ok(true); 2]);
        let [a, b] = setups.map(Setup::finish);
        let rig = Rig { a, b, net };
        let (one, other) = (rig.link(promising), rig.link(promising.peer()));
        assert_eq!([one.recv_mode(), other.send_mode()], [Mode::Trailer; 2]);
        assert_eq!([one.send_mode(), other.recv_mode()], [Mode::Marker; 2]);
        run(&rig, Load::both_ways(2000));
    }
}
