//! Network interfaces and their addresses.

use std::iter;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::unix::net::UnixDatagram;
use std::ptr::null_mut;

use crate::{Result, os};

pub(crate) fn name(index: u32) -> Option<String> {
    // Any socket will do for the question.
    let socket = UnixDatagram::unbound().ok()?;
    rustix::net::netdevice::index_to_name(socket, index).ok()
}

/// The first interface with this Ethernet address.
pub(crate) fn name_by_mac(mac: &[u8]) -> Option<String> {
    let mut all = list().ok()?.into_iter();
    all.find(|(_, address)| matches!(address, Address::Mac(its) if its == mac))
        .map(|(name, _)| name)
}

/// The addresses of the chosen interfaces, apart from link-local ones.
pub(crate) fn addresses(chosen: impl Fn(&str) -> bool) -> Result<Vec<IpAddr>> {
    let usable = |(name, address): (String, Address)| match address {
        Address::Ip(IpAddr::V6(ip)) if ip.is_unicast_link_local() => None,
        // An IPv4 alias is named `interface:label`.
        Address::Ip(ip) if name.split(':').next().is_some_and(&chosen) => Some(ip),
        _ => None,
    };
    Ok(list()?.into_iter().filter_map(usable).collect())
}

enum Address {
    Ip(IpAddr),
    Mac([u8; 6]),
}

/// Every address, with the name of its interface.
fn list() -> Result<Vec<(String, Address)>> {
    let mut list = null_mut();
    // SAFETY: `list` is writable.
    os::check("list the network interfaces", unsafe { libc::getifaddrs(&mut list) })?;
    // SAFETY: the list, its names and its addresses are valid until it is freed, at the end. Each
    // address has the structure that its family implies.
    unsafe {
        let address = |raw: *const libc::sockaddr| match raw.as_ref()?.sa_family.into() {
            libc::AF_PACKET => {
                let link = raw.cast::<libc::sockaddr_ll>().read_unaligned();
                link.sll_addr.get(..link.sll_halen.into())?.try_into().ok().map(Address::Mac)
            }
            _ => Some(Address::Ip(socket_address(raw)?.ip())),
        };
        let found = iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref())
            .filter_map(|entry| Some((os::string(entry.ifa_name), address(entry.ifa_addr)?)))
            .collect();
        libc::freeifaddrs(list);
        Ok(found)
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
mod tests {
    use super::*;

    #[test]
    fn an_interface_is_found_by_its_index() {
        assert_eq!([name(1).as_deref(), name(0).as_deref()], [Some("lo"), None]);
    }

    #[test]
    fn an_interface_is_found_by_its_ethernet_address() {
        assert_eq!(name_by_mac(&[0; 6]).as_deref(), Some("lo"));
        assert_eq!(name_by_mac(&[0xff; 6]), None);
    }
}
