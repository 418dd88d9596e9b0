//! `cargo xtask test`: sets up and runs every part, then counts what ran where.

mod catalog;
mod checks;
mod guest;
mod libtest;
mod needs;
mod report;
mod suites;

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use immring_guest::{Guest, PACKAGES as GUEST_PACKAGES, Unavailable, packages};

use self::catalog::Catalog;
pub(crate) use self::libtest::summaries;
pub(crate) use self::report::Tally;
use self::report::{Report, Row};
use crate::setup::Setup;
use crate::{cargo, cross, model};

/// The parts, in running order. A new one needs only a line here.
const PARTS: &[Part] = &[
    Part::check("fmt", &[], checks::fmt),
    Part::check("clippy", &[], checks::clippy),
    Part::check("check", &[], checks::check),
    Part::check("doc", &[], checks::doc),
    Part::tests("unit", "host", &[], suites::unit),
    Part::tests("doctests", "host", &[], suites::doctests),
    Part::tests("tcp", "host, loopback", &[], |session| suites::transport(session, "tcp")),
    Part::tests("shm", "host", &[], |session| suites::transport(session, "shm")),
    Part::check("outside", &[], checks::outside),
    Part::check("demo", &[], checks::demo),
    Part::check("cross", cross::PACKAGES, checks::cross),
    Part::tests("guest", "guest", GUEST_PACKAGES, guest::in_guest),
    Part::tests("rxe", "guest, rxe0", GUEST_PACKAGES, guest::rxe),
    Part::tests("siw", "guest, siw0", GUEST_PACKAGES, guest::siw),
    Part { place: "host and guest", ..Part::check("compat", GUEST_PACKAGES, guest::compat) },
    Part::tests("model", "mlx5 model", model::PACKAGES, suites::model),
    Part::tests("two-hosts", "guests of their own", GUEST_PACKAGES, suites::two_hosts),
    Part { deep: true, ..Part::check("portable", &[], checks::portable) },
    Part { deep: true, ..Part::check("sanitize", GUEST_PACKAGES, checks::sanitize) },
];

/// The one part that runs under `--device`.
const DEVICE: Part = Part::tests("device", "this machine", &[], suites::device);

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(crate) setup: Setup,
    /// Run only tests whose names contain this, and no checks
    filter: Option<String>,
    /// Run only these parts
    #[arg(long, value_name = "PART", value_delimiter = ',', value_parser = part_names())]
    only: Vec<String>,
    /// Leave these parts out
    #[arg(long, value_name = "PART", value_delimiter = ',', value_parser = part_names())]
    skip: Vec<String>,
    /// Check and test only these packages
    #[arg(long, short, value_name = "NAME")]
    package: Vec<String>,
    /// Add the long suites
    #[arg(long)]
    pub(crate) deep: bool,
    /// Run the device suites on this RDMA device of this machine, and nothing else
    #[arg(long, value_name = "NAME", conflicts_with_all = ["only", "skip"])]
    device: Option<String>,
    /// Do not build the `immring` command or the host's C library; tests that need them will fail
    #[arg(long)]
    no_cli: bool,
    /// The limit for each test program [default: 600, or 7200 with --deep]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u32>,
    /// Build the tests with AddressSanitizer, as `cargo xtask sanitize` does
    #[arg(long, hide = true)]
    sanitized: bool,
    /// Take the built tests from this file, and replace it with the tally
    #[arg(long, hide = true)]
    handover: Option<PathBuf>,
}

impl Args {
    fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.unwrap_or(if self.deep { 7200 } else { 600 }).into())
    }

    fn selects(&self, part: &Part) -> bool {
        let named = |names: &[String]| names.iter().any(|name| name == part.name);
        let by_default = (part.runs_tests || self.filter.is_none()) && (self.deep || !part.deep);
        !named(&self.skip) && if self.only.is_empty() { by_default } else { named(&self.only) }
    }

    /// `cargo SUBCOMMAND` on the chosen packages.
    fn cargo(&self, subcommand: &str) -> Command {
        let mut command = cargo::command(subcommand);
        command.args(self.package.iter().flat_map(|package| ["--package", package]));
        if self.package.is_empty() {
            command.arg(if subcommand == "fmt" { "--all" } else { "--workspace" });
        }
        command
    }
}

/// An error means that the part failed or could not run.
type Run = fn(&mut Session) -> Result<Tally>;

struct Part {
    name: &'static str,
    place: &'static str,
    runs_tests: bool,
    /// Left out, unless it is named or `--deep` is given.
    deep: bool,
    packages: &'static [&'static str],
    run: Run,
}

impl Part {
    /// A part that name filters do not apply to.
    const fn check(name: &'static str, packages: &'static [&str], run: Run) -> Self {
        Self { name, place: "host", runs_tests: false, deep: false, packages, run }
    }

    const fn tests(
        name: &'static str,
        place: &'static str,
        packages: &'static [&str],
        run: Run,
    ) -> Self {
        Self { name, place, runs_tests: true, deep: false, packages, run }
    }
}

fn part_names() -> PossibleValuesParser {
    PossibleValuesParser::new(PARTS.iter().map(|part| part.name))
}

/// What the parts of one run share.
pub(crate) struct Session<'a> {
    pub(crate) args: &'a Args,
    catalog: Option<Result<Catalog, String>>,
    guest: Option<Guest>,
}

impl Session<'_> {
    /// Builds and lists the tests on first use.
    fn catalog(&mut self) -> Result<Catalog> {
        let load = || match &self.args.handover {
            Some(path) => Ok(serde_json::from_slice(&fs::read(path)?)?),
            None => Catalog::build(self.args),
        };
        let catalog = self.catalog.get_or_insert_with(|| load().map_err(|e| format!("{e:#}")));
        catalog.clone().map_err(anyhow::Error::msg)
    }

    fn run(&mut self, part: &Part) -> Row {
        let start = Instant::now();
        let tally = check_system(part)
            .and_then(|()| packages::require(part.packages, self.args.setup.install()))
            .and_then(|()| (part.run)(self))
            .unwrap_or_else(|error| Tally::of_error(&error));
        let place = self.args.device.as_deref().unwrap_or(part.place).to_owned();
        Row { part: part.name, place, tally, time: start.elapsed() }
    }
}

/// Builds what a run with `args` needs.
pub(crate) fn build(args: &Args) -> Result<()> {
    Catalog::build(args).map(drop)
}

/// The host crates are for Linux, and nearly every part builds them.
fn check_system(part: &Part) -> Result<()> {
    let reason = || Unavailable(format!("needs Linux, not {}", env::consts::OS));
    ensure!(cfg!(target_os = "linux") || part.name == "fmt", reason());
    Ok(())
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let (parts, excluded): (Vec<_>, _) = match args.device {
        Some(_) => (vec![&DEVICE], Vec::new()),
        None => PARTS.iter().partition(|part| args.selects(part)),
    };
    let mut session = Session { args: &args, catalog: None, guest: None };
    if let Some(path) = &args.handover {
        let tally = (parts.first().context("no part is chosen")?.run)(&mut session)?;
        fs::write(path, serde_json::to_vec(&tally)?)?;
        return Ok(ExitCode::SUCCESS);
    }

    // All at once, so that sudo asks now. If this fails, so will each part that it matters to.
    let mut needed: Vec<_> = parts.iter().flat_map(|part| part.packages).copied().collect();
    if parts.iter().any(|part| part.runs_tests) {
        needed.extend(needs::all());
    }
    if let Err(error) = packages::require(&needed, args.setup.install()) {
        eprintln!("{error:#}");
    }
    let mut report = Report::new(
        env::var("CI").is_ok_and(|value| value == "true"),
        excluded.iter().filter(|part| args.deep || !part.deep).map(|part| part.name).collect(),
    );
    for part in parts {
        println!("\n== {} ==", part.name);
        report.add(session.run(part));
    }
    if let Some(Err(error)) = session.guest.take().map(Guest::switch_off) {
        let tally = Tally::failure(format!("{error:#}"));
        report.add(Row { part: "kernel", place: "guest".into(), tally, time: Duration::ZERO });
    }
    print!("\n{report}");
    Ok(if report.is_success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_package_can_be_recognised_without_apt() {
        let of_parts = PARTS.iter().flat_map(|part| part.packages).copied();
        for package in of_parts.chain(needs::all()).chain(cross::FOREIGN_PACKAGES.iter().copied()) {
            assert!(packages::is_known(package), "{package}");
        }
    }
}
