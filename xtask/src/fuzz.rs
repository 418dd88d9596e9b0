//! `cargo xtask fuzz`: the targets of `tests/protocol/fuzz`, under libFuzzer and AddressSanitizer.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use immring_guest::{packages, tool};

use crate::cargo;
use crate::setup::Setup;

const PACKAGE: [&str; 2] = ["--package", "immring-fuzz"];

/// Coverage feedback for libFuzzer, the sanitizer, and a panic on any overflow.
const RUSTFLAGS: &[&str] = &[
    "--cfg=fuzzing",
    "-Zsanitizer=address",
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
    "-Cdebug-assertions",
    "-Cdebuginfo=line-tables-only",
    "-Cstrip=none",
    "-Ccodegen-units=1",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How long to run each target
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// The target to run [default: each in turn]
    target: Option<String>,
    #[command(flatten)]
    setup: Setup,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let listing = tool::read(cargo::command("run").arg("--quiet").args(PACKAGE))?;
    let mut targets: Vec<_> = listing.lines().collect();
    if let Some(target) = &args.target {
        ensure!(targets.contains(&&**target), "no target {target}: choose from {targets:?}");
        targets = vec![target];
    }
    packages::require(&["g++"], args.setup.install())?;
    let fuzzer = build()?;
    for target in targets {
        eprintln!("fuzzing {target} for {} s", args.seconds);
        let corpus = directory().join("corpus").join(target);
        fs::create_dir_all(&corpus)?;
        let status = Command::new(&fuzzer)
            .env("IMMRING_FUZZ_TARGET", target)
            .arg(format!("-max_total_time={}", args.seconds))
            .arg(format!("-artifact_prefix={}/{target}-", directory().display()))
            .args(["-timeout=30", "-max_len=2048", "-len_control=10"])
            .arg(corpus)
            .status()?;
        ensure!(
            status.success(),
            "{target} has a finding: replay it with `cargo run -p immring-fuzz -- {target} FILE`"
        );
    }
    Ok(())
}

/// Holds the build, the corpora and any findings.
fn directory() -> PathBuf {
    cargo::root().join("target/fuzz")
}

fn build() -> Result<PathBuf> {
    // Naming the target keeps the flags away from build scripts and macros.
    let mut command = cargo::command("build");
    command.args(PACKAGE).args(["--release", "--target", "host-tuple", "--target-dir"]);
    command.arg(directory()).env("CARGO_PROFILE_RELEASE_LTO", "false");
    // Sanitizers are unstable, but stable toolchains ship their runtimes.
    command.env("RUSTC_BOOTSTRAP", "1").env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f"));
    let program = cargo::build(&mut command)?.pop().context("cargo built no fuzzer")?;
    Ok(program.executable)
}
