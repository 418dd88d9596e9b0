//! Matches IP addresses with devices, where rdma_cm would choose badly or explain nothing.

#![forbid(unsafe_code)]

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use crate::connect::candidate_devices;
use crate::{Error, Options, Result};

/// The addresses of the devices that the options allow, with each one's device.
fn device_addresses(options: &Options) -> Result<Vec<(IpAddr, String)>> {
    let mut found = Vec::new();
    for context in candidate_devices(options)? {
        for port in context.ports()? {
            let name = &context.device().name;
            found.extend(port.ip_addresses()?.into_iter().map(|ip| (ip, name.clone())));
        }
    }
    Ok(found)
}

/// The error for an address that belongs to no device, or leads through none.
pub(super) fn no_device(address: IpAddr, options: &Options) -> Error {
    let found = match device_addresses(options) {
        Ok(found) => found,
        Err(error) => return error,
    };
    let list: Vec<_> = found.iter().map(|(ip, device)| format!("{device} has {ip}")).collect();
    let advice = if list.is_empty() {
        "give the device's network interface an IP address in this network namespace, or use the \
         tcp bootstrap"
            .into()
    } else {
        format!("use an address on a device's network ({}), or the tcp bootstrap", list.join(", "))
    };
    Error::NoDeviceForAddress { address, advice }
}

/// Refuses loopback unless a device is attached to it. rdma_cm would listen on every device, which
/// is the opposite of what was asked.
pub(super) fn check_listenable(address: IpAddr, options: &Options) -> Result<()> {
    if address.is_loopback() && !device_addresses(options)?.iter().any(|(ip, _)| *ip == address) {
        return Err(no_device(address, options));
    }
    Ok(())
}

/// Replaces an address that means "this machine" by a device's own. rdma_cm would take the first
/// device and its first GID, which seldom connects.
pub(super) fn destination(peer: SocketAddr, options: &Options) -> Result<SocketAddr> {
    let wanted = peer.ip();
    if !wanted.is_loopback() && !wanted.is_unspecified() {
        return Ok(peer);
    }
    let ip = best(wanted, &device_addresses(options)?).ok_or_else(|| no_device(wanted, options))?;
    Ok(SocketAddr::new(ip, peer.port()))
}

/// A source address that makes rdma_cm use the named device. Without one, the route decides.
pub(super) fn source(peer: SocketAddr, options: &Options) -> Result<Option<SocketAddr>> {
    // The scope of a link-local address has already chosen the interface.
    if options.device.is_none() || matches!(peer, SocketAddr::V6(peer) if peer.scope_id() != 0) {
        return Ok(None);
    }
    let any = match peer {
        SocketAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
        SocketAddr::V6(_) => IpAddr::from(Ipv6Addr::UNSPECIFIED),
    };
    // Connecting a UDP socket consults the routing table and sends nothing.
    let routed = UdpSocket::bind((any, 0)).and_then(|socket| {
        socket.connect(peer)?;
        socket.local_addr()
    });
    let ip = best(routed.map_or(any, |from| from.ip()), &device_addresses(options)?);
    Ok(ip.map(|ip| SocketAddr::new(ip, 0)))
}

/// `wanted` if a device has it, or else the first address of its family.
fn best(wanted: IpAddr, found: &[(IpAddr, String)]) -> Option<IpAddr> {
    let family = found.iter().map(|(ip, _)| *ip).filter(|ip| ip.is_ipv4() == wanted.is_ipv4());
    family.min_by_key(|ip| *ip != wanted)
}

/// Refuses a device other than the named one.
pub(super) fn check_device(actual: &str, address: IpAddr, options: &Options) -> Result<()> {
    match &options.device {
        Some(name) if name != actual => {
            let advice = format!(
                "only {name} may be used, but rdma_cm gives that address to {actual}; use an \
                 address on a network that {name} has to itself"
            );
            Err(Error::NoDeviceForAddress { address, advice })
        }
        _ => Ok(()),
    }
}
