//! cargo-semver-checks on each library that the release published.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use immring_guest::cache::fresh_directory;
use immring_guest::packages::Install;
use immring_guest::tool;

use super::release::{Release, cached};
use super::rustdoc::{self, Libraries};
use crate::cargo;

const TOOL: &str = "cargo-semver-checks";
/// It has to read the JSON of [`rustdoc::RUST`].
const VERSION: &str = "0.51.0";

pub(super) fn check(release: &Release, install: Install) -> Result<()> {
    let program = program(install)?;
    let released = release.built(&format!("rustdoc-{}", rustdoc::RUST), |target, output| {
        rustdoc::write(&release.libraries, target, output, install)
    })?;
    let today = fresh_directory(super::directory().join("api"))?;
    let target = super::directory().join("rustdoc");
    rustdoc::write(&super::libraries(cargo::root())?, &target, &today, install)?;

    let (released, today) = (Libraries::read(&released)?, Libraries::read(&today)?);
    let mut broken = Vec::new();
    for library in release.libraries.iter().filter_map(cargo::Package::library) {
        let (released, today) = (released.linked(library)?, today.linked(library)?);
        // Comparing is slow, so a pair that has passed is remembered.
        let pair =
            BuildHasherDefault::<DefaultHasher>::new().hash_one((VERSION, &released, &today));
        let passed = super::directory().join(format!("{library}.passed"));
        if fs::read(&passed).is_ok_and(|last| last == pair.to_le_bytes()) {
            continue;
        }
        if compare(&program, &released, &today)? {
            fs::write(passed, pair.to_le_bytes())?;
        } else {
            broken.push(library);
        }
    }
    ensure!(broken.is_empty(), "{TOOL} finds a break in {}", broken.join(", "));
    Ok(())
}

/// Returns whether nothing is broken, and prints what is.
fn compare(program: &Path, released: &str, today: &str) -> Result<bool> {
    let folder = tempfile::tempdir()?;
    let mut command = Command::new(program);
    // Left to itself, it would choose by the version numbers, and let 0.2 break anything.
    command.args(["semver-checks", "--release-type=minor", "--color=never"]);
    for (flag, json) in [("baseline-rustdoc", released), ("current-rustdoc", today)] {
        let path = folder.path().join(flag);
        fs::write(&path, json)?;
        command.arg(format!("--{flag}")).arg(path);
    }
    let output = command.output().with_context(|| format!("cannot run {}", program.display()))?;
    // Some breaks, such as reordered `repr(C)` fields, are only warnings to it.
    let intact = output.status.success() && output.stdout.is_empty();
    if !intact {
        eprint!("{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    }
    Ok(intact)
}

/// A copy of our own, so that the user's is neither needed nor replaced.
fn program(install: Install) -> Result<PathBuf> {
    let root = cached(&format!("{TOOL}-{VERSION}"), |root| {
        ensure!(
            install == Install::Allowed,
            "{TOOL} {VERSION} is not in the cache: run `cargo xtask compat` without --no-install"
        );
        eprintln!("about to install (--no-install forbids this): {TOOL} {VERSION}, in the cache");
        let mut cargo = cargo::command("install");
        cargo.args([TOOL, "--version", VERSION, "--locked", "--no-track", "--root"]).arg(root);
        // Optimising it would take longer than all the runs that it would speed up.
        cargo.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0").env("CARGO_PROFILE_RELEASE_LTO", "false");
        tool::run(&mut cargo)
    })?;
    Ok(root.join("bin").join(TOOL))
}
