//! Installing with apt, on Debian and its derivatives.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Once;

use anyhow::{Result, ensure};

use crate::tool::{as_root, read, run};
use crate::{Unavailable, cache};

/// These also run from a folder in the cache, so a conflict with another QEMU stops nothing.
pub(super) const RELOCATABLE: [&str; 3] =
    ["qemu-system-x86", "qemu-system-arm", "qemu-system-misc"];

/// Tries again after `apt-get update`, since the lists may be old or absent.
pub(super) fn install(packages: Vec<&str>) -> Result<()> {
    let (relocatable, fixed): (Vec<_>, Vec<_>) =
        packages.into_iter().partition(|package| RELOCATABLE.contains(package));
    let attempt = || {
        Plan::for_installing(&fixed)?.install()?;
        let plan = Plan::for_installing(&relocatable)?;
        if plan.displaced.is_empty() { plan.install() } else { plan.unpack() }
    };
    attempt().or_else(|error| {
        static UPDATE: Once = Once::new();
        UPDATE.call_once(|| {
            eprintln!("{error:#}\nupdating the package lists to try again");
            // One unreachable source fails the update, yet the others may be all that is needed.
            _ = run(apt_get().arg("update")).inspect_err(|error| eprintln!("{error:#}"));
        });
        attempt()
    })
}

pub(super) fn unpacked(package: &str) -> Option<PathBuf> {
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
        let plan = read(&mut simulation).map_err(|error| Unavailable(format!("{error:#}")))?;
        Ok(Self::parse(wanted, &plan))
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
            Unavailable(format!(
                "installing {names} would remove or replace {}: if you want that, run \
                 `sudo apt-get install {names}`",
                self.displaced.join(" ")
            ))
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

fn apt_get() -> Command {
    let mut command = as_root("env");
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-q", "-oDPkg::Lock::Timeout=600"]);
    command
}

pub(super) fn keep_missing(packages: &mut Vec<&str>) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let format = "--showformat=${db:Status-Status} ${Package} ${Provides}\n";
    let listing = read(Command::new("dpkg-query").args(["--show", format]))?;
    let installed = listing.lines().filter_map(|line| line.strip_prefix("installed "));
    let names: Vec<_> = installed.flat_map(|line| line.split([' ', ','])).collect();
    packages.retain(|package| !names.contains(package));
    Ok(())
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
