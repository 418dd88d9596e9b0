//! Looking at the machine. The field names are those of `doctor --json`.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use anyhow::Result;
use immring::{Config, Listener, Provider};
use immring_verbs::sys::{self, Library as Soname};
use immring_verbs::{Context, LinkLayer, Mapping, PortState, Transport};
use rustix::fs::{Access, access};
use serde::Serialize;

use super::remedies::{self, Problem};

#[derive(Serialize)]
pub(super) struct Survey {
    pub(super) usable: bool,
    pub(super) libraries: Vec<Library>,
    pub(super) locked_memory: LockedMemory,
    pub(super) devices: Vec<Device>,
    pub(super) transports: [Fallback; 2],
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
}

impl Survey {
    pub(super) fn take() -> Result<Self> {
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
            problems: Vec::new(),
        };
        let has_verbs = survey.note_library(Soname::Ibverbs, sys::ibverbs().is_ok());
        let mut has_cm = survey.note_library(Soname::Rdmacm, sys::rdmacm().is_ok());
        survey.note_library(Soname::Mlx5, sys::mlx5().is_ok());
        let names = immring_verbs::device_names().unwrap_or_default();
        if has_verbs && names.is_empty() {
            survey.problems.push(remedies::no_device());
        }
        if has_cm
            && !names.is_empty()
            && access("/dev/infiniband/rdma_cm", Access::READ_OK | Access::WRITE_OK).is_err()
        {
            survey.problems.push(remedies::no_connection_manager());
            has_cm = false;
        }
        for name in names {
            match survey.examine(&name, has_cm) {
                Ok(device) => survey.devices.push(device),
                Err(error) => {
                    survey.problems.push(remedies::cannot_open(&name, &format!("{error:#}")))
                }
            }
        }
        survey.usable = survey.devices.iter().any(|device| device.usable);
        Ok(survey)
    }

    fn note_library(&mut self, library: Soname, found: bool) -> bool {
        self.libraries.push(Library { name: library.file_name(), found });
        if !found {
            self.problems.push(remedies::missing_library(library));
        }
        found
    }

    fn examine(&mut self, name: &str, has_cm: bool) -> Result<Device> {
        let context = Context::open(name)?;
        let transport = context.device().transport;
        let ports = context
            .ports()?
            .iter()
            .map(|port| self.examine_port(name, transport, port))
            .collect::<Result<Vec<_>>>()?;
        let connects = |port: &Port| match transport {
            Transport::InfiniBand => true,
            Transport::Iwarp => has_cm && !port.addresses.is_empty(),
            _ => false,
        };
        let usable = self.can_lock_a_channel(&context)?
            && ports.iter().any(|port| port.state == "active" && connects(port));
        let notify = if transport == Transport::Iwarp { "send" } else { "imm" };
        Ok(Device {
            name: name.into(),
            provider: Provider::AUTO.name_for(name)?,
            notify,
            usable,
            ports,
        })
    }

    fn examine_port(
        &mut self,
        device: &str,
        transport: Transport,
        port: &immring_verbs::Port,
    ) -> Result<Port> {
        let addresses = port.ip_addresses()?;
        let interface = port.gids.iter().find_map(|gid| gid.interface.as_deref());
        if port.state != PortState::Active {
            self.problems.push(remedies::port_down(device, port.number, interface));
        } else if addresses.is_empty() {
            self.problems.push(remedies::no_address(device, port.number, interface));
        }
        let state = match port.state {
            PortState::Active => "active",
            PortState::Initialising => "initialising",
            _ => "down",
        };
        let link = match (transport, port.link_layer) {
            (Transport::Iwarp, _) => "iWARP",
            (Transport::InfiniBand, LinkLayer::InfiniBand) => "InfiniBand",
            (Transport::InfiniBand, _) => "RoCE",
            _ => "other",
        };
        Ok(Port { number: port.number, state, link, mtu: port.mtu.bytes(), addresses })
    }

    /// Tries it, since whether the limit applies depends on the user's privileges and the driver.
    fn can_lock_a_channel(&mut self, context: &Arc<Context>) -> Result<bool> {
        let needed = self.locked_memory.channel_bytes;
        let domain = immring_verbs::ProtectionDomain::new(context)?;
        let mapping = Arc::new(Mapping::new(needed.try_into()?)?);
        match immring_verbs::Region::register(
            &domain,
            &mapping,
            0..mapping.len(),
            immring_core::provider::Access::LOCAL_WRITE,
        ) {
            Ok(_) => Ok(true),
            Err(immring_verbs::Error::LockedMemory { limit, .. }) => {
                let problem = remedies::low_memory_limit(limit, needed);
                if self.problems.iter().all(|known| known.problem != problem.problem) {
                    self.problems.push(problem);
                }
                Ok(false)
            }
            Err(error) => Err(error.into()),
        }
    }
}
