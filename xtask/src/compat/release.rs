//! The release, taken from git's history, and what is built from it once for all checkouts.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use immring_guest::cache::{self, fresh_directory};
use immring_guest::tool;

use super::libraries;
use crate::cargo::{self, Package};

pub(super) const COMMIT: &str = "4e97d4f";
const FULL_COMMIT: &str = "4e97d4ff57f5274eafbce2cc45d10939a3d20047";

pub(super) struct Release {
    /// Its files. Nothing writes there.
    pub(super) source: PathBuf,
    /// The libraries that it published.
    pub(super) libraries: Vec<Package>,
}

impl Release {
    pub(super) fn find() -> Result<Self> {
        let source = cached(&format!("release-{COMMIT}-source"), |folder| {
            let archive = tempfile::NamedTempFile::new()?;
            let mut git = Command::new("git");
            git.args(["archive", FULL_COMMIT, "--output"]).arg(archive.path());
            tool::read(git.current_dir(cargo::root())).with_context(|| {
                format!(
                    "cannot take the release, commit {COMMIT}, from this checkout's history: \
                     in a shallow clone, run `git fetch --unshallow`"
                )
            })?;
            tool::run(Command::new("tar").arg("-xf").arg(archive.path()).arg("-C").arg(folder))
        })?;
        let mut libraries = libraries(&source)?;
        // Its test support was never published, but is not marked so.
        libraries.retain(|package| !package.folder().starts_with(source.join("tests")));
        Ok(Self { source, libraries })
    }

    /// A folder of what `build` leaves in its second argument. Its first is for cargo's
    /// intermediate files, which are not kept.
    pub(super) fn built(
        &self,
        name: &str,
        build: impl FnOnce(&Path, &Path) -> Result<()>,
    ) -> Result<PathBuf> {
        cached(&format!("release-{COMMIT}-{name}"), |folder| {
            eprintln!("building the release's {name}, once");
            build(tempfile::tempdir_in(folder)?.path(), folder)
        })
    }
}

/// The cache's folder `name`. If it is missing, `fill` makes it: whole or not at all.
pub(super) fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = cache::directory()?;
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    let folder = cache.join(name);
    if !folder.exists() {
        let partial = fresh_directory(cache.join(format!("{name}.partial")))?;
        fill(&partial)?;
        fs::rename(partial, &folder)?;
    }
    Ok(folder)
}
