//! A device's ports and their addresses.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use rdma_core_sys as sys;

use crate::interfaces::{self, Interfaces};
use crate::{Context, Result, Transport, os};

/// A port, as it was when asked.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// Whether it carries traffic.
    pub state: PortState,
    /// The kind of cable.
    pub link_layer: LinkLayer,
    /// The largest packet payload in force.
    pub mtu: Mtu,
    /// Its address within an InfiniBand subnet.
    pub lid: u16,
    /// Whether InfiniBand packets need a global header even within the subnet.
    pub needs_global_header: bool,
    /// The entries of its address table that are in use.
    pub gids: Vec<Gid>,
}

/// Whether a port carries traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    Down,
    /// There is a link, which no subnet manager has configured yet.
    Initialising,
    /// It does.
    Active,
}

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// An InfiniBand fabric.
    InfiniBand,
    /// Ethernet, for RoCE or iWARP.
    Ethernet,
}

/// The largest payload of a packet: a power of two from 256 to 4096 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mtu(u16);

impl Mtu {
    /// The MTU of exactly `bytes`, if there is one.
    pub const fn new(bytes: u32) -> Option<Self> {
        match bytes {
            256 | 512 | 1024 | 2048 | 4096 => Some(Self(bytes as u16)),
            _ => None,
        }
    }

    /// Its size.
    pub const fn bytes(self) -> u32 {
        self.0 as u32
    }

    pub(crate) fn to_verbs(self) -> sys::ibv_mtu {
        self.0.ilog2() - 7
    }

    pub(crate) fn from_verbs(code: sys::ibv_mtu) -> Self {
        Self(128 << code.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096))
    }
}

/// An entry of a port's address table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gid {
    /// Its place in the table.
    pub index: u32,
    /// The address. RoCE maps an IPv4 address into IPv6; iWARP stores a MAC address here.
    pub address: Ipv6Addr,
    /// The packet format that it selects.
    pub kind: GidKind,
    /// The network interface that it belongs to, if that is in this network namespace.
    pub interface: Option<String>,
}

/// The packet format that a GID selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GidKind {
    /// InfiniBand. iWARP devices report this too.
    InfiniBand,
    /// Bare Ethernet frames, which no router forwards.
    RoceV1,
    /// UDP over IP.
    RoceV2,
}

impl Context {
    /// Describes every port.
    ///
    /// # Errors
    ///
    /// Those of [`port`](Self::port).
    pub fn ports(&self) -> Result<Vec<Port>> {
        (1..=self.device().port_count).map(|number| self.port(number)).collect()
    }

    /// Describes one port.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if there is no such port, or it cannot be queried.
    pub fn port(&self, number: u8) -> Result<Port> {
        let (port, table_len) = self.query_port(number)?;
        Ok(Port { gids: self.gids(number, table_len)?, ..port })
    }

    /// The same, cheap enough for every handshake, since GIDs take a list of all interfaces.
    pub(crate) fn port_without_gids(&self, number: u8) -> Result<Port> {
        Ok(self.query_port(number)?.0)
    }

    /// Also gives the length of its GID table.
    fn query_port(&self, number: u8) -> Result<(Port, u32)> {
        let mut attr = sys::ibv_port_attr::default();
        // SAFETY: the context is open, and `attr` is writable.
        let code = unsafe { sys::ibv_query_port(self.as_ptr(), number, &mut attr) };
        os::check("query a port", code)?;
        let port = Port {
            number,
            state: match attr.state {
                sys::IBV_PORT_ACTIVE | sys::IBV_PORT_ACTIVE_DEFER => PortState::Active,
                sys::IBV_PORT_INIT | sys::IBV_PORT_ARMED => PortState::Initialising,
                _ => PortState::Down,
            },
            link_layer: match attr.link_layer.into() {
                sys::IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
                _ => LinkLayer::InfiniBand,
            },
            mtu: Mtu::from_verbs(attr.active_mtu),
            lid: attr.lid,
            needs_global_header: u32::from(attr.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0,
            gids: Vec::new(),
        };
        Ok((port, attr.gid_tbl_len.try_into().unwrap_or(0)))
    }

    fn gids(&self, port: u8, table_len: u32) -> Result<Vec<Gid>> {
        let size = size_of::<sys::ibv_gid_entry>();
        let mut entries = vec![sys::ibv_gid_entry::default(); 256];
        let (context, verbs) = (self.as_ptr(), self.verbs());
        // SAFETY: the context is open, and the entries are writable.
        let found = unsafe {
            (verbs._ibv_query_gid_table)(context, entries.as_mut_ptr(), entries.len(), 0, size)
        };
        if let Ok(found) = usize::try_from(found) {
            entries.truncate(found);
            entries.retain(|entry| entry.port_num == port.into());
        } else {
            // That call fails outright if there are more entries, or if one is unreadable.
            let query = |index| {
                let (query, mut entry) = (verbs._ibv_query_gid_ex, Default::default());
                // SAFETY: the context is open, and `entry` has `size` writable bytes.
                let code = unsafe { query(context, port.into(), index, &mut entry, 0, size) };
                (code == 0).then_some(entry)
            };
            entries = (0..table_len).filter_map(query).collect();
        }
        let here = match Interfaces::list() {
            // A sandbox may forbid netlink, which the TCP bootstrap can do without.
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => None,
            listed => Some(listed?),
        };
        let transport = self.device().transport;
        let gids = entries.iter().map(|entry| Gid::from_verbs(entry, transport, here.as_ref()));
        Ok(gids.filter(|gid| !gid.address.is_unspecified()).collect())
    }
}

impl Port {
    /// The IP addresses by which rdma_cm reaches it, apart from link-local ones. An InfiniBand
    /// port's are on IPoIB interfaces.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if the interfaces cannot be listed.
    pub fn ip_addresses(&self) -> Result<Vec<IpAddr>> {
        Ok(self.addresses_among(&Interfaces::list()?))
    }

    fn addresses_among(&self, here: &Interfaces) -> Vec<IpAddr> {
        here.addresses(|name| {
            self.gids.iter().any(|gid| match self.link_layer {
                LinkLayer::InfiniBand => here.on_infiniband(gid.address).any(|it| it == name),
                LinkLayer::Ethernet => gid.interface.as_deref() == Some(name),
            })
        })
    }
}

impl Gid {
    fn from_verbs(entry: &sys::ibv_gid_entry, on: Transport, here: Option<&Interfaces>) -> Self {
        // SAFETY: any bytes are a GID.
        let address = Ipv6Addr::from(unsafe { entry.gid.raw });
        let kind = match entry.gid_type {
            sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => GidKind::InfiniBand,
        };
        let hint = interfaces::name(entry.ndev_ifindex);
        let hint = hint.as_deref();
        let interface = here.map_or(hint, |here| match kind {
            _ if on == Transport::Iwarp => here.on_iwarp(address, hint),
            GidKind::InfiniBand => here.on_infiniband(address).next(),
            GidKind::RoceV1 | GidKind::RoceV2 => here.on_roce(address, hint),
        });
        Self { index: entry.gid_index, address, kind, interface: interface.map(Into::into) }
    }

    /// Whether it is a RoCE address of another network namespace.
    pub(crate) fn is_foreign(&self) -> bool {
        self.kind != GidKind::InfiniBand && self.interface.is_none()
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GID {} ({}, {})", self.index, self.address.to_canonical(), self.kind)?;
        f.write_str(if self.is_foreign() { " with no interface here" } else { "" })
    }
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Down => "down",
            Self::Initialising => "waiting for a subnet manager",
            Self::Active => "active",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::interfaces::tests::made_up;

    #[test]
    fn ipoib_addresses_belong_to_their_infiniband_port() {
        let link =
            |last| format!("80:00:01:07:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00:{last}");
        let here = made_up(&[
            ("eth0", "c9:03:00:00:00:01"),
            ("ib0", &link("01")),
            ("ib0.8001", &link("01")),
            ("ib1", &link("02")),
            ("eth0", "203.0.113.1"),
            ("ib0", "192.0.2.1"),
            ("ib0", "fe80::202:c903:0:1"),
            ("ib0.8001", "2001:db8::1"),
            ("ib1", "198.51.100.1"),
        ]);
        let mut entry = sys::ibv_gid_entry::default();
        entry.gid.raw = "fec0::2:c903:0:1".parse::<Ipv6Addr>().unwrap().octets();
        let port = Port {
            number: 1,
            state: PortState::Active,
            link_layer: LinkLayer::InfiniBand,
            mtu: Mtu(4096),
            lid: 7,
            needs_global_header: false,
            gids: vec![Gid::from_verbs(&entry, Transport::InfiniBand, Some(&here))],
        };
        assert_eq!(port.gids[0].interface.as_deref(), Some("ib0"));
        assert_eq!(format!("{:?}", port.addresses_among(&here)), "[192.0.2.1, 2001:db8::1]");
    }
}
