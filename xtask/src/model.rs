//! `cargo xtask mlx5-model`: the launcher in `tests/mlx5/model`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use immring_guest::packages;

use crate::cargo;
use crate::setup::Installing;

pub(crate) const DEVICE: &str = "mlx5_0";
pub(crate) const PACKAGES: &[&str] =
    &["ibverbs-providers", "librdmacm1", "ibverbs-utils", "perftest"];
const PACKAGE: &str = "immring-mlx5-model";
const LAUNCHER: &str = "mlx5-model";

#[derive(clap::Args)]
#[command(disable_help_flag = true)] // The launcher lists its own options.
pub(crate) struct Args {
    #[command(flatten)]
    installing: Installing,
    /// The model's options, such as `--port ib|roce`, then `--`, the program and its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    packages::require(PACKAGES, args.installing.policy())?;
    let mut launcher = Command::new(build()?);
    // With no option before it, the parser has eaten the separator.
    if !args.words[0].as_encoded_bytes().starts_with(b"-") {
        launcher.arg("--");
    }
    launcher.args(args.words);
    Err(launcher.exec()).context("cannot run the model's launcher")
}

/// Builds the launcher, which takes `[--port ib|roce] -- COMMAND`.
pub(crate) fn build() -> Result<PathBuf> {
    let programs = cargo::build(cargo::command("build").args(["--quiet", "--package", PACKAGE]))?;
    let launcher = programs.into_iter().find(|program| program.target.name == LAUNCHER);
    Ok(launcher.context("the model's package has no launcher")?.executable)
}
