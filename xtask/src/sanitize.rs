//! `cargo xtask sanitize`: the suites under the compiler's sanitizers.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use immring_guest::packages::Install;

use crate::cross::Toolchain;
use crate::setup::Setup;
use crate::test::{Tally, summaries};
use crate::{cargo, process};

const TARGET: &str = "x86_64-unknown-linux-gnu";
/// For building and running one sanitizer's tests.
const TIMEOUT: Duration = Duration::from_secs(3600);

/// Those whose tests run the shipped libraries in their own process.
const PACKAGES: &str = "immring immring-core immring-mlx5 immring-rxe immring-sim immring-siw \
    immring-iwarp immring-verbs immring-conformance immring-mlx5-board immring-protocol-tests \
    immring-shm immring-stock-peer";

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    setup: Setup,
    /// Run only this sanitizer
    sanitizer: Option<Sanitizer>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Sanitizer {
    /// Memory errors and leaks, in the libraries' suites on every device
    Address,
    /// Data races, in the tests of split halves and of tokio
    Thread,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let tally = match args.sanitizer {
        Some(sanitizer) => sanitizer.run(args.setup)?,
        None => run_all(args.setup)?,
    };
    println!("{} passed, and no sanitizer found anything", tally.passed);
    Ok(())
}

pub(crate) fn run_all(setup: Setup) -> Result<Tally> {
    let mut tally = Sanitizer::Address.run(setup)?;
    tally.add(Sanitizer::Thread.run(setup)?);
    Ok(tally)
}

impl Sanitizer {
    fn run(self, setup: Setup) -> Result<Tally> {
        let passed = match self {
            Self::Address => address(setup),
            Self::Thread => thread(setup.install()),
        }?;
        ensure!(passed > 0, "no test ran");
        Ok(Tally::passes(passed))
    }
}

fn address(setup: Setup) -> Result<usize> {
    let mut test = process::xtask();
    test.args(["test", "--sanitized", "--no-cli", "--only", "unit,guest,rxe,siw,model"]);
    test.args(PACKAGES.split_whitespace().flat_map(|package| ["--package", package]));
    let report = watch("address", test.args(setup.flags()))?;
    let total = report.lines().last().and_then(|line| line.split(' ').next()?.parse().ok());
    total.context("the tests gave no total")
}

fn thread(install: Install) -> Result<usize> {
    // It must see inside the standard library's locks too.
    let mut cargo = Toolchain::prepare([TARGET].into_iter(), install, true)?.cargo("test", TARGET);
    instrument("thread", &mut cargo);
    let suppressions = cargo::root().join("xtask/thread-sanitizer.supp");
    cargo.env("TSAN_OPTIONS", format!("suppressions='{}'", suppressions.display()));
    cargo.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").args(["--all-features", "--no-fail-fast"]);
    // Polling races with the device by design, and the simulated one is a thread.
    cargo.args("-p immring --test host -- split:: asynchronous:: --skip polled".split(' '));
    Ok(summaries(&watch("thread", &mut cargo)?).map(|summary| summary.passed).sum())
}

pub(crate) fn with_address_sanitizer(cargo: &mut Command) {
    // With a target named, the flags stay away from build scripts and macros.
    instrument("address", cargo.args(["--target", TARGET]));
}

fn instrument(name: &str, cargo: &mut Command) {
    cargo
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTFLAGS", format!("-Zsanitizer={name} --cfg sanitized"));
    cargo.arg("--target-dir").arg(cargo::root().join("target/sanitize").join(name));
}

/// Returns what the tests printed, if they passed.
fn watch(name: &str, tests: &mut Command) -> Result<String> {
    println!("-- the {name} sanitizer");
    let finished = process::watch(tests, TIMEOUT)?;
    let status = finished.status.with_context(|| format!("the {name} sanitizer timed out"))?;
    ensure!(status.success(), "the tests failed under the {name} sanitizer");
    Ok(finished.stdout)
}
