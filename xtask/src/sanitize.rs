//! `cargo xtask sanitize`: the suites that need no device, under the compiler's sanitizers.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use immring_guest::packages::Install;

use crate::cross::Toolchain;
use crate::setup::Installing;
use crate::test::{Tally, summaries};
use crate::{cargo, process};

const TARGET: &str = "x86_64-unknown-linux-gnu";
/// For building and running one sanitizer's tests.
const TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    installing: Installing,
    /// Run only this sanitizer
    sanitizer: Option<Sanitizer>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Sanitizer {
    /// Memory errors and leaks, in the sim, protocol and host suites
    Address,
    /// Data races, in the tests of split halves and of tokio
    Thread,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let install = args.installing.policy();
    let tally = match args.sanitizer {
        Some(sanitizer) => sanitizer.run(install)?,
        None => run_all(install)?,
    };
    println!("{} passed, and no sanitizer found anything", tally.passed);
    Ok(())
}

pub(crate) fn run_all(install: Install) -> Result<Tally> {
    let mut tally = Sanitizer::Address.run(install)?;
    tally.add(Sanitizer::Thread.run(install)?);
    Ok(tally)
}

impl Sanitizer {
    fn run(self, install: Install) -> Result<Tally> {
        let (name, mut cargo, selection) = match self {
            Self::Address => {
                // With a target named, the flags stay away from build scripts and macros.
                let mut cargo = cargo::command("test");
                cargo.args(["--quiet", "--target", TARGET]);
                ("address", cargo, "-p immring-sim -p immring-protocol-tests -p immring --tests")
            }
            Self::Thread => {
                // It must see inside the standard library's locks too.
                let toolchain = Toolchain::prepare([TARGET].into_iter(), install, true)?;
                let mut cargo = toolchain.cargo("test", TARGET);
                cargo.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
                // Polling races with the device by design, and the simulated one is a thread.
                ("thread", cargo, "-p immring --test host -- split:: asynchronous:: --skip polled")
            }
        };
        println!("-- the {name} sanitizer");
        cargo.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", format!("-Zsanitizer={name}"));
        cargo.arg("--target-dir").arg(cargo::root().join("target/sanitize").join(name));
        cargo.args(["--all-features", "--no-fail-fast"]).args(selection.split(' '));
        let finished = process::watch(&mut cargo, TIMEOUT)?;
        let status = finished.status.with_context(|| format!("the {name} sanitizer timed out"))?;
        let passed = summaries(&finished.stdout).map(|summary| summary.passed).sum();
        ensure!(status.success() && passed > 0, "the tests failed under the {name} sanitizer");
        Ok(Tally::passes(passed))
    }
}
