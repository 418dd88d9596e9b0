//! The built tests, each with the place that its module path asks for.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use immring_guest::tool;
use serde::{Deserialize, Serialize};

use super::Args;
use super::needs::Needs;
use crate::install::Library;
use crate::{cargo, sanitize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Place {
    Host,
    InGuest,
    /// Every RDMA device, and tcp and shm.
    AnyDevice,
    RdmaDevice,
    OnModel,
    TwoHosts,
    /// Ignored, with no module to say where it runs.
    Nowhere,
}

impl Place {
    /// The innermost module that names a place decides.
    fn of(test: &str, ignored: bool) -> Self {
        let named = modules(test).find_map(|module| match module {
            "in_guest" => Some(Self::InGuest),
            "any_device" => Some(Self::AnyDevice),
            "rdma_device" => Some(Self::RdmaDevice),
            "on_model" => Some(Self::OnModel),
            "two_hosts" => Some(Self::TwoHosts),
            _ => None,
        });
        match named {
            _ if !ignored => Self::Host,
            Some(place) => place,
            None if is_deep(test) => Self::Host,
            None => Self::Nowhere,
        }
    }

    fn hosts(self, test: Self) -> bool {
        self == test || (self, test) == (Self::RdmaDevice, Self::AnyDevice)
    }
}

fn modules(test: &str) -> impl Iterator<Item = &str> {
    test.rsplit("::").skip(1)
}

fn is_deep(test: &str) -> bool {
    modules(test).any(|module| module == "deep")
}

/// One test program, and those of its tests that this run has chosen.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Program {
    pub(super) label: String,
    pub(super) path: PathBuf,
    pub(super) package_directory: PathBuf,
    tests: Vec<(String, Place)>,
    /// Those that this machine lacks a package for, and the remedy.
    left_out: Vec<(String, Place, String)>,
}

impl Program {
    pub(super) fn tests_at(&self, place: Place) -> Vec<&str> {
        self.tests.iter().filter(|test| place.hosts(test.1)).map(|test| test.0.as_str()).collect()
    }

    /// A line for each reason that tests for `place` are left out.
    pub(super) fn left_out_at(&self, place: Place) -> Vec<String> {
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for (test, _, reason) in self.left_out.iter().filter(|test| place.hosts(test.1)) {
            by_reason.entry(reason).or_default().push(test);
        }
        let line = |(reason, tests): (_, Vec<_>)| match tests[..] {
            [test] => format!("{}: {test}: {reason}", self.label),
            _ => format!("{}: {} tests: {reason}", self.label, tests.len()),
        };
        by_reason.into_iter().map(line).collect()
    }

    fn list(artifact: cargo::Artifact, args: &Args, needs: &Needs) -> Result<Self> {
        let list = |flags: &[&str]| -> Result<Vec<String>> {
            let mut command = Command::new(&artifact.executable);
            let listing = tool::read(command.args(["--list", "--format=terse"]).args(flags))?;
            Ok(listing.lines().filter_map(|l| l.strip_suffix(": test")).map(Into::into).collect())
        };
        let ignored = list(&["--ignored"])?;
        let directory = artifact.manifest_path.parent().context("a manifest has no directory")?;
        let package = directory.strip_prefix(cargo::root()).unwrap_or(directory).display();
        let label = format!("{package} ({})", artifact.target.name);
        let (mut tests, mut left_out) = (Vec::new(), Vec::new());
        let chosen = list(args.filter.as_deref().as_slice())?;
        for test in chosen.into_iter().filter(|test| args.deep || !is_deep(test)) {
            let place = Place::of(&test, ignored.contains(&test));
            match needs.lack(&label, &test, place) {
                None => tests.push((test, place)),
                Some(reason) => left_out.push((test, place, reason)),
            }
        }
        let package_directory = directory.into();
        Ok(Self { label, path: artifact.executable, package_directory, tests, left_out })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Catalog {
    pub(super) programs: Vec<Program>,
    /// Release builds, by the variable that names each to the tests.
    pub(super) products: Vec<(String, PathBuf)>,
}

impl Catalog {
    pub(super) fn build(args: &Args) -> Result<Self> {
        // First, since build scripts compile the C peers.
        let needs = Needs::install(args.setup.install())?;
        let mut build = args.cargo("test");
        if args.sanitized {
            sanitize::with_address_sanitizer(&mut build);
        }
        let mut artifacts = cargo::build(build.args(["--all-features", "--no-run"]))?;
        artifacts.retain(|artifact| artifact.profile.test);
        let programs = artifacts.into_iter().map(|artifact| Program::list(artifact, args, &needs));
        let mut programs = programs.collect::<Result<Vec<_>>>()?;
        programs.sort_by(|a, b| a.label.cmp(&b.label));
        let mut products = Vec::new();
        if !args.no_cli {
            products.extend(cargo::immring()?.map(|path| ("IMMRING_BIN".into(), path)));
            if programs.iter().any(|it| it.label.ends_with("(c_host)") && !it.tests.is_empty()) {
                products.push(("IMMRING_HOST_LIBRARY".into(), Library::ImmringHost.build()?));
            }
        }
        Ok(Self { programs, products })
    }

    /// How many programs have tests for `place`.
    pub(super) fn programs_at(&self, place: Place) -> usize {
        let has_any =
            |it: &&Program| !(it.tests_at(place).is_empty() && it.left_out_at(place).is_empty());
        self.programs.iter().filter(has_any).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modules_place_ignored_tests() {
        for (test, ignored, place) in [
            ("rxe::in_guest::connects", true, Place::InGuest),
            ("in_guest::any_device::deep::streams", true, Place::AnyDevice),
            ("on_verbs::rdma_device::streams", true, Place::RdmaDevice),
            ("on_model::wraps", true, Place::OnModel),
            ("two_hosts::loss", true, Place::TwoHosts),
            ("deep::explores", true, Place::Host),
            ("in_guest::plain", false, Place::Host),
            ("tests::in_guest", true, Place::Nowhere),
            ("not_in_guest::forgotten", true, Place::Nowhere),
        ] {
            assert_eq!(Place::of(test, ignored), place, "{test}");
        }
    }
}
