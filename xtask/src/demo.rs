//! `cargo xtask demo`: a file through `immring pipe`, checked and timed, and then `immring perf`.

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use immring_guest::{Guest, RXE, SIW, inside_guest, packages};

use crate::pipe::{End, Source, address_of, check, connect, report};
use crate::setup::Setup;
use crate::{cargo, model, process};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    setup: Setup,
    /// The file to stream [default: Cargo.lock, repeated to 16 MiB]
    file: Option<PathBuf>,
    /// What carries it
    #[arg(long, value_delimiter = ',', default_value = "tcp,shm")]
    device: Vec<Device>,
    /// The `immring` command, already built; the device is then expected to be present
    #[arg(long, hide = true)]
    built: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Device {
    /// No device: iWARP on a TCP socket, between two processes
    Tcp,
    /// No device: shared memory, between two processes
    Shm,
    /// The simulated device, in one process
    Sim,
    /// The kernel's soft RoCE driver, in a guest
    Rxe,
    /// The kernel's soft iWARP driver, in a guest
    Siw,
    /// NVIDIA's library on a software model of the NIC
    Mlx5,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let source = Source::new(args.file.clone())?;
    if let Some(immring) = &args.built {
        return args.device.iter().try_for_each(|&device| stream(immring, device, &source));
    }
    let immring = cargo::immring()?.context("immring-cli has no `immring` command")?;
    args.device.iter().try_for_each(|&device| provide(&args, &immring, device, &source))
}

/// Streams in a place that has the device.
fn provide(args: &Args, immring: &Path, device: Device, source: &Source) -> Result<()> {
    let mut again = process::xtask();
    let name = device.to_possible_value().expect("no variant is skipped");
    again.args(["demo", "--device", name.get_name(), "--built"]).arg(immring);
    again.arg("--").args(&args.file);
    match device {
        Device::Rxe | Device::Siw if !inside_guest() => {
            let guest = Guest::boot(args.setup.guest())?;
            let output = guest.spawn_forwarded(&again)?.wait(Duration::MAX);
            guest.switch_off()?;
            ensure!(output?.status.success(), "the demo failed in the guest");
        }
        Device::Mlx5 => {
            packages::require(model::PACKAGES, args.setup.install())?;
            let mut launcher = Command::new(model::build()?);
            launcher.arg("--").arg(again.get_program()).args(again.get_args());
            ensure!(launcher.status()?.success(), "the demo failed on the model");
        }
        Device::Tcp | Device::Shm => {
            stream(immring, device, source)?;
            measure(immring, name.get_name())?;
        }
        _ => stream(immring, device, source)?,
    }
    Ok(())
}

/// A stream's rate is mostly that of the pipes and the checking, so this shows the channel's own.
fn measure(immring: &Path, transport: &str) -> Result<()> {
    let perf = |words: &str, figure| {
        let ends = [(); 2].map(|()| {
            let mut command = Command::new(immring);
            command.args(["perf", "--json", "--transport", transport]).args(words.split(' '));
            command
        });
        let report = report(connect(ends, LOOPBACK)?)?;
        report.pointer(figure).and_then(|it| it.as_f64()).context("`immring perf` gave no result")
    };
    let latency = perf("lat --size 64 --count 10000", "/latency_ns/p50")? / 1e3;
    let small = perf("bw --size 64 --count 2000000 --batch 512", "/msgs_per_sec")? / 1e6;
    let large = perf("bw --size 64KiB --count 5000", "/bytes_per_sec")? / 1e9;
    println!("64 B: {latency:.2} µs one way, and {small:.1} million a second in batches");
    println!("64 KiB: {large:.1} GB/s\n");
    Ok(())
}

fn stream(immring: &Path, device: Device, source: &Source) -> Result<()> {
    let pipe = |args: &[&str]| {
        let mut command = Command::new(immring);
        command.arg("pipe").args(args);
        command
    };
    let both = |args: &[&str]| [pipe(args), pipe(args)];
    let (ends, what) = match device {
        Device::Tcp => {
            (connect(both(&["--transport", "tcp"]), LOOPBACK)?, "tcp, between two processes")
        }
        Device::Shm => (
            connect(both(&["--transport", "shm"]), LOOPBACK)?,
            "shared memory, between two processes",
        ),
        Device::Sim => (vec![End::start(&mut pipe(&["--loopback"]))?], "the simulated device"),
        Device::Rxe => (
            connect(both(&[]), address_of(RXE.name)?)?,
            "the kernel's rxe driver in a virtual machine",
        ),
        Device::Siw => (
            connect(both(&[]), address_of(SIW.name)?)?,
            "the kernel's siw driver in a virtual machine",
        ),
        Device::Mlx5 => (
            connect(both(&["--bootstrap", "tcp", "--device", model::DEVICE]), LOOPBACK)?,
            "a software model of an mlx5 NIC, not hardware",
        ),
    };
    let ways = if ends.len() == 2 { " each way at once" } else { "" };

    let start = Instant::now();
    check(ends, source)?;
    let seconds = start.elapsed().as_secs_f64();
    let rate = source.len as f64 / f64::from(1 << 20) / seconds;
    println!("streamed {} through {what}", source.name);
    println!("{} bytes{ways}, byte-exact, in {seconds:.3} s: {rate:.1} MiB/s", source.len);
    Ok(())
}
