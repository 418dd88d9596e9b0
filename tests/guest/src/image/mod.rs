//! The guest's kernel and initramfs, built once into a cache that all checkouts share.

mod archive;
mod initramfs;
mod kernel;
mod modules;

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cache::{self, fresh_directory};
use crate::machine::{self, MACHINE};
use crate::packages::{self, Install};

/// The Debian packages that building and using a guest takes.
pub const PACKAGES: &[&str] = &[
    MACHINE.qemu_package,
    "binutils",
    "curl",
    "libelf1",
    "kmod",
    "cpio",
    "xz-utils",
    "make",
    "gcc",
    "libc6-dev",
    "iproute2",
    "ibverbs-providers",
    "librdmacm1",
    "ibverbs-utils",
    "rdmacm-utils",
    "perftest",
];

pub(crate) struct Image {
    pub(crate) kernel: PathBuf,
    pub(crate) initramfs: PathBuf,
}

impl Image {
    /// Installs and builds whatever is missing.
    pub(crate) fn prepare(install: Install) -> Result<Self> {
        machine::check()?;
        let cache = cache::directory()?;
        let _lock = lock(&cache)?;
        packages::require(PACKAGES, install)?;
        let kernel = kernel::prepare(&cache)?;
        Ok(Self { initramfs: initramfs::prepare(&kernel)?, kernel: kernel.image() })
    }
}

fn lock(cache: &Path) -> Result<File> {
    let path = cache.join("lock");
    let file = File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            // Only a build is worth a word: other holders are gone in an instant.
            if cache.join(kernel::WORK).exists() {
                eprintln!("waiting for another run to build the guest");
            }
            file.lock()?;
        }
        Err(error) => return Err(error.into()),
    }
    Ok(file)
}
