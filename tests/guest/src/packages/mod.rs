//! The host's packages, by their Debian names. Nothing that is installed is ever removed or replaced.

mod apt;
mod elsewhere;

use std::env;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::Unavailable;

/// Whether the host's packages and package lists may be changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Install {
    /// Install what is missing, after saying what.
    Allowed,
    /// A missing package is an error.
    #[default]
    Forbidden,
}

/// Makes sure that `packages` are installed. The error is [`Unavailable`] if they cannot be.
pub fn require(packages: &[&str], install: Install) -> Result<()> {
    let missing = missing(packages)?;
    if missing.is_empty() {
        return Ok(());
    }
    ensure!(has_program("apt-get"), Unavailable(elsewhere::remedy(&missing)));
    let names = missing.join(" ");
    ensure!(install == Install::Allowed, "missing packages: run `sudo apt-get install {names}`");
    eprintln!("about to install (--no-install forbids this): {names}");
    apt::install(missing)
}

/// Those of `packages` that are not installed.
pub fn missing<'a>(packages: &[&'a str]) -> Result<Vec<&'a str>> {
    let mut missing = packages.to_vec();
    missing.sort_unstable();
    missing.dedup();
    missing.retain(|package| apt::unpacked(package).is_none());
    if has_program("apt-get") {
        apt::keep_missing(&mut missing)?;
    } else {
        missing.retain(|package| !elsewhere::is_present(package));
    }
    Ok(missing)
}

/// Whether a package can be looked for on a machine without apt.
pub fn is_known(package: &str) -> bool {
    elsewhere::entry(package).is_some()
}

/// A program of a package that was [required](require).
pub fn program(name: &str) -> Command {
    let mut roots = apt::RELOCATABLE.into_iter().filter_map(apt::unpacked);
    let Some(root) = roots.find(|root| root.join("usr/bin").join(name).exists()) else {
        return Command::new(name);
    };
    let libraries = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let path = [root.join("usr").join(&libraries), root.join(&libraries)];
    let mut command = Command::new(root.join("usr/bin").join(name));
    command.env("LD_LIBRARY_PATH", env::join_paths(path).unwrap_or_default());
    command
}

fn has_program(name: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|directory| directory.join(name).is_file())
}
