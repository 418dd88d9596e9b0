//! Network interfaces and their addresses.

use std::mem::offset_of;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::unix::net::UnixDatagram;
use std::ptr::null_mut;
use std::{iter, slice};

use crate::{Result, os};

pub(crate) fn name(index: u32) -> Option<String> {
    // Any socket will do for the question.
    let socket = UnixDatagram::unbound().ok()?;
    rustix::net::netdevice::index_to_name(socket, index).ok()
}

/// Every address in this network namespace, with the name of its interface.
///
/// A device is usually seen from every namespace, and its GID table gives each interface by its
/// index in that interface's own. So the name that an index has here is only a `hint`.
pub(crate) struct Interfaces(Vec<(String, Address)>);

enum Address {
    Ip(IpAddr),
    /// 6 bytes on Ethernet, and 20 on IPoIB.
    Link(Vec<u8>),
}

impl Interfaces {
    pub(crate) fn list() -> Result<Self> {
        let mut list = null_mut();
        // SAFETY: `list` is writable.
        os::check("list the network interfaces", unsafe { libc::getifaddrs(&mut list) })?;
        // SAFETY: the list, its names and its addresses are valid until it is freed, at the end.
        unsafe {
            let entry = |entry: &libc::ifaddrs| {
                let mut name = os::string(entry.ifa_name);
                // An IPv4 alias is named `interface:label`.
                name.truncate(name.find(':').unwrap_or(name.len()));
                Some((name, Address::read(entry.ifa_addr)?))
            };
            let entries = iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref());
            let found = entries.filter_map(entry).collect();
            libc::freeifaddrs(list);
            Ok(Self(found))
        }
    }

    /// The addresses of the chosen interfaces, apart from link-local ones.
    pub(crate) fn addresses(&self, chosen: impl Fn(&str) -> bool) -> Vec<IpAddr> {
        let usable = |(name, address): &(String, Address)| match *address {
            Address::Ip(IpAddr::V6(ip)) if ip.is_unicast_link_local() => None,
            Address::Ip(ip) if chosen(name) => Some(ip),
            _ => None,
        };
        self.0.iter().filter_map(usable).collect()
    }

    /// The IPoIB interfaces of an InfiniBand GID: one for each partition, and any bond above them.
    /// Their link address ends in it, though its subnet prefix may be out of date there.
    pub(crate) fn on_infiniband(&self, gid: Ipv6Addr) -> impl Iterator<Item = &str> {
        self.having(move |address| {
            matches!(address, Address::Link(link) if link.len() == 20 && link[12..] == gid.octets()[8..])
        })
    }

    /// A RoCE GID is an IP address of its interface, or else the default that Linux makes from the
    /// Ethernet address, which the interface need not have.
    pub(crate) fn on_roce(&self, gid: Ipv6Addr, hint: Option<&str>) -> Option<&str> {
        let mut owners = self.having(move |address| match address {
            Address::Ip(ip) => *ip == gid.to_canonical(),
            Address::Link(link) => default_gid(link) == Some(gid),
        });
        owners.find(|&name| Some(name) == hint)
    }

    /// An iWARP GID begins with the Ethernet address of its interface. Older kernels, such as 6.1,
    /// give no hint, and a tunnel has no such address.
    pub(crate) fn on_iwarp<'a>(&'a self, gid: Ipv6Addr, hint: Option<&'a str>) -> Option<&'a str> {
        let is_tunnel = |name: &&str| {
            !self.having(|address| matches!(address, Address::Link(_))).any(|it| it == *name)
        };
        let owners = self.having(move |address| {
            matches!(address, Address::Link(link) if link.starts_with(&gid.octets()[..6]))
        });
        owners.min_by_key(|&name| Some(name) != hint).or(hint.filter(is_tunnel))
    }

    fn having(&self, wanted: impl Fn(&Address) -> bool) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(_, address)| wanted(address)).map(|(name, _)| &**name)
    }
}

fn default_gid(ethernet: &[u8]) -> Option<Ipv6Addr> {
    let [a, b, c, d, e, f] = *ethernet else { return None };
    Some([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into())
}

impl Address {
    /// # Safety
    ///
    /// `raw` is an entry's address, from `getifaddrs`.
    unsafe fn read(raw: *const libc::sockaddr) -> Option<Self> {
        // SAFETY: it is null, or has the structure that its family implies. The C library makes
        // room behind a link address that is longer than the 8 bytes declared.
        unsafe {
            if libc::AF_PACKET != raw.as_ref()?.sa_family.into() {
                return Some(Self::Ip(socket_address(raw)?.ip()));
            }
            let len = raw.cast::<libc::sockaddr_ll>().read_unaligned().sll_halen;
            let start = raw.cast::<u8>().add(offset_of!(libc::sockaddr_ll, sll_addr));
            Some(Self::Link(slice::from_raw_parts(start, len.into()).into()))
        }
    }
}

/// # Safety
///
/// `address` is null, or points to the structure that its family implies.
pub(crate) unsafe fn socket_address(address: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match address.as_ref()?.sa_family.into() {
            libc::AF_INET => {
                let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<libc::sockaddr_in6>().read_unaligned();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                Some(SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Addresses are written as `ip address` prints them.
    pub(crate) fn made_up(list: &[(&str, &str)]) -> Interfaces {
        let link = |text: &str| {
            Address::Link(text.split(':').map(|it| u8::from_str_radix(it, 16).unwrap()).collect())
        };
        let entry = |&(name, text): &(&str, &str)| {
            (name.into(), text.parse().map_or_else(|_| link(text), Address::Ip))
        };
        Interfaces(list.iter().map(entry).collect())
    }

    fn gid(text: &str) -> Ipv6Addr {
        text.parse().unwrap()
    }

    #[test]
    fn an_interface_is_found_by_its_index() {
        assert_eq!([name(1).as_deref(), name(0).as_deref()], [Some("lo"), None]);
    }

    #[test]
    fn an_interface_is_found_by_its_ethernet_address() {
        let here = Interfaces::list().unwrap();
        assert_eq!(here.on_iwarp(gid("::"), None), Some("lo"));
        assert_eq!(here.on_iwarp(gid("ffff:ffff:ffff::"), None), None);
    }

    #[test]
    fn a_link_address_is_read_past_the_declared_end() {
        #[repr(C, align(4))]
        struct Long([u8; 36]);
        let mut raw = Long([7; 36]);
        raw.0[..2].copy_from_slice(&(libc::AF_PACKET as u16).to_ne_bytes());
        raw.0[offset_of!(libc::sockaddr_ll, sll_halen)] = 20;
        // SAFETY: glibc and musl lay an IPoIB address out so.
        let address = unsafe { Address::read((&raw const raw).cast()) };
        assert!(matches!(address, Some(Address::Link(link)) if link == [7; 20]));
    }

    #[test]
    fn another_namespaces_gid_has_no_interface_here() {
        let here = made_up(&[
            ("eth0", "02:00:00:00:00:01"),
            ("eth0", "192.0.2.1"),
            ("eth0.7", "02:00:00:00:00:01"),
            ("tun0", "192.0.2.9"),
        ]);
        for (address, hint, expected) in [
            ("::ffff:192.0.2.1", Some("eth0"), Some("eth0")),
            ("fe80::ff:fe00:1", Some("eth0"), Some("eth0")),
            ("::ffff:192.0.2.2", Some("eth0"), None),
            ("fe80::ff:fe00:2", Some("eth0"), None),
            ("::ffff:192.0.2.1", Some("eth0.7"), None),
            ("::ffff:192.0.2.1", None, None),
        ] {
            assert_eq!(here.on_roce(gid(address), hint), expected, "{address} on {hint:?}");
        }
        for (address, hint, expected) in [
            ("200:0:1::", None, Some("eth0")),
            ("200:0:1::", Some("eth0.7"), Some("eth0.7")),
            ("200:0:2::", Some("eth0"), None),
            ("200:0:2::", Some("tun0"), Some("tun0")),
        ] {
            assert_eq!(here.on_iwarp(gid(address), hint), expected, "{address} on {hint:?}");
        }
    }
}
