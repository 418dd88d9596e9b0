//! Peers from conda-forge, which has the release builds that Debian lacks.

use std::fs::File;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use immring_guest::cache;
use immring_guest::packages::Install;
use immring_guest::tool::{read, run};

/// The prefix that has `package`, such as `ucx=1.17`. It is installed once, in the shared cache.
pub(super) fn prefix(package: &str, install: Install) -> Result<PathBuf> {
    let (cache, name) = (cache::directory()?, format!("conda-{}", package.replace('=', "-")));
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    // A prefix cannot be moved into place, so a file says that it is whole.
    let prefix = cache.join(name);
    let whole = prefix.join("installed");
    if !whole.exists() {
        ensure!(install == Install::Allowed, "{package} is missing: run without --no-install");
        read(Command::new("micromamba").arg("--version")).with_context(|| {
            format!("{package} comes from conda-forge: install micromamba, and put it on the PATH")
        })?;
        eprintln!("about to install (--no-install forbids this): {package} from conda-forge");
        if prefix.exists() {
            std::fs::remove_dir_all(&prefix)?;
        }
        run(Command::new("micromamba")
            .args(["create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"])
            .args([package, "--prefix"])
            .arg(&prefix))?;
        File::create(whole)?;
    }
    Ok(prefix)
}
