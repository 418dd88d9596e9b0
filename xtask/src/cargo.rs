//! Runs cargo on this workspace.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use immring_guest::tool::{self, show};
use serde::Deserialize;

pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// `cargo SUBCOMMAND`, at the workspace's root.
pub(crate) fn command(subcommand: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.arg(subcommand).current_dir(root());
    cargo
}

#[derive(Deserialize)]
pub(crate) struct Package {
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) features: BTreeMap<String, Vec<String>>,
    manifest_path: PathBuf,
    /// The registries that it may go to, or `None` for any.
    publish: Option<Vec<String>>,
    targets: Vec<Target>,
}

impl Package {
    pub(crate) fn folder(&self) -> &Path {
        self.manifest_path.parent().expect("a manifest is in a folder")
    }

    pub(crate) fn library(&self) -> Option<&str> {
        let is_library =
            |target: &&Target| target.kind.iter().any(|it| it == "lib" || it == "rlib");
        self.targets.iter().find(is_library).map(|target| target.name.as_str())
    }
}

/// The members of `workspace` that are not marked `publish = false`.
pub(crate) fn published(workspace: &Path) -> Result<Vec<Package>> {
    #[derive(Deserialize)]
    struct Metadata {
        packages: Vec<Package>,
    }
    let mut metadata = command("metadata");
    metadata.args(["--no-deps", "--format-version=1"]).current_dir(workspace);
    let Metadata { mut packages } = serde_json::from_str(&tool::read(&mut metadata)?)?;
    packages.retain(|package| package.publish.is_none());
    Ok(packages)
}

/// A program that cargo has built.
#[derive(Deserialize)]
pub(crate) struct Artifact {
    pub(crate) executable: PathBuf,
    pub(crate) manifest_path: PathBuf,
    pub(crate) target: Target,
    pub(crate) profile: Profile,
}

#[derive(Deserialize)]
pub(crate) struct Target {
    pub(crate) name: String,
    #[serde(default)]
    kind: Vec<String>,
}

#[derive(Deserialize)]
pub(crate) struct Profile {
    pub(crate) test: bool,
}

/// Runs a building `command` and returns the programs that it made or found up to date.
pub(crate) fn build(command: &mut Command) -> Result<Vec<Artifact>> {
    let description = show(command);
    command.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
    let output = command.output().with_context(|| format!("cannot run `{description}`"))?;
    ensure!(output.status.success(), "`{description}` failed");
    let messages = String::from_utf8_lossy(&output.stdout);
    Ok(messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
}

/// A release build of the `immring` command, if its package has one.
pub(crate) fn immring() -> Result<Option<PathBuf>> {
    let programs = build(command("build").args(["--release", "--package", "immring-cli"]))?;
    let immring = programs.into_iter().find(|program| program.target.name == "immring");
    Ok(immring.map(|program| program.executable))
}
