//! The facts that a bug report needs.

use std::net::SocketAddr;
use std::{fmt, fs};

use immring_verbs::{Context, Device, DriverKind};
use serde::Serialize;

use crate::doctor::survey::{Port, warnings};

#[derive(Default, Serialize)]
pub(super) struct Machine {
    immring: &'static str,
    kernel: String,
    rdma_core: Option<String>,
    address: String,
    device: Option<String>,
    hardware: Option<String>,
    firmware: Option<String>,
    driver: Option<String>,
    ports: Vec<Port>,
    warnings: Vec<String>,
}

impl Machine {
    pub(super) fn describe(address: SocketAddr, context: Option<&Context>) -> Self {
        let system = rustix::system::uname();
        let kernel = [system.sysname(), system.release(), system.machine()];
        let machine = Self {
            immring: env!("CARGO_PKG_VERSION"),
            kernel: kernel.map(|part| part.to_string_lossy()).join(" "),
            rdma_core: rdma_core(),
            address: address.ip().to_string(),
            ..Self::default()
        };
        let Some(context) = context else { return machine };
        let (device, ports) = (context.device(), context.ports().unwrap_or_default());
        Self {
            device: Some(device.name.clone()),
            hardware: Some(format!("vendor {:#x}, part {:#x}", device.vendor_id, device.part_id)),
            firmware: device.firmware.clone(),
            driver: driver(device),
            ports: ports.iter().filter_map(|port| Port::describe(device, port).ok()).collect(),
            warnings: warnings(device),
            ..machine
        }
    }
}

/// No call gives it, but the library's file does: release 44.0 has `libibverbs.so.1.14.44.0`.
fn rdma_core() -> Option<String> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let file = maps.lines().find_map(|line| line.split_once("/libibverbs.so.1."))?.1;
    Some(file.split_once('.')?.1.into())
}

fn driver(device: &Device) -> Option<String> {
    let name = if device.kind == DriverKind::Other {
        let link = fs::read_link(format!("/sys/class/infiniband/{}/device/driver", device.name));
        link.ok()?.file_name()?.to_string_lossy().into()
    } else {
        device.kind.to_string()
    };
    let version = device.abi_version.map(|version| format!(", interface version {version}"));
    Some(name + &version.unwrap_or_default())
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, value) in [
            ("immring", Some(self.immring)),
            ("kernel", Some(&self.kernel)),
            ("rdma-core", self.rdma_core.as_deref()),
            ("address", Some(&self.address)),
            ("device", self.device.as_deref()),
            ("hardware", self.hardware.as_deref()),
            ("firmware", self.firmware.as_deref()),
            ("driver", self.driver.as_deref()),
        ] {
            writeln!(f, "{name:12}{}", value.unwrap_or("not given"))?;
        }
        self.ports.iter().try_for_each(|port| writeln!(f, "port {:<7}{port}", port.number))?;
        self.warnings.iter().try_for_each(|warning| writeln!(f, "{:12}{warning}", "warning"))
    }
}
