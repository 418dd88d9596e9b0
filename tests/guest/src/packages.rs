//! Debian packages on the host.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::tool::{as_root, run};

/// Whether the host's packages and package lists may be changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Install {
    /// Install what is missing, after saying what.
    Allowed,
    /// A missing package is an error.
    #[default]
    Forbidden,
}

/// Makes sure that `packages` are installed.
pub fn require(packages: &[&str], install: Install) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let Ok(missing) = missing(packages) else {
        eprintln!("no dpkg here: assuming the equivalents of Debian's {}", packages.join(" "));
        return Ok(());
    };
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    ensure!(install == Install::Allowed, "missing packages: run `sudo apt-get install {names}`");
    eprintln!("about to install (--no-install forbids this): {names}");
    with_fresh_lists(install, || {
        run(apt_get().args(["install", "--yes", "--no-install-recommends"]).args(&missing))
    })
}

/// Runs `attempt`, and again after `apt-get update` if it fails: the lists may be old or absent.
pub(crate) fn with_fresh_lists<T>(install: Install, attempt: impl Fn() -> Result<T>) -> Result<T> {
    attempt().or_else(|error| {
        if install == Install::Forbidden {
            return Err(error.context("the package lists may be old: run `sudo apt-get update`"));
        }
        eprintln!("{error:#}\nupdating the package lists to try again");
        // One unreachable source fails the update, yet the others may be all that is needed.
        if let Err(error) = run(apt_get().arg("update")) {
            eprintln!("{error:#}");
        }
        attempt()
    })
}

fn apt_get() -> Command {
    let mut command = as_root("env");
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-q", "-oDPkg::Lock::Timeout=600"]);
    command
}

fn missing<'a>(packages: &[&'a str]) -> Result<Vec<&'a str>> {
    let output = Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status} ${Package} ${Provides}\n"])
        .output()?;
    let listing = String::from_utf8_lossy(&output.stdout);
    let installed = listing.lines().filter_map(|line| line.strip_prefix("installed "));
    let names: Vec<_> = installed.flat_map(|line| line.split([' ', ','])).collect();
    let mut missing: Vec<_> = packages.iter().copied().filter(|p| !names.contains(p)).collect();
    missing.sort_unstable();
    missing.dedup();
    Ok(missing)
}
