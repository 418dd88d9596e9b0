//! `cargo xtask api`. The comparison is a package of its own, which keeps xtask quick to build.

use anyhow::Result;
use immring_guest::packages::Install;
use immring_guest::tool;

use crate::cargo;
use crate::setup::Setup;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(crate) setup: Setup,
    /// Add new items to the listing, which promises them for good
    #[arg(long)]
    pub(crate) add: bool,
}

pub(crate) fn run(add: bool, install: Install) -> Result<()> {
    let mut compare = cargo::command("run");
    compare.args(["--quiet", "--package", "immring-api", "--"]);
    compare
        .args(add.then_some("--add"))
        .args((install != Install::Allowed).then_some("--no-install"));
    tool::run(&mut compare)
}
