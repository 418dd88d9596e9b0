//! The folder that all checkouts share.

use std::path::PathBuf;
use std::{env, fs, io};

use anyhow::{Context, Result};

/// The cache, created if need be.
pub fn directory() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let path = variable("IMMRING_CACHE")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("immring")))
        .or_else(|| Some(env::home_dir()?.join(".cache/immring")))
        .context("no home directory to cache the guest in: set IMMRING_CACHE")?;
    fs::create_dir_all(&path)
        .and_then(|()| path.canonicalize())
        .with_context(|| format!("cannot create {}: set IMMRING_CACHE", path.display()))
}

/// Makes `path` an empty directory, whatever an interrupted build left there.
pub fn fresh_directory(path: PathBuf) -> io::Result<PathBuf> {
    if path.exists() {
        fs::remove_dir_all(&path)?;
    }
    fs::create_dir_all(&path)?;
    Ok(path)
}
