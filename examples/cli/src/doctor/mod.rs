//! `immring doctor`: what this machine has, and what stands in the way.

mod remedies;
mod survey;

use std::fmt::{self, Display};
use std::io::{self, Write};

use anyhow::{Result, ensure};
use indicatif::BinaryBytes;

use self::survey::{Device, Fallback, Survey};

/// List the RDMA devices, other transports, libraries and limits, with a fix for each problem
///
/// The exit status is 0 if at least one device is usable.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print one JSON object in place of the report
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let survey = Survey::take()?;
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
            write!(f, "    port {}: {}, {}, MTU {}", port.number, port.state, port.link, port.mtu)?;
            port.addresses.iter().try_for_each(|address| write!(f, ", {address}"))?;
            writeln!(f)?;
        }
        Ok(())
    }
}

fn verdict(usable: bool) -> &'static str {
    if usable { "usable" } else { "not usable" }
}
