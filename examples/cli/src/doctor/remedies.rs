//! Problems, each with the command that fixes it.

use std::fs;

use immring_verbs::sys::Library;
use serde::Serialize;

#[derive(Serialize)]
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
    if !has_entries("/sys/class/infiniband") {
        let interface = default_interface().unwrap_or_else(|| "INTERFACE".into());
        let fix = format!(
            "sudo modprobe rdma_rxe && sudo rdma link add rxe0 type rxe netdev {interface}"
        );
        problem("the kernel has no RDMA device; without an RDMA NIC, add one in software", fix)
    } else if !has_entries("/dev/infiniband") {
        problem("the kernel's RDMA devices are not open to programs", "sudo modprobe ib_uverbs")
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

pub(super) fn port_down(device: &str, port: u8, interface: Option<&str>) -> Problem {
    let what = format!("port {port} of {device} is not active");
    match interface {
        Some(interface) => problem(
            format!("{what}; check the cable too"),
            format!("sudo ip link set {interface} up"),
        ),
        None => problem(
            format!("{what}; it needs a cable and a subnet manager"),
            "sudo systemctl start opensm",
        ),
    }
}

pub(super) fn no_address(device: &str, port: u8, interface: Option<&str>) -> Problem {
    let what = format!("port {port} of {device} has no IP address, which rdma_cm needs");
    match interface {
        Some(interface) => {
            problem(what, format!("sudo ip address add ADDRESS/PREFIX dev {interface}"))
        }
        None => {
            problem(what, "sudo modprobe ib_ipoib && sudo ip address add ADDRESS/PREFIX dev ib0")
        }
    }
}

pub(super) fn low_memory_limit(limit: u64, needed: u64) -> Problem {
    problem(
        format!("the locked-memory limit is {limit} bytes, and one default channel needs {needed}"),
        "sudo prlimit --memlock=unlimited --pid $$",
    )
}

fn install(library: Library) -> String {
    if fs::exists("/usr/bin/dnf").unwrap_or(false) {
        format!("sudo dnf install {}", library.fedora_package())
    } else {
        format!("sudo apt install {}", library.debian_package())
    }
}

fn has_entries(folder: &str) -> bool {
    fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some())
}

fn default_interface() -> Option<String> {
    fs::read_to_string("/proc/net/route").ok()?.lines().find_map(|route| {
        let mut fields = route.split_whitespace();
        let interface = fields.next()?;
        (fields.next()? == "00000000").then(|| interface.to_owned())
    })
}
