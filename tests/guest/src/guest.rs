//! Booting guests, and running commands in them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt, thread};

use anyhow::{Context, Result, bail, ensure};

use crate::image::Image;
use crate::job::{Job, Port, Route};
use crate::packages::Install;
use crate::qemu::Qemu;
use crate::tool::show;

/// Far beyond the usual few seconds, for loaded machines.
const PATIENCE: Duration = Duration::from_secs(300);
const PASSED_PREFIXES: [&str; 5] = ["IMMRING_", "RUST", "CARGO_", "PROPTEST_", "LC_"];
const PASSED_NAMES: [&str; 5] = ["PATH", "HOME", "LANG", "TERM", "NO_COLOR"];
const KERNEL_FAULTS: [&str; 4] = ["BUG:", "kernel BUG at", "Oops:", "Kernel panic"];

/// One of the two RDMA devices that every guest has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    /// The RDMA device's name.
    pub name: &'static str,
    /// The network interface under it.
    pub interface: &'static str,
    ipv4_network: [u8; 3],
    card: u8,
}

/// The soft RoCE device.
pub const RXE: Device =
    Device { name: "rxe0", interface: "rxe0if", ipv4_network: [192, 0, 2], card: 0 };
/// The soft iWARP device.
pub const SIW: Device =
    Device { name: "siw0", interface: "siw0if", ipv4_network: [198, 51, 100], card: 1 };

/// How to boot a guest.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Use KVM instead of software emulation.
    pub kvm: bool,
    /// Whether to install missing packages.
    pub install: Install,
}

impl Default for Options {
    /// For tests: installs nothing, and uses KVM if `IMMRING_KVM` is `1`.
    fn default() -> Self {
        let kvm = env::var_os("IMMRING_KVM").is_some_and(|value| value == "1");
        Self { kvm, install: Install::Forbidden }
    }
}

/// Whether this process is itself running in a guest.
pub fn inside_guest() -> bool {
    env::var_os("IMMRING_GUEST").is_some()
}

/// A running guest. Dropping it switches it off.
pub struct Guest {
    qemu: Qemu,
    port: Arc<Port>,
    host: u8,
}

impl Guest {
    /// Installs the packages and builds the image, if need be. Booting does this too.
    pub fn prepare(options: Options) -> Result<()> {
        Image::prepare(options.install).map(drop)
    }

    /// Boots a guest whose devices sit on dummy interfaces.
    pub fn boot(options: Options) -> Result<Self> {
        Self::start(&Image::prepare(options.install)?, options, 1, Vec::new())?.ready()
    }

    /// Boots two guests, with one private cable between their rxe devices and one for siw.
    pub fn boot_pair(options: Options) -> Result<[Self; 2]> {
        let image = Image::prepare(options.install)?;
        let (rxe, siw) = (UnixStream::pair()?, UnixStream::pair()?);
        let first = Self::start(&image, options, 1, vec![rxe.0, siw.0])?;
        let second = Self::start(&image, options, 2, vec![rxe.1, siw.1])?;
        Ok([first.ready()?, second.ready()?])
    }

    fn start(image: &Image, options: Options, host: u8, cables: Vec<UnixStream>) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let qemu = Qemu::start(image, options.kvm, host, theirs, cables)?;
        Ok(Self { qemu, port: Port::open(ours)?, host })
    }

    fn ready(mut self) -> Result<Self> {
        match self.port.wait_until_ready(PATIENCE) {
            Ok(()) => Ok(self),
            Err(error) => bail!("cannot boot: {error}. Its console:\n{}", self.qemu.kill()),
        }
    }

    /// This guest's IPv4 address on `device`.
    pub fn ipv4(&self, device: Device) -> Ipv4Addr {
        let [a, b, c] = device.ipv4_network;
        Ipv4Addr::new(a, b, c, self.host)
    }

    /// This guest's IPv6 address on `device`.
    pub fn ipv6(&self, device: Device) -> Ipv6Addr {
        Ipv6Addr::new(0x2001, 0xdb8, u16::from(device.card) + 1, 0, 0, 0, 0, self.host.into())
    }

    /// Starts `command` as root and collects its output. Its stdio settings are ignored.
    pub fn spawn(&self, command: &Command) -> Result<Job> {
        self.port.spawn(show(command), &describe(command)?, Route::Collect)
    }

    /// Like [`Guest::spawn`], but the output goes to this process's stdout and stderr.
    pub fn spawn_forwarded(&self, command: &Command) -> Result<Job> {
        self.port.spawn(show(command), &describe(command)?, Route::Forward)
    }

    /// Starts a shell script.
    pub fn spawn_sh(&self, script: &str) -> Result<Job> {
        self.spawn(Command::new("sh").args(["-ec", script]))
    }

    /// Runs a shell script to success and returns its stdout.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.sh_within(script, PATIENCE)
    }

    /// The same, for one that takes long.
    pub fn sh_within(&self, script: &str, limit: Duration) -> Result<String> {
        let output = self.spawn_sh(script)?.wait(limit)?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{script}` failed ({}): {stderr}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Impairs what this guest sends on `device`, in the words of tc-netem(8): `"loss 2%"`.
    /// An empty string ends the impairment.
    pub fn set_netem(&self, device: Device, impairment: &str) -> Result<()> {
        let qdisc = if impairment.is_empty() { "pfifo_fast" } else { "netem" };
        let interface = device.interface;
        self.sh(&format!("tc qdisc replace dev {interface} root {qdisc} {impairment}")).map(drop)
    }

    /// Sets the MTU of the interface under `device`.
    pub fn set_mtu(&self, device: Device, mtu: u32) -> Result<()> {
        self.sh(&format!("ip link set {} mtu {mtu}", device.interface)).map(drop)
    }

    /// Pulls or replugs the cable of `device` in one of a pair. This guest loses its carrier;
    /// the other hears only silence.
    ///
    /// `ip link set down` is no substitute: rxe then fails all its queue pairs, the connection
    /// manager's included, and never connects again.
    pub fn set_link(&self, device: Device, up: bool) -> Result<()> {
        self.qemu.set_link(device.card, up)?;
        let file = format!("/sys/class/net/{}/operstate", device.interface);
        let state = if up { "up" } else { "down" };
        self.sh(&format!("until grep -qx {state} {file}; do sleep 0.05; done")).map(drop)
    }

    /// Cuts the power: no connection is closed first. Fails if the kernel had crashed or
    /// reported a bug.
    pub fn switch_off(mut self) -> Result<()> {
        let stopped = self.port.is_closed();
        let console = self.qemu.kill();
        let faulty = KERNEL_FAULTS.iter().any(|fault| console.contains(fault));
        ensure!(!faulty, "the guest's kernel failed. Its console:\n{console}");
        ensure!(!stopped, "the guest stopped by itself. Its console:\n{console}");
        Ok(())
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let console = self.qemu.kill();
        if thread::panicking() && !console.is_empty() {
            eprintln!("console of guest {}:\n{console}", self.host);
        }
    }
}

impl fmt::Debug for Guest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guest").field("host", &self.host).finish_non_exhaustive()
    }
}

/// The body of a `Spawn` frame.
fn describe(command: &Command) -> Result<Vec<u8>> {
    ensure!(!command.get_program().is_empty(), "the command is empty");
    let here = env::current_dir().context("cannot find the current directory")?;
    let directory = command.get_current_dir().map_or(here.clone(), |path| here.join(path));
    let mut fields = vec![directory.into_os_string()];
    for (mut name, value) in environment(command) {
        name.extend(["=".as_ref(), value.as_os_str()]);
        fields.push(name);
    }
    fields.extend([OsString::new(), command.get_program().into()]);
    fields.extend(command.get_args().map(Into::into));
    Ok(fields.iter().map(|field| field.as_bytes()).collect::<Vec<_>>().join(&0))
}

fn environment(command: &Command) -> BTreeMap<OsString, OsString> {
    let passed = |name: &str| {
        PASSED_NAMES.contains(&name) || PASSED_PREFIXES.iter().any(|start| name.starts_with(start))
    };
    let mut variables: BTreeMap<_, _> =
        env::vars_os().filter(|(name, _)| name.to_str().is_some_and(passed)).collect();
    // The command runs as root, whoever started it.
    variables.entry("PATH".into()).or_insert("/usr/bin:/bin".into()).push(":/usr/sbin:/sbin");
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => variables.insert(name.into(), value.into()),
            None => variables.remove(name),
        };
    }
    variables
}
