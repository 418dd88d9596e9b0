//! What a device is, and how much it can do.

use std::fmt;

use rdma_core_sys::{self as sys, ibv_context};

use crate::quirks::Quirks;
use crate::{Error, Result, WriteOrder, os};

const RXE_VENDOR: u32 = 0xff_ffff;
const SIW_VENDOR: u32 = 0x62_6d74;

/// The facts about a device that never change.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// The kernel's name for it, such as `mlx5_0`.
    pub name: String,
    /// Which kernel driver runs it.
    pub kind: DriverKind,
    /// The version of that driver's interface to user space, if sysfs gives it.
    pub abi_version: Option<u32>,
    /// The number that its driver gives for its maker.
    pub vendor_id: u32,
    /// Its maker's number for it.
    pub part_id: u32,
    /// The version of its firmware, if it has any.
    pub firmware: Option<String>,
    /// The protocol that it speaks.
    pub transport: Transport,
    /// How many ports it has. They are numbered from 1.
    pub port_count: u8,
    /// Its capacities.
    pub limits: DeviceLimits,
    /// Whether it places one WRITE before the next.
    pub write_order: WriteOrder,
    pub(crate) quirks: Quirks,
}

/// The kernel driver of a device. The device's name says nothing, as anyone can choose it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DriverKind {
    /// ConnectX-4 and later, and BlueField.
    Mlx5,
    /// RoCE in software.
    Rxe,
    /// iWARP in software.
    Siw,
    /// One that has no direct provider.
    Other,
}

/// The protocol between devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// InfiniBand's, which RoCE shares.
    InfiniBand,
    /// RDMA over TCP.
    Iwarp,
    /// One with no reliable connections, such as EFA's or usNIC's.
    Other,
}

/// A device's capacities.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceLimits {
    /// Entries in one completion queue.
    pub max_cqe: u32,
    /// Requests in one send or receive queue.
    pub max_qp_wr: u32,
    /// Spans in one request's gather list.
    pub max_gather: u32,
    /// Queue pairs.
    pub max_qp: u32,
    /// Bytes in one registration.
    pub max_mr_size: u64,
    /// Bytes in one request, on every port, if the driver says.
    pub max_request: Option<u32>,
    /// READs and atomics that a queue pair may have outstanding.
    pub max_reads_out: u32,
    /// READs and atomics that a queue pair can serve at once.
    pub max_reads_in: u32,
    /// Whether it has fetch-and-add and compare-and-swap.
    pub atomics: bool,
}

impl Device {
    /// # Safety
    ///
    /// The context is open.
    pub(crate) unsafe fn query(context: *mut ibv_context) -> Result<Self> {
        let verbs = sys::ibverbs()?;
        let mut attr = sys::ibv_device_attr::default();
        // SAFETY: the context is open, and `attr` is writable.
        os::check("query the device", unsafe { (verbs.ibv_query_device)(context, &mut attr) })?;
        // SAFETY: an open context keeps its device, which never changes.
        let (raw, device) = unsafe { ((*context).device, &*(*context).device) };
        let transport = match device.transport_type {
            sys::IBV_TRANSPORT_IB => Transport::InfiniBand,
            sys::IBV_TRANSPORT_IWARP => Transport::Iwarp,
            _ => Transport::Other,
        };
        // SAFETY: the device is live.
        let is_mlx5 = || sys::mlx5().is_ok_and(|mlx5| unsafe { (mlx5.mlx5dv_is_supported)(raw) });
        let kind = match (attr.vendor_id, transport) {
            (RXE_VENDOR, Transport::InfiniBand) => DriverKind::Rxe,
            (SIW_VENDOR, Transport::Iwarp) => DriverKind::Siw,
            _ if is_mlx5() => DriverKind::Mlx5,
            _ => DriverKind::Other,
        };
        // SAFETY: libibverbs terminates both strings.
        let (name, sysfs) =
            unsafe { (os::string(device.name.as_ptr()), os::string(device.dev_path.as_ptr())) };
        let abi_version = std::fs::read_to_string(format!("{sysfs}/abi_version"));
        let firmware = attr.fw_ver.iter().take_while(|&&byte| byte != 0);
        let firmware: String = firmware.map(|byte| char::from(byte.to_ne_bytes()[0])).collect();
        // SAFETY: libibverbs terminates the string.
        let folder = unsafe { os::string(device.ibdev_path.as_ptr()) };
        let max_request = |port| {
            let mut attr = sys::ibv_port_attr::default();
            // SAFETY: the context is open, and `attr` is writable.
            let code = unsafe { sys::ibv_query_port(context, port, &mut attr) };
            Some(attr.max_msg_sz).filter(|&bytes| code == 0 && bytes > 0)
        };
        let count = |value: i32| u32::try_from(value).unwrap_or(0);
        Ok(Self {
            name,
            kind,
            abi_version: abi_version.ok().and_then(|text| text.trim().parse().ok()),
            vendor_id: attr.vendor_id,
            part_id: attr.vendor_part_id,
            firmware: Some(firmware).filter(|version| !version.is_empty()),
            transport,
            port_count: attr.phys_port_cnt,
            // SAFETY: the context is open.
            write_order: unsafe { WriteOrder::query(context, kind) },
            quirks: Quirks::of(attr.vendor_id, &folder),
            limits: DeviceLimits {
                max_cqe: count(attr.max_cqe),
                max_qp_wr: count(attr.max_qp_wr),
                max_gather: count(attr.max_sge),
                max_qp: count(attr.max_qp),
                max_mr_size: attr.max_mr_size,
                max_request: (1..=attr.phys_port_cnt).filter_map(max_request).min(),
                max_reads_out: count(attr.max_qp_init_rd_atom),
                max_reads_in: count(attr.max_qp_rd_atom),
                atomics: attr.atomic_cap != sys::IBV_ATOMIC_NONE,
            },
        })
    }

    /// Refuses a completion queue that is too large for this device.
    pub(crate) fn check_cq(&self, entries: u32) -> Result<()> {
        self.check("completion queue entries", entries.into(), self.limits.max_cqe.into())
    }

    /// Refuses requests of `bytes`, if the driver says that the device cannot carry them.
    ///
    /// # Errors
    ///
    /// [`Error::DeviceLimit`], with the limit.
    pub fn check_request(&self, bytes: u32) -> Result<()> {
        let limit = self.limits.max_request.unwrap_or(u32::MAX);
        self.check("bytes in one request", bytes.into(), limit.into())
    }

    pub(crate) fn check(&self, what: &'static str, wanted: u64, limit: u64) -> Result<()> {
        if wanted <= limit {
            return Ok(());
        }
        Err(Error::DeviceLimit { device: self.name.clone(), what, wanted, limit })
    }

    /// The error for something that this device cannot do.
    pub fn unsupported(&self, reason: impl Into<String>) -> Error {
        Error::Unsupported { device: self.name.clone(), reason: reason.into() }
    }
}

impl fmt::Display for DriverKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Mlx5 => "mlx5",
            Self::Rxe => "rxe",
            Self::Siw => "siw",
            Self::Other => "other",
        })
    }
}
