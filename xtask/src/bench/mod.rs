//! `cargo xtask bench`: immring and its peers in one run, so that every target is a ratio.

mod chart;
mod conda;
mod cpu;
mod many_peers;
mod memory;
mod model;
mod native;
mod report;
mod shapes;
mod soft;
mod sweep;
mod tool;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::ValueEnum;
use immring_guest::{Guest, RXE, SIW, packages};

use self::model::Model;
use self::report::Table;
use self::tool::{Bench, Statistic};
use crate::cargo;
use crate::setup::Setup;

const CHART: &str = "docs/performance.svg";

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    setup: Setup,
    /// Exit with status 1 if a target is missed
    #[arg(long)]
    check: bool,
    /// Run just these parts, and leave the chart alone
    #[arg(long, value_name = "PART", value_delimiter = ',')]
    only: Vec<Part>,
    #[command(flatten)]
    selection: cpu::Selection,
    /// How many times each timed contest is repeated [default: 7 in the guest, 5 natively]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    rounds: Option<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// Instructions and nanoseconds on the mlx5 model, beside libmlx5 and UCX
    Mlx5,
    /// Cost with more messages, a larger ring and idle channels
    Growth,
    /// A channel's memory, as the guest's kernel counts it
    Memory,
    /// Memory and idle CPU with thousands of channels in one hub
    ManyPeers,
    /// Rates and latency on rxe in the guest, beside perftest and rstream
    Rxe,
    /// The same on siw
    Siw,
    /// Rates and latency on a loopback socket, beside UCX and a bare socket
    Tcp,
    /// The same in shared memory, beside UCX
    Shm,
    /// Just the median latencies on rxe and siw (only on request)
    Medians,
    /// Each default beside its alternatives (only on request)
    Defaults,
    /// Each peer's settings beside their alternatives (only on request)
    Peers,
}

impl Part {
    fn needs_guest(self) -> bool {
        !matches!(self, Self::Mlx5 | Self::Growth | Self::Tcp | Self::Shm)
    }
}

const USUAL: [Part; 8] = [
    Part::Mlx5,
    Part::Growth,
    Part::Tcp,
    Part::Shm,
    Part::Memory,
    Part::ManyPeers,
    Part::Rxe,
    Part::Siw,
];

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let start = Instant::now();
    let parts = if args.only.is_empty() { &USUAL[..] } else { &args.only };
    let driver = || build("immring-bench", "immring-bench");
    let (mut tables, mut sizes) = (Vec::new(), Vec::new());
    let mut show = |table: Table| {
        println!("{table}");
        tables.push(table);
    };

    if parts.iter().any(|part| matches!(part, Part::Mlx5 | Part::Growth)) {
        let model = Model::prepare(driver()?, args.setup.install())?;
        if parts.contains(&Part::Mlx5) {
            sizes = cpu::costs(&model, &args.selection, &mut show)?;
        }
        if parts.contains(&Part::Growth) {
            show(cpu::growth(&model)?);
        }
    }
    for (part, transport) in [(Part::Tcp, &native::TCP), (Part::Shm, &native::SHM)] {
        if parts.contains(&part) {
            let programs =
                native::Programs::prepare(build("immring-cli", "immring")?, args.setup.install())?;
            show(programs.table(transport, args.rounds.unwrap_or(5).into())?);
        }
    }
    if parts.iter().any(|part| part.needs_guest()) {
        packages::require(tool::PACKAGES, args.setup.install())?;
        let guest = Guest::boot(args.setup.guest())?;
        let immring = build("immring-cli", "immring")?;
        let bench = Bench::new(&guest, &immring, args.rounds.unwrap_or(7).into());
        for part in parts {
            match part {
                Part::Mlx5 | Part::Growth | Part::Tcp | Part::Shm => {}
                Part::Memory => show(memory::table(&guest, &driver()?)?),
                Part::ManyPeers => show(many_peers::table(&guest)?),
                Part::Rxe => show(soft::table(&bench, RXE, None)?),
                Part::Siw => show(soft::table(&bench, SIW, None)?),
                Part::Medians => {
                    for device in [RXE, SIW] {
                        show(soft::table(&bench, device, Some(Statistic::Median))?);
                    }
                }
                Part::Defaults => sweep::defaults(&bench)?,
                Part::Peers => sweep::peers(&bench)?,
            }
        }
        guest.switch_off()?;
    }

    if args.only.is_empty() {
        fs::write(cargo::root().join(CHART), chart::draw(&sizes, &tables)).context(CHART)?;
        println!("wrote {CHART}");
    }
    let verdicts: Vec<_> =
        tables.iter().flat_map(|table| &table.rows).filter_map(|row| row.is_met()).collect();
    let met = verdicts.iter().filter(|&&met| met).count();
    println!("{met} of {} targets met, in {} s", verdicts.len(), start.elapsed().as_secs());
    Ok(if args.check && met < verdicts.len() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Builds a program with cargo's own release profile.
fn build(package: &str, name: &str) -> Result<PathBuf> {
    let programs = cargo::build(cargo::command("build").args(["--release", "--package", package]))?;
    let program = programs.into_iter().find(|program| program.target.name == name);
    Ok(program.with_context(|| format!("{name} was not built"))?.executable)
}
