//! `cargo xtask compat`: whatever worked with the release works with this checkout.

mod api;
mod header;
mod programs;
mod release;
mod rustdoc;
mod wire;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use immring_guest::packages::{self, Install};
use immring_guest::{Guest, tool};

use self::release::{COMMIT, Release};
use crate::cargo;
use crate::setup::Setup;
use crate::test::Tally;

/// For the header, and for the C in cargo-semver-checks' dependencies.
const PACKAGES: &[&str] = &["gcc", "libc6-dev"];

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    setup: Setup,
    /// Run only these checks
    #[arg(long, value_name = "CHECK", value_delimiter = ',')]
    only: Vec<Check>,
    /// Today's command and the release's, already built; the devices are expected to be present
    #[arg(long, hide = true, num_args = 2)]
    built: Vec<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Check {
    /// cargo-semver-checks on each released crate
    Api,
    /// The release's programs and tests, type-checked against today's crates
    Programs,
    /// The C header still declares all that it did
    Header,
    /// Today's command against the release's, on rxe and siw
    Wire,
}

pub(crate) fn run(args: Args) -> Result<()> {
    if let [today, released] = &args.built[..] {
        return wire::exchange(today, released);
    }
    let checks = if args.only.is_empty() { Check::value_variants() } else { &args.only };
    packages::require(PACKAGES, args.setup.install())?;
    let mut tally = run_checks(checks, args.setup.install(), |work| {
        let guest = Guest::boot(args.setup.guest())?;
        let outcome = work(&guest);
        guest.switch_off().and(outcome)
    })?;
    // `cargo xtask test` runs this among the unit tests.
    if checks.iter().any(|check| matches!(check, Check::Header)) {
        let mut test = cargo::command("test");
        let is_current = tool::run(test.args(["--quiet", "--package", "immring-c-header"]));
        tally.add(count("generated header", is_current));
    }
    tally.failures.iter().for_each(|failure| println!("FAILED {failure}"));
    ensure!(tally.failures.is_empty(), "this checkout is not shown to be compatible with {COMMIT}");
    println!("no break found since {COMMIT}");
    Ok(())
}

/// Runs each check, whatever becomes of the others. `with_guest` lends a guest to some work.
pub(crate) fn run_checks(
    checks: &[Check],
    install: Install,
    mut with_guest: impl FnMut(&dyn Fn(&Guest) -> Result<()>) -> Result<()>,
) -> Result<Tally> {
    let release = Release::find()?;
    let mut tally = Tally::default();
    for check in checks {
        let outcome = match check {
            Check::Api => api::check(&release, install),
            Check::Programs => programs::check(&release),
            Check::Header => header::check(&release),
            Check::Wire => wire::Commands::build(&release)
                .and_then(|commands| with_guest(&|guest| commands.exchange_in(guest))),
        };
        let name = check.to_possible_value().expect("no variant is skipped");
        tally.add(count(name.get_name(), outcome));
    }
    Ok(tally)
}

fn count(name: &str, outcome: Result<()>) -> Tally {
    println!("{name}: {}", if outcome.is_ok() { "ok" } else { "failed" });
    outcome.map_or_else(|error| Tally::failure(format!("{name}: {error:#}")), |()| Tally::passes(1))
}

fn libraries(workspace: &Path) -> Result<Vec<cargo::Package>> {
    let mut packages = cargo::published(workspace)?;
    packages.retain(|package| package.library().is_some());
    Ok(packages)
}

/// Holds what is built from this checkout.
fn directory() -> PathBuf {
    cargo::root().join("target/compat")
}
