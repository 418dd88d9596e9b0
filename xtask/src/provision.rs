//! `cargo xtask up` and `down`: soft devices on this machine's own kernel.
//!
//! Whatever `up` makes has `immring` in its name, and that is all the record that `down` needs.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use immring_guest::packages;
use immring_guest::tool::{as_root, read};

use crate::devices::{Interface, RdmaDevice};
use crate::setup::Installing;

const PACKAGES: &[&str] = &["iproute2", "kmod", "ibverbs-providers", "librdmacm1"];

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    installing: Installing,
    /// Set up this driver alone
    #[arg(long)]
    driver: Option<Driver>,
    /// The interface for rxe, or for --driver [default: a free one, the default route's first]
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Driver {
    Rxe,
    Siw,
}

impl Driver {
    fn name(self) -> &'static str {
        match self {
            Self::Rxe => "rxe",
            Self::Siw => "siw",
        }
    }

    fn module(self) -> &'static str {
        match self {
            Self::Rxe => "rdma_rxe",
            Self::Siw => "siw",
        }
    }

    fn drives(self, device: &RdmaDevice) -> bool {
        match self {
            Self::Rxe => device.is_rxe(),
            Self::Siw => device.is_siw(),
        }
    }

    /// Older versions of libibverbs choose their provider by the start of this name.
    fn own_device(self) -> String {
        format!("{}_immring", self.name())
    }

    fn own_interface(self) -> String {
        format!("immring-{}", self.name())
    }

    /// From a range kept for documentation, so that it hides no real host.
    fn own_address(self) -> String {
        format!("203.0.113.{}/32", self as u8 + 1)
    }
}

pub(crate) fn up(args: Args) -> Result<()> {
    packages::require(PACKAGES, args.installing.policy())?;
    let drivers = args.driver.as_ref().map_or(Driver::value_variants(), std::slice::from_ref);
    let mut wanted = args.interface.as_deref();
    let mut failed = Vec::new();
    for &driver in drivers {
        match provide(driver, wanted.take()) {
            Ok(summary) => println!("{}: {summary}", driver.name()),
            Err(error) => {
                eprintln!("{}: {error:#}", driver.name());
                failed.push(driver.name());
            }
        }
    }
    ensure!(failed.is_empty(), "could not set up {}", failed.join(" or "));
    Ok(())
}

pub(crate) fn down() -> Result<()> {
    let mut removed = Vec::new();
    for &driver in Driver::value_variants() {
        let (device, interface) = (driver.own_device(), driver.own_interface());
        if RdmaDevice::named(&device).is_ok() {
            root("rdma", &["link", "delete", &device])?;
            removed.push(device);
        }
        if Interface::all()?.iter().any(|found| found.name == interface) {
            root("ip", &["link", "delete", &interface])?;
            removed.push(interface);
        }
    }
    match &removed[..] {
        [] => println!("nothing to remove"),
        _ => println!("removed {}", removed.join(", ")),
    }
    Ok(())
}

/// Finds or makes a device of `driver`, on the `wanted` interface if one is named.
fn provide(driver: Driver, wanted: Option<&str>) -> Result<String> {
    for module in ["ib_uverbs", "rdma_ucm", driver.module()] {
        load(module)?;
    }
    let devices = RdmaDevice::all();
    let interfaces = candidates(wanted)?;
    for interface in &interfaces {
        if let Some(device) = devices.iter().find(|d| driver.drives(d) && d.uses(interface)) {
            return Ok(format!("found {}", describe(&device.name, interface)));
        }
    }
    let name = driver.own_device();
    ensure!(
        devices.iter().all(|device| device.name != name),
        "{name} exists, on another interface or one that is down: run `cargo xtask down` first"
    );

    // An address picks the device, so two devices cannot share an interface.
    let free = |interface: &Interface| !devices.iter().any(|device| device.uses(interface));
    let (interface, remark) = match (interfaces.into_iter().find(free), wanted) {
        (Some(interface), _) => (interface, ""),
        (None, Some(wanted)) => bail!("{wanted} has an RDMA device already: choose another"),
        (None, None) => (add_dummy(driver)?, ", local only as no other interface is free"),
    };
    root("rdma", &["link", "add", &name, "type", driver.name(), "netdev", &interface.name])?;
    Ok(format!("made {}{remark}", describe(&name, &interface)))
}

/// The interfaces that could carry a soft device, best first.
fn candidates(wanted: Option<&str>) -> Result<Vec<Interface>> {
    let mut usable = Interface::all()?;
    usable.retain(|interface| interface.is_ethernet() && interface.address().is_some());
    let Some(wanted) = wanted else { return Ok(usable) };
    let names: Vec<_> = usable.iter().map(|interface| interface.name.clone()).collect();
    usable.retain(|interface| interface.name == wanted);
    ensure!(
        !usable.is_empty(),
        "{wanted} is not an Ethernet interface that is up and has an address; these are: [{}]",
        names.join(", ")
    );
    Ok(usable)
}

fn add_dummy(driver: Driver) -> Result<Interface> {
    let name = driver.own_interface();
    if Interface::all()?.iter().all(|interface| interface.name != name) {
        // Left to load by itself, the module would add a dummy0 that nobody removes.
        if !is_loaded("dummy") {
            root("modprobe", &["dummy", "numdummies=0"])?;
        }
        root("ip", &["link", "add", &name, "type", "dummy"])?;
    }
    root("ip", &["address", "replace", &driver.own_address(), "dev", &name])?;
    root("ip", &["link", "set", &name, "up"])?;
    Ok(candidates(Some(&name))?.remove(0))
}

fn describe(device: &str, interface: &Interface) -> String {
    let address = interface.address().expect("a candidate has an address");
    format!("{device} on {} at {address}", interface.name)
}

fn is_loaded(module: &str) -> bool {
    Path::new("/sys/module").join(module).exists()
}

fn load(module: &str) -> Result<()> {
    if is_loaded(module) {
        return Ok(());
    }
    root("modprobe", &[module]).with_context(|| {
        let system = fs::read_to_string("/etc/os-release").unwrap_or_default();
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        format!(
            "cannot load the kernel module {module}: {}; or use `cargo xtask vm`, which brings \
             its own kernel",
            remedy(module, &system, release.trim())
        )
    })
}

/// Where to get `module`, on the system that the text of os-release describes.
fn remedy(module: &str, system: &str, release: &str) -> String {
    let ids = system.lines().filter(|line| line.starts_with("ID"));
    let like = |family| ids.clone().any(|line| line.contains(family));
    if like("ubuntu") {
        format!("install the package linux-modules-extra-{release}")
    } else if like("debian") && module == "siw" {
        "Debian's kernels omit it, so build one with CONFIG_RDMA_SIW or pass `--driver rxe`".into()
    } else if like("debian") {
        "install and boot the package linux-image-amd64 (the cloud kernel omits rxe)".into()
    } else if like("fedora") {
        format!("install the package kernel-modules-extra-{release}")
    } else {
        "install the package with your kernel's RDMA modules".into()
    }
}

fn root(program: &str, args: &[&str]) -> Result<()> {
    read(as_root(program).args(args)).map(drop)
}

#[cfg(test)]
mod tests {
    use super::remedy;

    #[test]
    fn a_derivative_gets_its_nearest_parents_package() {
        let mint = "ID=linuxmint\nID_LIKE=\"ubuntu debian\"\n";
        assert!(remedy("siw", mint, "6.8.0-1").ends_with("linux-modules-extra-6.8.0-1"));
        assert!(remedy("siw", "ID=debian\n", "6.12").contains("CONFIG_RDMA_SIW"));
    }
}
