//! Addresses as people paste them, from `ss`, `netstat` and `ping`.

use std::ffi::CString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, ToSocketAddrs};
use std::os::unix::net::UnixDatagram;
use std::{io, ptr};

use crate::transport::interface_addresses;
use crate::{Error, ErrorKind, Limit, Result};

/// The socket addresses that `text` stands for, at least one, in the order in which to try them.
/// Every call that takes an address reads text this way. A host name is looked up, which blocks.
///
/// | Part | Forms |
/// |---|---|
/// | Host | `192.0.2.1`, `[2001:db8::1]`, `[::ffff:192.0.2.1]`, a name, `name (192.0.2.1)`, or `*` for `0.0.0.0` and then `[::]` |
/// | Interface | `[fe80::1%eth0]`, `[fe80::1]%eth0`, `192.0.2.1%eth0`. A wildcard then stands for that interface's addresses |
/// | Port | A number, a service's name, or `*` for any |
///
/// Without `default_port`, the text must have a port. An IPv6 address needs no brackets, but if
/// its last group could be a port, it is taken for one exactly when there is no default.
///
/// ```
/// assert_eq!(immring::resolve("127.0.0.1%lo:80", None)?, ["127.0.0.1:80".parse()?]);
/// assert_eq!(immring::resolve("fe80::1%lo", Some(0))?, ["[fe80::1%1]:0".parse()?]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
///
/// [`ErrorKind::InvalidConfig`], with the part that is wrong.
pub fn resolve(text: &str, default_port: Option<u16>) -> Result<Vec<SocketAddr>> {
    let resolve = || {
        let (host, port) = split(text.trim(), default_port.is_some());
        let port = match port {
            "" => default_port.ok_or_else(|| invalid("it has no port"))?,
            "*" => 0,
            _ if is_number(port) => port.parse().map_err(|_| invalid("a port is at most 65535"))?,
            _ => service(port).ok_or_else(|| invalid(format!("no service is named {port:?}")))?,
        };
        Host::parse(host).addresses(port)
    };
    resolve().and_then(at_least_one).map_err(|cause| unresolved(&format!("{text:?}"), cause))
}

/// [`resolve`] for text, and the standard meaning for anything else.
pub(crate) fn resolve_any(address: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    match as_text(&address) {
        Some(text) => resolve(text, None),
        None => collect(address.to_socket_addrs()),
    }
}

pub(crate) fn collect(
    found: io::Result<impl Iterator<Item = SocketAddr>>,
) -> Result<Vec<SocketAddr>> {
    found.map(Vec::from_iter).and_then(at_least_one).map_err(|it| unresolved("the address", it))
}

/// `ToSocketAddrs` gives no way to the text behind it, and `Any` none for a borrowed type.
pub(crate) fn as_text<A>(address: &A) -> Option<&str> {
    fn is<A, B>() -> bool {
        typeid::of::<A>() == typeid::of::<B>()
    }
    let address = ptr::from_ref(address);
    // SAFETY: in each case the types differ at most in lifetimes, which outlast the borrow.
    unsafe {
        match () {
            () if is::<A, String>() => Some(&*address.cast::<String>()),
            () if is::<A, &String>() => Some(*address.cast::<&String>()),
            () if is::<A, &str>() => Some(*address.cast::<&str>()),
            () if is::<A, &&str>() => Some(*address.cast::<&&str>()),
            () => None,
        }
    }
}

/// The host, and the port if there is one.
fn split(text: &str, port_is_optional: bool) -> (&str, &str) {
    let Some((host, port)) = text.rsplit_once(':') else { return (text, "") };
    let ends_in_port = match text.parse::<Ipv6Addr>() {
        Ok(_) => !port_is_optional && is_number(port),
        Err(_) => !port.contains(['%', ']', ')']),
    };
    let name = Host::parse(host).name;
    let is_whole = !name.contains(':') || name.parse::<Ipv6Addr>().is_ok();
    if ends_in_port && is_whole { (host, port) } else { (text, "") }
}

struct Host<'a> {
    name: &'a str,
    interface: Option<&'a str>,
}

impl<'a> Host<'a> {
    fn parse(text: &'a str) -> Self {
        let text = match text.rsplit_once('(') {
            Some((_, inner)) if inner.ends_with(')') => inner.trim_end_matches(')'),
            _ => text,
        };
        match unbracketed(text).split_once('%') {
            Some((name, interface)) => Self { name: unbracketed(name), interface: Some(interface) },
            None => Self { name: unbracketed(text), interface: None },
        }
    }

    fn addresses(&self, port: u16) -> io::Result<Vec<SocketAddr>> {
        let ips: Vec<IpAddr> = match self.name {
            // IPv4 comes first, as an iWARP listener on IPv6's wildcard does not take it too.
            "*" => vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()],
            name => (name, port).to_socket_addrs()?.map(|it| it.ip().to_canonical()).collect(),
        };
        let mut found = Vec::new();
        for ip in ips {
            match (ip, self.interface) {
                (IpAddr::V6(ip), Some(interface)) if ip.is_unicast_link_local() => {
                    found.push(SocketAddrV6::new(ip, port, 0, index_of(interface)?).into());
                }
                (_, Some(interface)) if ip.is_unspecified() => {
                    let own = interface_addresses(interface).map_err(io::Error::other)?.into_iter();
                    let own = own.filter(|own| own.is_ipv4() == ip.is_ipv4());
                    found.extend(own.map(|own| SocketAddr::new(own, port)));
                }
                // The address is enough, and the interface may be another machine's.
                _ => found.push((ip, port).into()),
            }
        }
        Ok(found)
    }
}

fn unbracketed(text: &str) -> &str {
    text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text)
}

/// ss writes `if7` where it knows no name.
fn index_of(interface: &str) -> io::Result<u32> {
    rustix::net::netdevice::name_to_index(UnixDatagram::unbound()?, interface)
        .or_else(|_| interface.strip_prefix("if").unwrap_or(interface).parse())
        .map_err(|_| invalid(format!("no interface is named {interface:?}")))
}

fn service(name: &str) -> Option<u16> {
    let (name, mut list) = (CString::new(name).ok()?, ptr::null_mut());
    // SAFETY: zeros are valid hints. Success yields at least one address of the family that was
    // asked for, which is read before it is freed.
    unsafe {
        let hints = libc::addrinfo { ai_family: libc::AF_INET, ..std::mem::zeroed() };
        (libc::getaddrinfo(ptr::null(), name.as_ptr(), &hints, &mut list) == 0).then(|| {
            let port = (*list).ai_addr.cast::<libc::sockaddr_in>().read_unaligned().sin_port;
            libc::freeaddrinfo(list);
            u16::from_be(port)
        })
    }
}

fn is_number(text: &str) -> bool {
    text.strip_prefix('+').unwrap_or(text).bytes().all(|byte| byte.is_ascii_digit())
}

fn at_least_one(addresses: Vec<SocketAddr>) -> io::Result<Vec<SocketAddr>> {
    if addresses.is_empty() { Err(invalid("it stands for no address")) } else { Ok(addresses) }
}

fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, reason.into())
}

fn unresolved(what: &str, cause: io::Error) -> Error {
    if Limit::behind(&cause).is_some() {
        return Error::os("resolve the address", cause);
    }
    Error::new(ErrorKind::InvalidConfig, cause)
        .during(format!("resolve {what}, which must be host:port or [v6]:port"))
}
