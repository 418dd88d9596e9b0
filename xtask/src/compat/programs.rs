//! Type-checks the release's programs and tests against today's crates. That finds the changed
//! argument, field and return types that cargo-semver-checks does not look at.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::SystemTime;

use anyhow::{Context, Result};
use immring_guest::cache::fresh_directory;
use immring_guest::tool;

use super::release::Release;
use crate::cargo::{self, Package};

/// The release's folders that use its libraries, beside the libraries' own tests.
const USERS: [&str; 4] =
    ["examples/cli", "examples/programs", "tests/conformance", "tests/protocol"];

pub(super) fn check(release: &Release) -> Result<()> {
    let copy = fresh_directory(super::directory().join("programs"))?;
    // With the files' times kept, cargo repeats only what today's changes reach.
    tool::run(Command::new("cp").arg("-a").arg(release.source.join(".")).arg(&copy))?;
    fs::copy(cargo::root().join("Cargo.lock"), copy.join("Cargo.lock"))?;

    let (today, mut members) = (cargo::published(cargo::root())?, USERS.map(Into::into).to_vec());
    let mut manifest = fs::read_to_string(copy.join("Cargo.toml"))?;
    for released in &release.libraries {
        let successor = today.iter().find(|package| package.name == released.name);
        let successor = successor.with_context(|| format!("{} is not published", released.name))?;
        let folder = released.folder().strip_prefix(&release.source)?;
        hollow_out(&copy.join(folder), released, successor.folder())?;
        manifest = manifest
            .replace(&format!("path = {folder:?}"), &format!("path = {:?}", successor.folder()));
        members.push(folder.to_owned());
    }
    let listed = manifest.lines().find(|line| line.starts_with("members")).context("no members")?;
    fs::write(
        copy.join("Cargo.toml"),
        manifest.replace(listed, &format!("members = {members:?}")),
    )?;

    let mut check = cargo::command("check");
    check.args(["--quiet", "--workspace", "--all-features", "--all-targets", "--target-dir"]);
    // Not this checkout's own, where cargo would take the release's packages for their namesakes.
    tool::run(check.arg(super::directory().join("check")).current_dir(copy))
        .context("what compiled against the release no longer does")
}

/// Leaves a package its tests, and makes its library a re-export of today's. Asking for each of
/// its features by name shows that they are still there.
fn hollow_out(folder: &Path, released: &Package, today: &Path) -> Result<()> {
    let (name, features) = (&released.name, released.features.keys().collect::<Vec<_>>());
    let mut manifest = fs::read_to_string(folder.join("Cargo.toml"))?.replacen(
        &format!("name = {name:?}"),
        &format!("name = \"{name}-tests\"\nbuild = false"),
        1,
    );
    if let Some(library) = released.library()
        && !manifest.contains("[lib]")
    {
        manifest += &format!("[lib]\nname = {library:?}\n");
    }
    manifest += &format!(
        "[dependencies.today]\npackage = {name:?}\npath = {today:?}\nfeatures = {features:?}\n"
    );
    fs::write(folder.join("Cargo.toml"), manifest)?;
    let source = folder.join("src/lib.rs");
    fs::write(&source, "//! Today's library.\npub use today::*;\n")?;
    Ok(File::open(source)?.set_modified(SystemTime::UNIX_EPOCH)?)
}
