//! `cargo xtask demo`: a file through `immring pipe`, checked and timed.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use immring_guest::{Guest, RXE, SIW, inside_guest, packages, tool};

use crate::devices::RdmaDevice;
use crate::setup::Setup;
use crate::{cargo, model, process};

const DEFAULT_FILE: &str = "Cargo.lock";
/// The default file is repeated to this length, or the rate would be that of starting up.
const DEFAULT_BYTES: usize = 16 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    setup: Setup,
    /// The file to stream [default: Cargo.lock, repeated to 16 MiB]
    file: Option<PathBuf>,
    /// What carries it
    #[arg(long, default_value = "sim")]
    device: Device,
    /// The `immring` command, already built; the device is then expected to be present
    #[arg(long, hide = true)]
    built: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Device {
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
        return stream(immring, args.device, &source);
    }
    let immring = cargo::immring()?.context("immring-cli has no `immring` command")?;
    let mut again = process::xtask();
    let device = args.device.to_possible_value().expect("no variant is skipped");
    again.args(["demo", "--device", device.get_name(), "--built"]).arg(&immring);
    again.arg("--").args(&args.file);
    match args.device {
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
        _ => stream(&immring, args.device, &source)?,
    }
    Ok(())
}

fn stream(immring: &Path, device: Device, source: &Source) -> Result<()> {
    let pipe = |args: &[&str]| {
        let mut command = Command::new(immring);
        command.arg("pipe").args(args);
        command
    };
    let (ends, what) = match device {
        Device::Sim => (vec![End::start(&mut pipe(&["--loopback"]))?], "the simulated device"),
        Device::Rxe => (
            connect(|| pipe(&[]), address_of(RXE.name)?)?,
            "the kernel's rxe driver in a virtual machine",
        ),
        Device::Siw => (
            connect(|| pipe(&[]), address_of(SIW.name)?)?,
            "the kernel's siw driver in a virtual machine",
        ),
        Device::Mlx5 => (
            connect(
                || pipe(&["--bootstrap", "tcp", "--device", model::DEVICE]),
                Ipv4Addr::LOCALHOST.into(),
            )?,
            "a software model of an mlx5 NIC, not hardware",
        ),
    };
    let ways = if ends.len() == 2 { " each way at once" } else { "" };

    let start = Instant::now();
    thread::scope(|scope| {
        let checks: Vec<_> =
            ends.into_iter().map(|end| scope.spawn(|| end.check(source))).collect();
        checks.into_iter().try_for_each(|check| check.join().expect("checking does not panic"))
    })?;
    let seconds = start.elapsed().as_secs_f64();
    let rate = source.len as f64 / f64::from(1 << 20) / seconds;
    println!("streamed {} through {what}", source.name);
    println!("{} bytes{ways}, byte-exact, in {seconds:.3} s: {rate:.1} MiB/s", source.len);
    Ok(())
}

fn address_of(device: &str) -> Result<IpAddr> {
    RdmaDevice::named(device)?.address()?.with_context(|| format!("{device} has no IP address"))
}

/// Starts a listening `pipe` and a connecting one.
fn connect(pipe: impl Fn() -> Command, ip: IpAddr) -> Result<Vec<End>> {
    let free_port = TcpListener::bind((ip, 0))?.local_addr()?.port();
    let address = SocketAddr::new(ip, free_port).to_string();
    let mut listener = End::start(pipe().args(["--listen", &address]).stderr(Stdio::piped()))?;
    let mut stderr = BufReader::new(listener.0.stderr.take().expect("stderr is piped"));
    let mut lines = (&mut stderr).lines().map_while(Result::ok).inspect(|line| eprintln!("{line}"));
    ensure!(lines.any(|line| line.starts_with("listening on")), "the listener did not start");
    thread::spawn(move || io::copy(&mut stderr, &mut io::stderr()));
    Ok(vec![listener, End::start(pipe().arg(&address))?])
}

/// A running `immring pipe`, killed if dropped early.
struct End(Child);

impl End {
    fn start(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        child.map(Self).with_context(|| format!("cannot run `{}`", tool::show(command)))
    }

    /// Feeds it `source`, and expects the same back.
    fn check(mut self, source: &Source) -> Result<()> {
        let mut stdin = self.0.stdin.take().expect("stdin is piped");
        let mut input = source.open()?;
        // A failed copy shows as a short stream.
        thread::spawn(move || io::copy(&mut input, &mut stdin));
        let received = compare(self.0.stdout.take().expect("stdout is piped"), source.open()?)?;
        let status = self.0.wait()?;
        ensure!(status.success(), "`immring pipe` failed ({status})");
        ensure!(received == source.len, "only {received} of {} bytes arrived", source.len);
        Ok(())
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Checks that `actual` is a prefix of `expected`, and returns its length.
fn compare(mut actual: impl Read, mut expected: impl Read) -> Result<u64> {
    let (mut got, mut want) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    let mut offset = 0;
    while let len @ 1.. = actual.read(&mut got)? {
        expected.read_exact(&mut want[..len]).context("more bytes arrived than were sent")?;
        if got[..len] != want[..len] {
            let same = got.iter().zip(&want).take_while(|(got, want)| got == want).count();
            bail!("byte {} arrived changed", offset + same as u64);
        }
        offset += len as u64;
    }
    Ok(offset)
}

struct Source {
    name: String,
    path: PathBuf,
    copies: usize,
    len: u64,
}

impl Source {
    fn new(file: Option<PathBuf>) -> Result<Self> {
        let path = file.clone().unwrap_or_else(|| cargo::root().join(DEFAULT_FILE));
        let shown = path.display();
        let metadata = fs::metadata(&path).with_context(|| format!("cannot read {shown}"))?;
        ensure!(metadata.is_file(), "{shown} is not a regular file, so cannot be read twice");
        let (name, copies) = match file {
            Some(_) => (shown.to_string(), 1),
            None => {
                let copies = DEFAULT_BYTES.div_ceil(metadata.len() as usize);
                (format!("{copies} copies of {DEFAULT_FILE}"), copies)
            }
        };
        Ok(Self { name, path, copies, len: metadata.len() * copies as u64 })
    }

    fn open(&self) -> Result<Box<dyn Read + Send>> {
        let unreadable = || format!("cannot read {}", self.path.display());
        Ok(match self.copies {
            1 => Box::new(File::open(&self.path).with_context(unreadable)?),
            n => {
                Box::new(io::Cursor::new(fs::read(&self.path).with_context(unreadable)?.repeat(n)))
            }
        })
    }
}
