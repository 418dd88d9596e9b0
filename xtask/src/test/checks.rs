//! The parts that are one command each.

use std::process::Command;

use anyhow::{Result, ensure};
use immring_guest::packages::Install;
use immring_guest::tool;

use super::{Session, Tally, summaries};
use crate::{cargo, cross, process};

pub(super) fn fmt(session: &mut Session) -> Result<Tally> {
    require_component(session, "rustfmt", "fmt")?;
    passes(session.args.cargo("fmt").arg("--check"))
}

pub(super) fn clippy(session: &mut Session) -> Result<Tally> {
    require_component(session, "clippy", "clippy")?;
    passes(session.args.cargo("clippy").args([
        "--all-features",
        "--all-targets",
        "--",
        "-Dwarnings",
    ]))
}

/// Everything else turns all features on; this is the build that users get.
pub(super) fn check(session: &mut Session) -> Result<Tally> {
    passes(&mut session.args.cargo("check"))
}

pub(super) fn doc(session: &mut Session) -> Result<Tally> {
    let mut doc = session.args.cargo("doc");
    passes(doc.args(["--all-features", "--no-deps"]).env("RUSTDOCFLAGS", "-Dwarnings"))
}

pub(super) fn demo(session: &mut Session) -> Result<Tally> {
    let chosen = &session.args.package;
    if !chosen.is_empty() && !chosen.iter().any(|package| package == "immring-cli") {
        return Ok(Tally::default());
    }
    let demo = process::watch(process::xtask().arg("demo"), session.args.timeout())?;
    ensure!(demo.status.is_some_and(|status| status.success()), "`cargo xtask demo` failed");
    Ok(Tally::passes(1))
}

/// The example transport, which is outside the workspace so that it has only the public API.
pub(super) fn outside(session: &mut Session) -> Result<Tally> {
    if !session.args.package.is_empty() {
        return Ok(Tally::default());
    }
    let cargo = |subcommand| {
        let mut cargo = cargo::command(subcommand);
        cargo.current_dir(cargo::root().join("examples/transport"));
        cargo.env("CARGO_TARGET_DIR", cargo::root().join("target/outside"));
        cargo
    };
    tool::run(cargo("fmt").arg("--check"))?;
    tool::run(cargo("clippy").args(["--all-targets", "--", "-Dwarnings"]))?;
    let finished = process::watch(cargo("test").arg("--quiet"), session.args.timeout())?;
    ensure!(finished.status.is_some_and(|status| status.success()), "its tests failed");
    Ok(Tally::passes(summaries(&finished.stdout).map(|summary| summary.passed).sum()))
}

pub(super) fn cross(session: &mut Session) -> Result<Tally> {
    let concerned = |package: &String| cross::CRATES.contains(&package.as_str());
    if !session.args.package.is_empty() && !session.args.package.iter().any(concerned) {
        return Ok(Tally::default());
    }
    cross::run_all(session.args.setup.install(), session.args.deep)
}

/// That other machines get as far as being told what they cannot run.
pub(super) fn portable(session: &mut Session) -> Result<Tally> {
    const BUILDS: [(&str, &[&str]); 2] = [
        ("aarch64-unknown-linux-gnu", &["--workspace", "--all-features", "--all-targets"]),
        ("aarch64-apple-darwin", &["--package", "xtask"]),
    ];
    let targets = BUILDS.iter().map(|build| build.0);
    let toolchain = cross::Toolchain::prepare(targets, session.args.setup.install(), false)?;
    for (target, flags) in BUILDS {
        tool::run(toolchain.cargo("check", target).args(flags))?;
    }
    Ok(Tally::passes(BUILDS.len()))
}

pub(super) fn sanitize(session: &mut Session) -> Result<Tally> {
    crate::sanitize::run_all(session.args.setup)
}

fn passes(command: &mut Command) -> Result<Tally> {
    tool::run(command).map(|()| Tally::passes(1))
}

fn require_component(session: &Session, component: &str, subcommand: &str) -> Result<()> {
    if tool::read(cargo::command(subcommand).arg("--version")).is_ok() {
        return Ok(());
    }
    let allowed = session.args.setup.install() == Install::Allowed;
    ensure!(allowed, "{component} is missing: run `rustup component add {component}`");
    eprintln!("about to install (--no-install forbids this): the Rust component {component}");
    tool::run(Command::new("rustup").args(["component", "add", component]))
}
