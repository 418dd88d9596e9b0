//! Looking at the machine. The field names are those of `doctor --json`.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::Result;
use immring::{Config, Listener, Provider};
use immring_verbs::sys::{self, Library as Soname};
use immring_verbs::{Context, LinkLayer, PortState, Transport, WriteOrder};
use rustix::fs::{Access, access};
use serde::Serialize;

use super::attempt;
use super::remedies::{self, Problem};

#[derive(Serialize)]
pub(super) struct Survey {
    pub(super) usable: bool,
    pub(super) libraries: Vec<Library>,
    pub(super) locked_memory: LockedMemory,
    pub(super) devices: Vec<Device>,
    pub(super) transports: [Fallback; 2],
    pub(super) warnings: Vec<String>,
    pub(super) problems: Vec<Problem>,
}

/// A transport that needs no device.
#[derive(Serialize)]
pub(super) struct Fallback {
    pub(super) name: String,
    pub(super) reaches: &'static str,
    pub(super) usable: bool,
}

impl Fallback {
    /// Tries to listen, since a sandbox may forbid sockets.
    fn examine(transport: immring::Transport, reaches: &'static str) -> Self {
        let listener =
            Listener::bind((Ipv4Addr::LOCALHOST, 0), &Config::new().transport(transport));
        Self { name: transport.to_string(), reaches, usable: listener.is_ok() }
    }
}

#[derive(Serialize)]
pub(super) struct Library {
    pub(super) name: &'static str,
    pub(super) found: bool,
}

#[derive(Serialize)]
pub(super) struct LockedMemory {
    pub(super) limit_bytes: Option<u64>,
    pub(super) channel_bytes: u64,
}

#[derive(Serialize)]
pub(super) struct Device {
    pub(super) name: String,
    pub(super) provider: &'static str,
    pub(super) notify: &'static str,
    pub(super) usable: bool,
    pub(super) ports: Vec<Port>,
}

#[derive(Serialize)]
pub(super) struct Port {
    pub(super) number: u8,
    pub(super) state: &'static str,
    pub(super) link: &'static str,
    pub(super) mtu: u32,
    pub(super) addresses: Vec<IpAddr>,
    /// Those that connected, once they have been tried.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) bootstraps: Option<Vec<&'static str>>,
}

impl Port {
    pub(super) fn describe(
        device: &immring_verbs::Device,
        port: &immring_verbs::Port,
    ) -> Result<Self> {
        let state = match port.state {
            PortState::Active => "active",
            PortState::Initialising => "initialising",
            _ => "down",
        };
        let link = match (device.transport, port.link_layer) {
            (Transport::Iwarp, _) => "iWARP",
            (Transport::InfiniBand, LinkLayer::InfiniBand) => "InfiniBand",
            (Transport::InfiniBand, _) => "RoCE",
            _ => "other",
        };
        let (number, mtu, addresses) = (port.number, port.mtu.bytes(), port.ip_addresses()?);
        Ok(Self { number, state, link, mtu, addresses, bootstraps: None })
    }
}

impl Survey {
    pub(super) fn take(timeout: Duration) -> Result<Self> {
        let channel_bytes = Config::new().locked_bytes()? as u64;
        let locked_memory =
            LockedMemory { limit_bytes: immring_verbs::locked_memory_limit(), channel_bytes };
        let mut survey = Self {
            usable: false,
            libraries: Vec::new(),
            locked_memory,
            devices: Vec::new(),
            transports: [
                Fallback::examine(immring::Transport::TCP, "any host, or an iWARP device"),
                Fallback::examine(immring::Transport::SHM, "processes on this machine"),
            ],
            warnings: Vec::new(),
            problems: Vec::new(),
        };
        let has_verbs = survey.note_library(Soname::Ibverbs, sys::ibverbs().is_ok());
        let mut has_cm = survey.note_library(Soname::Rdmacm, sys::rdmacm().is_ok());
        survey.note_library(Soname::Mlx5, sys::mlx5().is_ok());
        // With fewer, libibverbs may fail to load its plug-ins, and then lists nothing.
        if (0..6).map(|_| rustix::io::dup(io::stdout())).collect::<Result<Vec<_>, _>>().is_err() {
            survey.note(remedies::few_descriptors());
            return Ok(survey);
        }
        let names = immring_verbs::device_names().unwrap_or_default();
        if has_verbs && names.is_empty() {
            survey.note(remedies::no_device());
        }
        if has_cm && !names.is_empty() && !may_open_connection_manager() {
            survey.note(remedies::no_connection_manager());
            has_cm = false;
        }
        for name in names {
            match survey.examine(&name, has_cm, timeout) {
                Ok(device) => survey.devices.push(device),
                Err(error) => survey.note(remedies::cannot_open(&name, &format!("{error:#}"))),
            }
        }
        survey.usable = survey.devices.iter().any(|device| device.usable);
        Ok(survey)
    }

    fn note(&mut self, problem: Problem) {
        if !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    fn note_library(&mut self, library: Soname, found: bool) -> bool {
        self.libraries.push(Library { name: library.file_name(), found });
        if !found {
            self.note(remedies::missing_library(library));
        }
        found
    }

    fn examine(&mut self, name: &str, has_cm: bool, timeout: Duration) -> Result<Device> {
        let context = Context::open(name)?;
        let (device, found) = (context.device().clone(), context.ports()?);
        let provider = Provider::AUTO.name_for(name)?;
        self.warnings.extend(warnings(&device));
        // Its descriptors must not count against the attempts.
        drop(context);
        let mut ports = Vec::new();
        for found in &found {
            let port = Port::describe(&device, found)?;
            let problem = remedies::of_port(&device, found, &port.addresses);
            // Without IPoIB, an InfiniBand port still has its GID.
            let is_ready = problem.is_none() || (port.link, port.state) == ("InfiniBand", "active");
            problem.into_iter().for_each(|problem| self.note(problem));
            let fits = [
                ("cm", has_cm && !port.addresses.is_empty()),
                ("tcp", device.transport != Transport::Iwarp),
            ];
            let bootstraps = fits.into_iter().filter_map(|(bootstrap, fits)| {
                (is_ready && fits && self.connects(name, &port, bootstrap, timeout))
                    .then_some(bootstrap)
            });
            ports.push(Port { bootstraps: Some(bootstraps.collect()), ..port });
        }
        let usable = ports.iter().flat_map(|port| &port.bootstraps).any(|it| !it.is_empty());
        let notify = if device.transport == Transport::Iwarp { "send" } else { "imm" };
        Ok(Device { name: name.into(), provider, notify, usable, ports })
    }

    fn connects(&mut self, device: &str, port: &Port, bootstrap: &str, timeout: Duration) -> bool {
        let ip = port.addresses.first().copied().unwrap_or(Ipv4Addr::LOCALHOST.into());
        let number = port.number.to_string();
        let mut flags = vec!["--device", device, "--bootstrap", bootstrap];
        if bootstrap == "tcp" {
            flags.extend(["--ib-port", &number]);
        }
        let Err(error) = attempt::connect(ip, &flags, timeout) else { return true };
        let (reason, needed) = (format!("{error:#}"), self.locked_memory.channel_bytes);
        self.note(remedies::cannot_connect(device, ip, bootstrap, &reason, needed));
        false
    }
}

pub(super) fn may_open_connection_manager() -> bool {
    access("/dev/infiniband/rdma_cm", Access::READ_OK | Access::WRITE_OK).is_ok()
}

/// What is worth knowing about a device, though it stops nothing.
pub(super) fn warnings(device: &immring_verbs::Device) -> Vec<String> {
    let name = &device.name;
    let refusal = Provider::check_direct(name).err();
    let refusal =
        refusal.map(|why| format!("the verbs provider stands in for a direct one: {why}"));
    let order = match device.write_order {
        WriteOrder::Kept => None,
        WriteOrder::Relaxed => {
            Some(format!("{name} may reorder WRITEs, so `--notify poll` is refused"))
        }
        _ => Some(format!(
            "{name} does not promise to place WRITEs in order, which only `--notify poll` relies on"
        )),
    };
    refusal.into_iter().chain(order).collect()
}
