//! `immring doctor`: what this machine has, and what stands in the way.

mod attempt;
mod remedies;
mod survey;
mod trial;

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::BinaryBytes;

use self::survey::{Device, Fallback, Port, Survey};

/// List the RDMA devices, other transports, libraries and limits, with a fix for each problem
///
/// The exit status is 0 if at least one device is usable, or with --test if no assumption failed.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print one JSON object in place of the report
    #[arg(long)]
    json: bool,
    /// Try all that immring assumes of a device, between two ends on this address of its own
    #[arg(long, value_name = "ADDR")]
    test: Option<String>,
    /// The device to test, such as mlx5_0 [default: the address decides]
    #[arg(long, value_name = "NAME", requires = "test")]
    device: Option<String>,
    /// How long each connection or check may take
    #[arg(long, value_name = "SECONDS", default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..))]
    timeout: u16,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let timeout = Duration::from_secs(args.timeout.into());
    if let Some(address) = &args.test {
        return trial::run(address, args.device.as_deref(), timeout, args.json);
    }
    let survey = Survey::take(timeout)?;
    let report = if args.json {
        format!("{}\n", serde_json::to_string_pretty(&survey)?)
    } else {
        survey.to_string()
    };
    io::stdout().write_all(report.as_bytes())?;
    ensure!(
        survey.usable,
        "no RDMA device is usable; to do without one, pass `--transport tcp`, `shm` or `auto`, or set IMMRING_TRANSPORT"
    );
    Ok(())
}

impl Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Libraries")?;
        for library in &self.libraries {
            writeln!(
                f,
                "  {:<17}{}",
                library.name,
                if library.found { "found" } else { "missing" }
            )?;
        }
        let limit = self
            .locked_memory
            .limit_bytes
            .map_or("none".into(), |limit| BinaryBytes(limit).to_string());
        writeln!(
            f,
            "\nLocked memory\n  limit {limit}; a default channel needs {}",
            BinaryBytes(self.locked_memory.channel_bytes)
        )?;
        writeln!(f, "\nDevices{}", if self.devices.is_empty() { "\n  none" } else { "" })?;
        self.devices.iter().try_for_each(|device| device.fmt(f))?;
        writeln!(f, "\nTransports that need no device")?;
        for Fallback { name, reaches, usable } in &self.transports {
            writeln!(f, "  {name}: reaches {reaches}, {}", verdict(*usable))?;
        }
        if !self.warnings.is_empty() {
            writeln!(f, "\nWarnings\n  {}", self.warnings.join("\n  "))?;
        }
        if !self.problems.is_empty() {
            writeln!(f, "\nProblems")?;
        }
        self.problems
            .iter()
            .try_for_each(|problem| writeln!(f, "  {}\n    fix: {}", problem.problem, problem.fix))
    }
}

impl Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = verdict(self.usable);
        writeln!(
            f,
            "  {}: provider {}, notify {}, {verdict}",
            self.name, self.provider, self.notify
        )?;
        for port in &self.ports {
            writeln!(f, "    port {}: {port}", port.number)?;
            if let Some(bootstraps) = port.bootstraps.as_ref().filter(|it| !it.is_empty()) {
                writeln!(f, "      connects with --bootstrap {}", bootstraps.join(" or "))?;
            }
        }
        Ok(())
    }
}

impl Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}, MTU {}", self.state, self.link, self.mtu)?;
        self.addresses.iter().try_for_each(|address| write!(f, ", {address}"))
    }
}

fn verdict(usable: bool) -> &'static str {
    if usable { "usable" } else { "not usable" }
}
