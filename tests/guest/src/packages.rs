//! Debian packages on the host. Nothing that is installed is ever removed or replaced.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cache;
use crate::tool::{as_root, read, run};

/// These also run from a folder in the cache, so a conflict with another QEMU stops nothing.
const RELOCATABLE: [&str; 2] = ["qemu-system-x86", "qemu-system-misc"];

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
    let (relocatable, fixed): (Vec<_>, Vec<_>) =
        missing.into_iter().partition(|package| RELOCATABLE.contains(package));
    with_fresh_lists(install, || {
        Plan::for_installing(&fixed)?.install()?;
        let plan = Plan::for_installing(&relocatable)?;
        if plan.displaced.is_empty() { plan.install() } else { plan.unpack() }
    })
}

/// A program of a package that was [required](require).
pub fn program(name: &str) -> Command {
    let mut roots = RELOCATABLE.into_iter().filter_map(unpacked);
    let Some(root) = roots.find(|root| root.join("usr/bin").join(name).exists()) else {
        return Command::new(name);
    };
    let libraries = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let path = [root.join("usr").join(&libraries), root.join(&libraries)];
    let mut command = Command::new(root.join("usr/bin").join(name));
    command.env("LD_LIBRARY_PATH", std::env::join_paths(path).unwrap_or_default());
    command
}

fn unpacked(package: &str) -> Option<PathBuf> {
    Some(cache::directory().ok()?.join("unpacked").join(package)).filter(|root| root.exists())
}

/// What apt would do to install some packages.
#[derive(Debug, Default, PartialEq)]
struct Plan<'a> {
    wanted: &'a [&'a str],
    /// The packages wanted, and all that they need.
    fetched: Vec<String>,
    /// Installed packages that would be removed, or replaced by another version.
    displaced: Vec<String>,
}

impl<'a> Plan<'a> {
    fn for_installing(wanted: &'a [&'a str]) -> Result<Self> {
        let mut simulation = Command::new("apt-get");
        simulation.args(["install", "--simulate", "--no-install-recommends"]).args(wanted);
        Ok(Self::parse(wanted, &read(&mut simulation)?))
    }

    fn parse(wanted: &'a [&'a str], simulation: &str) -> Self {
        let mut plan = Self { wanted, ..Self::default() };
        for line in simulation.lines() {
            let [step, name, version, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
                continue;
            };
            if step == "Inst" {
                plan.fetched.push(name.into());
            }
            // The version in brackets is the one that is there now.
            if matches!(step, "Inst" | "Remv") && version.starts_with('[') {
                plan.displaced.push(name.into());
            }
        }
        plan
    }

    fn install(&self) -> Result<()> {
        let names = self.wanted.join(" ");
        ensure!(
            self.displaced.is_empty(),
            "installing {names} would remove or replace {}: if you want that, run \
             `sudo apt-get install {names}`",
            self.displaced.join(" ")
        );
        if self.wanted.is_empty() {
            return Ok(());
        }
        let flags = ["install", "--yes", "--no-remove", "--no-install-recommends"];
        run(apt_get().args(flags).args(self.wanted))
    }

    fn unpack(&self) -> Result<()> {
        let cache = cache::directory()?;
        let displaced = self.displaced.join(" ");
        eprintln!("that would displace {displaced}: unpacking into {} instead", cache.display());
        let debs = cache::fresh_directory(cache.join("unpacked/debs"))?;
        run(Command::new("apt-get").arg("download").args(&self.fetched).current_dir(&debs))?;
        for package in self.wanted {
            let tree = cache::fresh_directory(cache.join("unpacked/tree"))?;
            for deb in fs::read_dir(&debs)? {
                run(Command::new("dpkg").arg("-x").arg(deb?.path()).arg(&tree))?;
            }
            fs::rename(&tree, tree.with_file_name(package))?;
        }
        Ok(fs::remove_dir_all(debs)?)
    }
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
    let is_missing = |package: &&str| !names.contains(package) && unpacked(package).is_none();
    let mut missing: Vec<_> = packages.iter().copied().filter(is_missing).collect();
    missing.sort_unstable();
    missing.dedup();
    Ok(missing)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn set_up_refuses_to_remove_or_replace_a_package() {
        let simulation = "Reading package lists...\n\
            Remv qemu-utils [1:10.0.2]\n\
            Inst libc6 [2.36-9] (2.36-10 Debian:12/stable [amd64])\n\
            Inst seabios (1.16.2-1 Debian:12/stable [all])\n\
            Conf seabios (1.16.2-1 Debian:12/stable [all])\n";
        let plan = Plan::parse(&["seabios"], simulation);
        assert_eq!(plan.fetched, ["libc6", "seabios"]);
        let refusal = plan.install().unwrap_err().to_string();
        assert!(refusal.contains("would remove or replace qemu-utils libc6"), "{refusal}");
    }
}
