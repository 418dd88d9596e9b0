//! Chooses the device, port, GID and MTU that rdma_cm would otherwise have chosen.

use std::net::IpAddr;

use super::frame::Address;
use crate::connect::fabric::keys_match;
use crate::{Error, Gid, GidKind, LinkLayer, Options, Port, PortState, Result};

/// This end's way onto the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub(super) port: u8,
    pub(super) gid_index: u8,
    pub(super) pkey_index: u16,
    pub(super) address: Address,
}

/// How well a GID suits the TCP connection's local address. Less is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    SameAddress,
    SameFamily,
    OtherFamily,
    InfiniBand,
    /// Link-local, RoCE v1 or another network namespace's: it may well not reach the peer, so the
    /// user must ask for it.
    Unroutable,
}

fn fit(port: &Port, gid: &Gid, source: IpAddr) -> Fit {
    let address = gid.address.to_canonical();
    let link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    match gid.kind {
        _ if port.link_layer == LinkLayer::InfiniBand => Fit::InfiniBand,
        _ if gid.is_foreign() => Fit::Unroutable,
        GidKind::RoceV2 if address == source => Fit::SameAddress,
        GidKind::RoceV2 if !link_local && address.is_ipv4() == source.is_ipv4() => Fit::SameFamily,
        GidKind::RoceV2 if !link_local => Fit::OtherFamily,
        _ => Fit::Unroutable,
    }
}

/// Picks among the ports of named devices, and gives the index of the device. It never guesses
/// between two Ethernet addresses, or between two devices.
pub(super) fn choose(
    devices: &[(&str, Vec<Port>)],
    source: IpAddr,
    options: &Options,
) -> Result<(usize, Route)> {
    let source = source.to_canonical();
    let entries = || {
        let ports = devices
            .iter()
            .enumerate()
            .flat_map(|(at, (_, ports))| ports.iter().map(move |port| (at, port)));
        ports.flat_map(|(at, port)| port.gids.iter().map(move |gid| (at, port, gid)))
    };
    let mut usable: Vec<_> = entries()
        .filter(|(_, port, _)| port.state == PortState::Active)
        .filter(|(_, port, _)| options.port.is_none_or(|number| number == port.number))
        .filter(|(_, _, gid)| options.gid_index.is_none_or(|index| index == gid.index))
        // A queue pair's address vector has eight bits for the index.
        .filter(|(_, _, gid)| gid.index <= u8::MAX.into())
        .map(|(at, port, gid)| (fit(port, gid, source), at, port, gid))
        .filter(|&(fit, ..)| fit != Fit::Unroutable || options.gid_index.is_some())
        .collect();
    usable.sort_by_key(|&(fit, at, port, gid)| (fit, at, port.number, gid.index));

    let chosen = usable.first().filter(|&&(best, at, _, gid)| {
        let mut rivals = usable.iter().filter(|rival| rival.0 == best);
        match best {
            Fit::SameAddress => true,
            Fit::InfiniBand => rivals.all(|rival| rival.1 == at),
            _ => rivals.all(|rival| rival.1 == at && rival.3.address == gid.address),
        }
    });
    let Some(&(_, at, port, gid)) = chosen else {
        let describe = |(at, port, gid): (usize, &Port, &Gid)| {
            format!("{} port {} ({}) {gid}", devices[at].0, port.number, port.state)
        };
        let candidates: Vec<_> = entries().map(describe).collect();
        if candidates.is_empty() {
            let advice = "no port has a GID; bring a link up and give it an address".into();
            return Err(Error::NoDeviceForAddress { address: source, advice });
        }
        return Err(Error::NoRoute { address: source, candidates });
    };
    let address = Address {
        gid: gid.address,
        lid: port.lid,
        mtu: options.mtu.map_or(port.mtu, |bound| bound.min(port.mtu)),
        kind: gid.kind,
        needs_global_header: port.needs_global_header,
        pkey: 0,
    };
    Ok((at, Route { port: port.number, gid_index: gid.index as u8, pkey_index: 0, address }))
}

impl Route {
    /// Why no packet could pass between this route and the peer's, if that is plain.
    pub(super) fn mismatch(&self, peer: &Address) -> Option<String> {
        let own = &self.address;
        if own.pkey != 0 && peer.pkey != 0 && !keys_match(own.pkey, peer.pkey) {
            return Some(format!(
                "this end's partition key is {:#06x} and the peer's is {:#06x}; choose one \
                 partition on both, of which at least one port is a full member",
                own.pkey, peer.pkey
            ));
        }
        let (ours, theirs) = (own.gid.to_canonical(), peer.gid.to_canonical());
        let same_family = own.kind != GidKind::RoceV2 || ours.is_ipv4() == theirs.is_ipv4();
        (own.kind != peer.kind || !same_family).then(|| {
            format!(
                "this end's GID is {ours} ({}) and the peer's is {theirs} ({}); choose a device \
                 and GID index of one kind and IP version on both",
                own.kind, peer.kind
            )
        })
    }

    /// Whether packets to the peer are addressed by GID. Within an InfiniBand subnet, the LID is
    /// enough.
    pub(super) fn is_global(&self, peer: &Address) -> bool {
        let own = &self.address;
        own.kind != GidKind::InfiniBand
            || own.needs_global_header
            || peer.needs_global_header
            || own.gid.octets()[..8] != peer.gid.octets()[..8]
    }
}

#[cfg(test)]
mod tests {
    use GidKind::{InfiniBand, RoceV1, RoceV2};

    use super::*;
    use crate::Mtu;

    const TABLE: [(&str, GidKind); 7] = [
        ("fe80::1", RoceV1),
        ("fe80::1", RoceV2),
        ("::ffff:192.0.2.1", RoceV1),
        ("::ffff:192.0.2.1", RoceV2),
        ("::ffff:192.0.2.2", RoceV2),
        ("2001:db8::1", RoceV1),
        ("2001:db8::1", RoceV2),
    ];

    fn port(number: u8, table: &[(&str, GidKind)]) -> Port {
        let gid = |(index, &(address, kind)): (u32, &(&str, GidKind))| Gid {
            index,
            address: address.parse().unwrap(),
            kind,
            interface: Some("eth0".into()),
        };
        let infiniband = table[0].1 == InfiniBand;
        Port {
            number,
            state: PortState::Active,
            link_layer: if infiniband { LinkLayer::InfiniBand } else { LinkLayer::Ethernet },
            mtu: Mtu::new(2048).unwrap(),
            lid: 7,
            needs_global_header: false,
            gids: (0..).zip(table).map(gid).collect(),
        }
    }

    fn pick(ports: &[Port], source: &str, options: &Options) -> Result<Route> {
        choose(&[("nic0", ports.to_vec())], source.parse().unwrap(), options).map(|found| found.1)
    }

    fn default_pick(table: &[(&str, GidKind)], source: &str) -> Result<Route> {
        pick(&[port(1, table)], source, &Options::default())
    }

    #[test]
    fn no_unroutable_gid_beats_the_v2_entry_of_the_source_address() {
        for order in 0..5040 {
            let (mut table, mut digits) = (TABLE, order);
            for place in 1..table.len() {
                table.swap(place, digits % (place + 1));
                digits /= place + 1;
            }
            for (source, gid) in [
                ("192.0.2.1", "::ffff:192.0.2.1"),
                ("::ffff:192.0.2.2", "::ffff:192.0.2.2"),
                ("2001:db8::1", "2001:db8::1"),
                ("fe80::1", "fe80::1"),
            ] {
                let route = default_pick(&table, source).unwrap();
                assert_eq!(table[usize::from(route.gid_index)], (gid, RoceV2));
            }
        }
    }

    #[test]
    fn tcp_on_another_network_takes_the_only_routable_entry() {
        assert_eq!(default_pick(&TABLE[..4], "127.0.0.1").unwrap().gid_index, 3);
        assert_eq!(default_pick(&TABLE[..4], "::1").unwrap().gid_index, 3);
        assert_eq!(default_pick(&TABLE, "::1").unwrap().gid_index, 6);
    }

    #[test]
    fn doubt_or_only_unroutable_gids_list_the_candidates() {
        for table in [&TABLE[..], &TABLE[..3]] {
            let error = default_pick(table, "127.0.0.1").unwrap_err();
            assert!(
                matches!(&error, Error::NoRoute { candidates, .. } if candidates.len() == table.len())
            );
            assert!(error.to_string().contains("nic0 port 1 (active) GID 2 (192.0.2.1, RoCE v1)"));
        }
    }

    #[test]
    fn another_namespaces_gid_is_chosen_only_by_its_index() {
        let mut ports = [port(1, &TABLE[3..5])];
        ports[0].gids[0].interface = None;
        let with = |ports: &[Port], gid_index| {
            pick(ports, "192.0.2.1", &Options { gid_index, ..Options::default() })
        };
        assert_eq!(with(&ports, None).unwrap().gid_index, 1);
        assert_eq!(with(&ports, Some(0)).unwrap().gid_index, 0);
        ports[0].gids.pop();
        assert!(with(&ports, None).unwrap_err().to_string().contains("no interface here"));
    }

    #[test]
    fn the_source_address_picks_the_device_and_port() {
        let second = vec![port(1, &TABLE[..2]), port(2, &TABLE[4..])];
        let devices = [("nic0", vec![port(1, &TABLE[..4])]), ("nic1", second)];
        let choose = |source: &str| choose(&devices, source.parse().unwrap(), &Options::default());
        let (device, route) = choose("192.0.2.2").unwrap();
        assert_eq!((device, route.port, route.gid_index), (1, 2, 0));
        assert!(matches!(choose("127.0.0.1"), Err(Error::NoRoute { .. })));
    }

    #[test]
    fn infiniband_takes_the_first_active_port() {
        let mut ports = [1, 2, 3].map(|number| port(number, &[("fe80::2", InfiniBand)]));
        ports[0].state = PortState::Down;
        let on = |port| pick(&ports, "192.0.2.1", &Options { port, ..Options::default() });
        assert_eq!(on(None).unwrap().port, 2);
        assert_eq!(on(Some(3)).unwrap().port, 3);
        assert!(on(Some(1)).unwrap_err().to_string().contains("port 1 (down)"));
    }

    #[test]
    fn overrides_win_but_cannot_raise_the_mtu() {
        let with = |gid_index, mtu| {
            let options = Options { gid_index, mtu: Mtu::new(mtu), ..Options::default() };
            let route = pick(&[port(1, &TABLE)], "192.0.2.1", &options).ok()?;
            Some((route.gid_index, route.address.mtu.bytes()))
        };
        assert_eq!(with(Some(0), 512), Some((0, 512)));
        assert_eq!(with(None, 4096), Some((3, 2048)));
        assert_eq!(with(Some(7), 512), None);
    }

    #[test]
    fn only_like_gids_talk() {
        let [v4, v6] = ["192.0.2.1", "2001:db8::1"].map(|ip| default_pick(&TABLE, ip).unwrap());
        let [ib, near, far] = ["fe80::2", "fe80::3", "fec0::3"]
            .map(|gid| default_pick(&[(gid, InfiniBand)], "::1").unwrap());
        assert_eq!(v4.mismatch(&v4.address), None);
        assert!(v4.mismatch(&v6.address).is_some() && v6.mismatch(&ib.address).is_some());
        assert!(v4.is_global(&v4.address) && ib.is_global(&far.address));
        assert!(!ib.is_global(&near.address));
        assert!(ib.is_global(&Address { needs_global_header: true, ..near.address }));
    }
}
