//! Problems, each with the command that fixes it.

use std::fs;
use std::net::IpAddr;

use immring_verbs::sys::Library;
use immring_verbs::{Device, LinkLayer, Port, PortState, Transport, locked_memory_limit};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use serde::Serialize;

#[derive(PartialEq, Serialize)]
pub(super) struct Problem {
    pub(super) problem: String,
    pub(super) fix: String,
}

fn problem(problem: impl Into<String>, fix: impl Into<String>) -> Problem {
    Problem { problem: problem.into(), fix: fix.into() }
}

pub(super) fn missing_library(library: Library) -> Problem {
    problem(format!("{library} is missing or too old"), install(library))
}

/// libibverbs lists nothing. The kernel may still have devices, which it cannot see.
pub(super) fn no_device() -> Problem {
    if !has_entry("/sys/class/infiniband", "") {
        let interface = default_interface().unwrap_or_else(|| "INTERFACE".into());
        let fix = format!(
            "sudo modprobe rdma_rxe && sudo rdma link add rxe0 type rxe netdev {interface}"
        );
        problem("the kernel has no RDMA device; without an RDMA NIC, add one in software", fix)
    } else if !has_entry("/dev/infiniband", "uverbs") {
        problem(
            "the kernel's RDMA devices are not open to programs; a container needs /dev/infiniband passed in",
            "sudo modprobe ib_uverbs",
        )
    } else {
        problem("libibverbs has no plug-in for the kernel's RDMA devices", install(Library::Mlx5))
    }
}

pub(super) fn cannot_open(device: &str, reason: &str) -> Problem {
    problem(format!("{device} cannot be used: {reason}"), "sudo chmod a+rw /dev/infiniband/uverbs*")
}

pub(super) fn no_connection_manager() -> Problem {
    problem(
        "rdma_cm is not open to this user, so only `--bootstrap tcp` can work",
        "sudo modprobe rdma_ucm && sudo chmod a+rw /dev/infiniband/rdma_cm",
    )
}

/// What keeps a port from connecting, as far as its description shows.
pub(super) fn of_port(device: &Device, port: &Port, addresses: &[IpAddr]) -> Option<Problem> {
    if device.transport == Transport::Other {
        let what = format!("{} has no reliable connections, which immring needs", device.name);
        return Some(problem(what, "export IMMRING_TRANSPORT=tcp"));
    }
    let name = format!("port {} of {}", port.number, device.name);
    let interface = port.gids.iter().find_map(|gid| gid.interface.as_deref());
    let no_address = format!("{name} has no IP address, which rdma_cm needs");
    Some(match (port.link_layer, port.state, interface) {
        (_, PortState::Active, _) if !addresses.is_empty() => return None,
        (_, PortState::Active, Some(interface)) => {
            problem(no_address, format!("sudo ip address add ADDRESS/PREFIX dev {interface}"))
        }
        (LinkLayer::InfiniBand, PortState::Active, None) => problem(
            no_address,
            "sudo modprobe ib_ipoib && sudo ip address add ADDRESS/PREFIX dev ib0",
        ),
        (LinkLayer::InfiniBand, ..) => problem(
            format!("{name} is not active; it needs a cable and a subnet manager"),
            "sudo systemctl start opensm",
        ),
        (_, PortState::Active, None) => problem(
            format!(
                "{name} has no interface here, in this network namespace; share the host's \
                 network, or move a macvlan or a virtual function of the NIC into this one"
            ),
            "docker run --network=host --device=/dev/infiniband IMAGE",
        ),
        _ => problem(
            format!("{name} is not active; check the cable too"),
            format!("sudo ip link set {} up", interface.unwrap_or("INTERFACE")),
        ),
    })
}

/// `reason` is what an end printed. A limit of the process is one problem for all devices.
pub(super) fn cannot_connect(
    device: &str,
    ip: IpAddr,
    bootstrap: &str,
    reason: &str,
    channel_bytes: u64,
) -> Problem {
    let errno = |errno: Errno| reason.contains(&format!("os error {})", errno.raw_os_error()));
    match locked_memory_limit() {
        Some(limit) if reason.contains("locked-memory limit") => problem(
            format!(
                "the locked-memory limit is {limit} bytes, and one default channel needs \
                 {channel_bytes}, besides its queues"
            ),
            "sudo prlimit --memlock=unlimited --pid $$",
        ),
        _ if errno(Errno::MFILE) => few_descriptors(),
        _ if errno(Errno::AGAIN) => problem(
            format!("this user may start no more processes or threads: {reason}"),
            "sudo prlimit --nproc=unlimited --pid $$",
        ),
        _ => problem(
            format!("{device} does not connect with `--bootstrap {bootstrap}`: {reason}"),
            format!("immring doctor --test {ip} --device {device} --verbose"),
        ),
    }
}

pub(super) fn few_descriptors() -> Problem {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    problem(
        format!("the limit of {limit} descriptors leaves too few for a channel"),
        format!("sudo prlimit --nofile={} --pid $$", limit.saturating_mul(2).max(1024)),
    )
}

fn install(library: Library) -> String {
    if fs::exists("/usr/bin/dnf").unwrap_or(false) {
        format!("sudo dnf install {}", library.fedora_package())
    } else {
        format!("sudo apt install {}", library.debian_package())
    }
}

fn has_entry(folder: &str, prefix: &str) -> bool {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
}

fn default_interface() -> Option<String> {
    fs::read_to_string("/proc/net/route").ok()?.lines().find_map(|route| {
        let mut fields = route.split_whitespace();
        let interface = fields.next()?;
        (fields.next()? == "00000000").then(|| interface.to_owned())
    })
}
