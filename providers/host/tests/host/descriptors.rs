//! What each of a hub's channels holds open.

use std::collections::HashSet;
use std::fs;
use std::net::SocketAddr;

use immring::{Bootstrap, ChannelId, Config, ErrorKind, Event, Hub, Transport};

use crate::rig::Rig;
use crate::support::*;

on_devices!(a_hub_shares_all_that_it_can, each_disconnection_reaches_its_own_channel);

fn hub(rig: &Rig) -> (Hub, SocketAddr) {
    // No tick makes up for a lost event.
    let mut hub = Hub::new(&rig.sleepy()).unwrap();
    let address = hub.listen(rig.any_port()).unwrap();
    (hub, address)
}

/// Connects a hub to itself, and returns both ends.
fn pair(hub: &mut Hub, address: SocketAddr) -> [ChannelId; 2] {
    hub.connect(address).unwrap();
    [(); 2].map(|()| {
        loop {
            match hub.wait(Some(PATIENCE)).unwrap() {
                Event::Opened(id) => break id,
                Event::Ready(_) => {}
                other => panic!("{other:?}"),
            }
        }
    })
}

fn a_hub_shares_all_that_it_can(rig: &Rig) {
    if !alone() {
        return;
    }
    let each = match rig {
        Rig::Device { bootstrap: Bootstrap::Cm, .. } => 0,
        // One socket for each end's bell, and one for its engine's.
        Rig::Software(transport) if transport.to_string() != "tcp" => 2,
        _ => 1,
    };
    let count = || fs::read_dir("/proc/self/fd").unwrap().count();
    let (mut hub, address) = hub(rig);
    pair(&mut hub, address);
    let before = count();
    let pairs = [(); 5].map(|()| pair(&mut hub, address));
    assert_eq!(count() - before, 10 * each);
    pairs.as_flattened().iter().for_each(|&id| assert!(hub.remove(id)));
    assert_eq!(count(), before);
}

#[test]
fn on_tcp_a_channel_holds_only_its_socket() {
    a_hub_shares_all_that_it_can(&Rig::Software(Transport::TCP));
}

fn each_disconnection_reaches_its_own_channel(rig: &Rig) {
    let (mut hub, address) = hub(rig);
    let pairs = [(); 4].map(|()| pair(&mut hub, address));
    let mut ended = HashSet::new();
    for (turn, [gone, left]) in pairs.into_iter().enumerate() {
        hub.remove(gone);
        while !ended.contains(&left) {
            let Event::Ready(id) = hub.wait(Some(PATIENCE)).unwrap() else { panic!() };
            match kind(hub.get(id).unwrap().try_recv()) {
                ErrorKind::WouldBlock => {}
                ErrorKind::Disconnected => _ = ended.insert(id),
                other => panic!("{other:?}"),
            }
        }
        assert_eq!(ended.len(), turn + 1);
    }
}

#[test]
fn the_preset_locks_three_pages() {
    let pages = Config::for_many_channels().locked_bytes().unwrap() / rustix::param::page_size();
    assert!(pages <= 3, "{pages}");
}
