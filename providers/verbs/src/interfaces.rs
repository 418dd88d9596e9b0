//! Network interfaces and their addresses.

use std::iter;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::ptr::null_mut;

use crate::{Result, os};

pub(crate) fn name(index: u32) -> Option<String> {
    let mut name = [0; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the call needs, and holds a C string after success.
    unsafe {
        let found = !libc::if_indextoname(index, name.as_mut_ptr()).is_null();
        found.then(|| os::string(name.as_ptr()))
    }
}

/// The addresses of the chosen interfaces, apart from link-local ones.
pub(crate) fn addresses(chosen: impl Fn(&str) -> bool) -> Result<Vec<IpAddr>> {
    let mut list = null_mut();
    // SAFETY: `list` is writable.
    os::check("list the network interfaces", unsafe { libc::getifaddrs(&mut list) })?;
    // SAFETY: the list, its names and its addresses are valid until it is freed, at the end.
    unsafe {
        let found = iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref())
            // An IPv4 alias is named `interface:label`.
            .filter(|entry| os::string(entry.ifa_name).split(':').next().is_some_and(&chosen))
            .filter_map(|entry| Some(socket_address(entry.ifa_addr)?.ip()))
            .filter(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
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
