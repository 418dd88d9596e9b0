//! How to connect, and the transport settings that follow from it.

#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rdma_core_sys::{self as sys, ibv_qp_attr};

use crate::{Context, Device, DriverKind, Error, Mtu, Result, Transport};

/// The most that gives up on every device.
pub(super) const RETRIES: u8 = 6;

/// rxe takes this count to mean "for ever".
const RXE_ENDLESS: u8 = 7;

/// With no count to use up, a wait need only outlast a busy machine's round trip.
const RXE_WAIT: Duration = Duration::from_millis(67);

/// How the two ends find each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Bootstrap {
    /// rdma_cm. The address is one of the RDMA device's own.
    #[default]
    Cm,
    /// An exchange over TCP, on any network. It cannot connect iWARP devices.
    Tcp,
}

/// The choices for a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// How the two ends find each other. Both must choose the same.
    pub bootstrap: Bootstrap,
    /// The only device to use. By default, the address decides.
    pub device: Option<String>,
    /// The device's port, for [`Bootstrap::Tcp`].
    pub port: Option<u8>,
    /// The entry of the port's GID table, for [`Bootstrap::Tcp`].
    pub gid_index: Option<u32>,
    /// A bound on the path MTU, for [`Bootstrap::Tcp`].
    pub mtu: Option<Mtu>,
    /// The traffic class of this end's packets. On RoCE v2 and iWARP that is the IP type of
    /// service: four times the DSCP, plus the ECN bits.
    pub traffic_class: Option<u8>,
    /// InfiniBand's service level, up to 15, or on RoCE the Ethernet priority, up to 7. rdma_cm
    /// cannot be told it, so there it is a condition on the path.
    pub service_level: Option<u8>,
    /// The key of the InfiniBand partition to join, with or without its membership bit. By default
    /// it is the port's first. rdma_cm goes by the address, so there it is a condition.
    pub pkey: Option<u16>,
    /// How often to repeat a request that finds no receive posted: 0 (the default) to 6, or 7
    /// for ever. iWARP never does.
    pub rnr_retry: u8,
    /// About how long a request may go unacknowledged before it fails: between 0.7 and 1.4 times
    /// this, as devices count in powers of two. The default is 10 seconds. On iWARP, TCP decides.
    pub peer_timeout: Duration,
    /// How long to wait before each of the six retransmissions, instead of a seventh of
    /// `peer_timeout`. Less recovers sooner from a lost packet, and gives up sooner on a cut link.
    pub ack_timeout: Option<Duration>,
    /// Whether the caller probes the peer, and gives up on it by itself. rxe then retransmits
    /// soon and without end. It counts even the attempts that make progress, so a long WRITE on
    /// a lossy link would use up any number.
    pub probed: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            bootstrap: Bootstrap::Cm,
            device: None,
            port: None,
            gid_index: None,
            mtu: None,
            traffic_class: None,
            service_level: None,
            pkey: None,
            rnr_retry: 0,
            peer_timeout: Duration::from_secs(10),
            ack_timeout: None,
            probed: false,
        }
    }
}

impl Options {
    /// The device that is named, or else the one that has `address`, or else the only one.
    ///
    /// # Errors
    ///
    /// If that settles none.
    pub fn device_for(&self, address: IpAddr) -> Result<Arc<Context>> {
        let mut devices = super::candidate_devices(self)?;
        for context in &devices {
            for port in context.ports()? {
                if port.ip_addresses()?.contains(&address) {
                    return Ok(context.clone());
                }
            }
        }
        let advice = "name the device, or give an address of its own".into();
        devices
            .pop()
            .filter(|_| devices.is_empty())
            .ok_or(Error::NoDeviceForAddress { address, advice })
    }

    pub(super) fn check(&self) -> Result<()> {
        let chooses_path = self.port.is_some() || self.gid_index.is_some() || self.mtu.is_some();
        if self.bootstrap == Bootstrap::Cm && chooses_path {
            Err(Error::InvalidOption("only the tcp bootstrap takes a port, GID or MTU"))
        } else if self.service_level.is_some_and(|level| level > 15) {
            Err(Error::InvalidOption("the service level is at most 15"))
        } else if self.pkey.is_some_and(|key| !super::fabric::names_a_partition(key)) {
            Err(Error::InvalidOption("the keys 0 and 0x8000 name no partition"))
        } else if self.rnr_retry > 7 {
            Err(Error::InvalidOption("the RNR retry count is at most 7"))
        } else {
            Ok(())
        }
    }

    /// Fills in what the move to RTS says about retransmission.
    pub(super) fn set_retries(&self, driver: DriverKind, attr: &mut ibv_qp_attr) {
        let share = self.peer_timeout / (u32::from(RETRIES) + 1);
        let (count, wait) = match driver {
            DriverKind::Rxe if self.probed => (RXE_ENDLESS, share.min(RXE_WAIT)),
            _ => (RETRIES, share),
        };
        attr.timeout = ack_exponent(self.ack_timeout.unwrap_or(wait));
        attr.retry_cnt = count;
        attr.rnr_retry = self.rnr_retry;
    }
}

/// The nearest n for a wait of 4.096 µs × 2ⁿ. Below 17 ms, a busy software device would
/// retransmit what was merely late.
fn ack_exponent(wait: Duration) -> u8 {
    (wait.as_secs_f64() / 4.096e-6).log2().round().clamp(12.0, 31.0) as u8
}

/// Asks a sender that found no receive to wait 0.64 ms. The default, 0, means 655 ms.
pub(super) const RNR_TIMER: u8 = 12;

/// How many READs may be outstanding, each way, as far as this end is concerned.
pub(super) fn read_depth(device: &Device) -> Result<u8> {
    match device.limits.max_reads_in.min(device.limits.max_reads_out).min(16) {
        _ if device.transport == Transport::Other => Err(device.unsupported(
            "like EFA and usNIC, it has no reliable connections: use the tcp transport",
        )),
        0 => Err(device.unsupported("it has no RDMA READ")),
        depth => Ok(depth as u8),
    }
}

/// What a queue pair lets its peer attempt. Each registration then has its own say.
pub(super) fn remote_access(device: &Device) -> sys::ibv_access_flags {
    let atomics = if device.limits.atomics { sys::IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
    sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_REMOTE_READ | atomics
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The count, and the exponent of the wait.
    fn retries(driver: DriverKind, options: Options) -> (u8, u8) {
        let mut attr = ibv_qp_attr::default();
        options.set_retries(driver, &mut attr);
        (attr.retry_cnt, attr.timeout)
    }

    fn exponent(peer_timeout: Duration) -> u8 {
        retries(DriverKind::Mlx5, Options { peer_timeout, ..Options::default() }).1
    }

    #[test]
    fn a_cut_link_survives_about_the_peer_timeout() {
        for millis in (200..600_000).step_by(97) {
            let wait = 4.096e-3 * 2f64.powi(exponent(Duration::from_millis(millis)).into());
            let ratio = wait * f64::from(RETRIES + 1) / millis as f64;
            assert!((0.7..1.42).contains(&ratio), "{millis} ms gives {ratio}");
        }
    }

    #[test]
    fn extreme_timeouts_never_mean_wait_for_ever() {
        assert_eq!(exponent(Duration::ZERO), 12);
        assert_eq!(exponent(Duration::MAX), 31);
    }

    #[test]
    fn an_explicit_ack_timeout_wins() {
        let ack_timeout = Some(Duration::from_millis(270));
        let options = Options { ack_timeout, probed: true, ..Options::default() };
        assert_eq!(retries(DriverKind::Mlx5, options.clone()), (6, 16));
        assert_eq!(retries(DriverKind::Rxe, options), (7, 16));
    }

    #[test]
    fn only_a_probed_peer_on_rxe_is_tried_without_end() {
        let probed = Options { probed: true, ..Options::default() };
        assert_eq!(retries(DriverKind::Rxe, probed.clone()), (7, 14));
        assert_eq!(retries(DriverKind::Rxe, Options::default()), (6, 18));
        assert_eq!(retries(DriverKind::Mlx5, probed), (6, 18));
    }
}
