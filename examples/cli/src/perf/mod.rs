//! `immring perf`: latency and bandwidth, through the public API alone.

mod measure;
mod pages;
mod plan;
mod report;

use std::io::{self, Write};

use anyhow::Result;

use self::plan::{Plan, Test};
use crate::connection::{Flags, parse_bytes};
use crate::stats::Identity;

/// Measure latency or bandwidth between two machines
///
/// The listener serves one run and exits. The client chooses the work, and prints the result.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  immring perf bw --listen 192.0.2.1:7471\n  immring perf bw 192.0.2.1:7471 --size 64 --count 1000000 --batch 64"
)]
pub(crate) struct Args {
    /// What to measure
    test: Test,
    /// host:port or [v6]:port
    #[arg(value_name = "ADDR")]
    address: String,
    /// Serve one run on ADDR, in place of connecting to it
    #[arg(long)]
    listen: bool,
    /// Bytes in each message, or page
    #[arg(long, value_name = "BYTES", default_value = "64", value_parser = parse_bytes)]
    size: usize,
    /// Messages for bw, round trips for lat, or transfers [default: 100000, 10000 or 1000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Messages for each flush; lat sends this many each way in every round trip
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    batch: u64,
    /// Pages in each transfer, for write and read
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u64).range(1..))]
    pages: u64,
    /// Print one JSON object in place of the table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let channel = args.flags.open(&args.address, args.listen)?;
    let report = if args.listen {
        measure::serve(&channel, args.test)?;
        None
    } else {
        let count = args.count.unwrap_or(match args.test {
            Test::Bw => 100_000,
            Test::Lat => 10_000,
            Test::Write | Test::Read => 1000,
        });
        let batch = if args.test.moves_pages() { args.pages } else { args.batch };
        let plan = Plan { test: args.test, size: args.size, count, batch };
        let outcome = measure::drive(&channel, &plan)?;
        Some(if args.json {
            report::json(&channel, &plan, &outcome)
        } else {
            report::table(&channel, &plan, &outcome)
        })
    };
    if args.flags.stats {
        Identity::of(&channel).print_with(&[channel.stats()]);
    }
    channel.close()?;
    Ok(io::stdout().write_all(report.unwrap_or_default().as_bytes())?)
}
