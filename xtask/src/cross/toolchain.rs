//! Gets each target's standard library: from rustup if it can, and otherwise from source.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use immring_guest::packages::Install;
use immring_guest::tool;

use crate::cargo;

pub(crate) struct Toolchain {
    /// The targets that rustup could not supply.
    from_source: Vec<&'static str>,
    /// The standard library's source, if any target needs it.
    library: Option<PathBuf>,
    pub(super) linker: PathBuf,
}

/// Shared by the packages outside the workspace, so that they build their macros once.
pub(super) fn directory() -> PathBuf {
    let target = env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
    cargo::root().join(target).join("cross")
}

impl Toolchain {
    pub(crate) fn prepare(
        targets: impl Iterator<Item = &'static str>,
        install: Install,
        build_std: bool,
    ) -> Result<Self> {
        let rustlib = PathBuf::from(rustc(&["--print", "sysroot"])?).join("lib/rustlib");
        let mut from_source = Vec::new();
        for target in targets {
            let is_installed = || rustlib.join(target).join("lib").is_dir();
            if !build_std && (is_installed() || (add_target(target, install) && is_installed())) {
                println!("{target}: the prebuilt library, from `rustup target add`");
            } else {
                println!("{target}: the library built from rust-src, with -Zbuild-std");
                from_source.push(target);
            }
        }
        let library = if from_source.is_empty() { None } else { Some(source(&rustlib, install)?) };
        let linker = rustlib.join(rustc(&["--print", "host-tuple"])?).join("bin/rust-lld");
        Ok(Self { from_source, library, linker })
    }

    /// `cargo SUBCOMMAND` for `target`, in the workspace.
    pub(crate) fn cargo(&self, subcommand: &str, target: &str) -> Command {
        let mut cargo = cargo::command(subcommand);
        cargo.args(["--quiet", "--target", target]);
        if let Some(library) = self.library.as_ref().filter(|_| self.from_source.contains(&target))
        {
            let crates = if target.contains("-none") { "core" } else { "std" };
            cargo.arg(format!("-Zbuild-std={crates}"));
            cargo.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", library);
        }
        cargo
    }

    /// The same for the release profile of the package in `folder`, outside the workspace.
    pub(super) fn cargo_in(&self, folder: &str, subcommand: &str, target: &str) -> Command {
        let mut cargo = self.cargo(subcommand, target);
        cargo.current_dir(cargo::root().join(folder));
        cargo.arg("--release").arg("--target-dir").arg(directory());
        cargo
    }

    /// Builds the package in `folder`, and returns the path of its product `file`.
    pub(super) fn build(
        &self,
        folder: &str,
        file: &str,
        target: &str,
        features: &str,
    ) -> Result<PathBuf> {
        tool::run(self.cargo_in(folder, "build", target).args(["--features", features]))?;
        Ok(directory().join(target).join("release").join(file))
    }
}

fn rustc(args: &[&str]) -> Result<String> {
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()));
    Ok(tool::read(rustc.args(args).current_dir(cargo::root()))?.trim().to_owned())
}

fn add_target(target: &str, install: Install) -> bool {
    if install == Install::Forbidden {
        return false;
    }
    eprintln!("about to install (--no-install forbids this): the Rust target {target}");
    let mut rustup = Command::new("rustup");
    let added = tool::read(rustup.args(["target", "add", target]).current_dir(cargo::root()));
    added.inspect_err(|error| eprintln!("{error:#}")).is_ok()
}

/// Finds the `library` folder of this compiler's rust-src, or fetches it from conda-forge.
fn source(rustlib: &Path, install: Install) -> Result<PathBuf> {
    let version = rustc(&["--version"])?;
    let version = version.split(' ').nth(1).context("rustc gave no version")?;
    let prefix = directory().join(format!("rust-src-{version}"));
    let [installed, fetched] =
        [rustlib, &prefix.join("lib/rustlib")].map(|rustlib| rustlib.join("src/rust/library"));
    if let Some(library) = [&installed, &fetched].into_iter().find(|it| it.join("core").is_dir()) {
        return Ok(library.clone());
    }
    let remedy =
        "run `rustup target add` for the targets above, or `rustup component add rust-src`";
    ensure!(install == Install::Allowed, "rust-src is missing: {remedy}");
    ensure!(
        tool::read(Command::new("micromamba").arg("--version")).is_ok(),
        "rust-src is missing, and so is micromamba, which could fetch it from conda-forge: \
         install micromamba, or {remedy}"
    );
    eprintln!("about to install (--no-install forbids this): rust-src, in {}", prefix.display());
    let mut micromamba = Command::new("micromamba");
    micromamba.args(["create", "--yes", "--quiet", "--no-deps", "--override-channels"]);
    micromamba.args(["--channel", "conda-forge", "--prefix"]).arg(&prefix);
    tool::run(micromamba.arg(format!("rust-src={version}")))?;
    Ok(fetched)
}
