//! Socket addresses as abstract Unix names, which vanish with their process.

#![forbid(unsafe_code)]

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::{process, str};

use rustix::io::{self, Errno};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use super::socket::Socket;
use crate::{Error, ErrorKind, Result};

const LISTENER: &str = "immring/listener/";
const DIALLER: &str = "immring/dialler/";
/// Names cannot be listed, so a listener also leaves a mark on its port, where others look.
const MARK: &str = "immring/port/";
/// How many marks there are in each family for listeners on one address.
const MARKS: u32 = 16;
const ANY_V4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
const ANY_V6: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

/// This end's address and the peer's.
pub(super) type Addresses = (SocketAddr, SocketAddr);

/// A listening socket, and what keeps others off its address.
#[derive(Debug)]
pub(super) struct Claim {
    pub(super) socket: Socket,
    pub(super) address: SocketAddr,
    _mark: Socket,
    _tcp_port: Option<OwnedFd>,
}

pub(super) fn listen(address: SocketAddr) -> Result<Claim> {
    let address = canonical(address);
    let claimed = if !address.ip().is_unspecified() && !is_local(address) {
        Err(Errno::ADDRNOTAVAIL)
    } else if address.port() == 0 {
        claim_any_port(address)
    } else {
        claim(address)
    };
    claimed.map_err(|errno| Error::new(ErrorKind::Os, std::io::Error::from(errno)))
}

/// The port is TCP's choice, and is kept there too. Otherwise a TCP listener might be given the
/// same one, and diallers that try both transports would confuse the two.
fn claim_any_port(address: SocketAddr) -> io::Result<Claim> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    // Held, so that the kernel offers each port once.
    let mut taken = Vec::new();
    loop {
        let tcp = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        net::bind(&tcp, &address)?;
        // This program may still listen there by number.
        sockopt::set_socket_reuseaddr(&tcp, true)?;
        match claim(net::getsockname(&tcp)?.try_into()?) {
            Err(Errno::ADDRINUSE) => taken.push(tcp),
            claimed => return claimed.map(|claim| Claim { _tcp_port: Some(tcp), ..claim }),
        }
    }
}

/// It leaves its mark before it looks for others, so of two rivals at least one sees the other.
fn claim(address: SocketAddr) -> io::Result<Claim> {
    let (ip, port) = (address.ip(), address.port());
    let socket = Socket::new(SocketType::STREAM)?;
    net::bind(&socket, &name(&format!("{LISTENER}{address}"))?)?;

    let wildcard_mark = |any: IpAddr| name(&format!("{MARK}{port}/{any}"));
    let marks = |any: IpAddr| (0..MARKS).map(move |nth| name(&format!("{MARK}{port}/{any}/{nth}")));
    let mark = Socket::new(SocketType::DGRAM)?;
    // Nobody can send to it.
    mark.hang_up();
    let rivals: Vec<_> = if ip.is_unspecified() {
        net::bind(&mark, &wildcard_mark(ip)?)?;
        let covered = [ANY_V4, ANY_V6].into_iter().filter(|&any| wildcards(any).any(|it| it == ip));
        covered
            .flat_map(marks)
            .chain([wildcard_mark(if ip == ANY_V4 { ANY_V6 } else { ANY_V4 })])
            .collect()
    } else {
        // If all are taken, they are seen just as well.
        let any = if ip.is_ipv4() { ANY_V4 } else { ANY_V6 };
        _ = marks(any).flatten().find(|name| net::bind(&mark, name).is_ok());
        wildcards(ip).map(wildcard_mark).collect()
    };
    // Connecting to a datagram socket shows that it is there, and disturbs nobody.
    let probe = Socket::new(SocketType::DGRAM)?;
    if rivals.iter().flatten().any(|name| net::connect(&probe, name).is_ok()) {
        return Err(Errno::ADDRINUSE);
    }
    net::listen(&socket, i32::MAX)?;
    Ok(Claim { socket, address, _mark: mark, _tcp_port: None })
}

impl Claim {
    /// A dialler's name says which of this machine's addresses it has dialled.
    pub(super) fn addresses_of(&self, accepted: &Socket) -> Result<Addresses> {
        let named = || {
            let name = SocketAddrUnix::try_from(net::getpeername(accepted).ok()??).ok()?;
            str::from_utf8(name.abstract_name()?).ok()?.strip_prefix(DIALLER)?.parse().ok()
        };
        let own = self.address.ip();
        let serves = |peer: &SocketAddr| {
            peer.ip() == own || (wildcards(peer.ip()).any(|any| any == own) && is_local(*peer))
        };
        let peer = named().filter(serves).ok_or_else(super::greeting::stranger)?;
        Ok((with_port(peer, self.address.port()), peer))
    }
}

/// Connects to the listener that TCP would have reached, if it is on this machine.
pub(super) fn dial(peer: SocketAddr) -> Result<(Socket, Addresses)> {
    let peer = match canonical(peer) {
        peer if peer.ip() == ANY_V4 => (Ipv4Addr::LOCALHOST, peer.port()).into(),
        peer if peer.ip() == ANY_V6 => (Ipv6Addr::LOCALHOST, peer.port()).into(),
        peer => peer,
    };
    if !is_local(peer) {
        let reason = "shared memory reaches only this machine's own addresses";
        return Err(Error::new(ErrorKind::Unreachable, reason));
    }
    let (socket, local) = bind_dialler(peer).map_err(|errno| Error::os("bind a socket", errno))?;
    let refused = |reason| Err(Error::new(ErrorKind::ConnectionRefused, reason));
    let wildcards = wildcards(peer.ip()).map(|ip| SocketAddr::new(ip, peer.port()));
    for listener in [peer].into_iter().chain(wildcards) {
        match name(&format!("{LISTENER}{listener}")).and_then(|name| net::connect(&socket, &name)) {
            Ok(()) => return Ok((socket, (local, peer))),
            Err(Errno::CONNREFUSED) => {}
            Err(Errno::AGAIN) => return refused("the listener has too many requests waiting"),
            Err(errno) => return Err(Error::os("connect a socket", errno)),
        }
    }
    refused("nobody is listening there on shared memory: check the address and the transport")
}

/// Takes a port that no other dialler has, so that a listener can tell its peers apart.
fn bind_dialler(peer: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    static DIALS: AtomicU16 = AtomicU16::new(0);
    let first = (process::id() as u16).wrapping_mul(0x9e37);
    let ports = (0..=u16::MAX).map(|_| first.wrapping_add(DIALS.fetch_add(1, Relaxed)));
    let socket = Socket::new(SocketType::STREAM)?;
    for local in ports.filter(|&port| port >= 1024).map(|port| with_port(peer, port)) {
        match net::bind(&socket, &name(&format!("{DIALLER}{local}"))?) {
            Err(Errno::ADDRINUSE) => {}
            result => return result.map(|()| (socket, local)),
        }
    }
    Err(Errno::ADDRNOTAVAIL)
}

/// Asks the routing table, and sends nothing. Binding alone proves nothing, since a machine may
/// allow any address. But IPv4 routes only from its own, and IPv6 reaches its own from themselves.
fn is_local(address: SocketAddr) -> bool {
    let ip = address.ip();
    let source = || {
        let socket = UdpSocket::bind((if ip.is_ipv4() { ip } else { ANY_V6 }, 0))?;
        socket.connect(with_port(address, 1))?;
        socket.local_addr()
    };
    ip.is_loopback() || (!ip.is_multicast() && source().is_ok_and(|source| source.ip() == ip))
}

/// Those that cover `ip`, the narrower first. As on Linux by default, `::` serves IPv4 too.
fn wildcards(ip: IpAddr) -> impl Iterator<Item = IpAddr> {
    ip.is_ipv4().then_some(ANY_V4).into_iter().chain([ANY_V6])
}

/// One spelling for each address. Only a link-local one needs its scope.
fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => address,
        ip => SocketAddr::new(ip, address.port()),
    }
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

fn name(text: &str) -> io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(text.as_bytes())
}
