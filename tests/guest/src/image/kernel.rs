//! Debian's kernel, unpacked without being installed, plus the modules that Debian omits.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::archive::{Archive, Package};
use super::{fresh_directory, modules};
use crate::machine::MACHINE;
use crate::tool::run;

/// Renamed whenever its contents change, as checkouts of different ages share the cache.
const DIRECTORY: &str = "guest-2";
pub(super) const WORK: &str = "work";
/// Taken if the suite has it beside its default.
const SERIES: &str = "6.12";

/// A directory with `vmlinuz`, `busybox` and `lib/modules/RELEASE`.
pub(super) struct Kernel {
    pub(super) root: PathBuf,
    pub(super) release: String,
}

impl Kernel {
    pub(super) fn image(&self) -> PathBuf {
        self.root.join("vmlinuz")
    }

    pub(super) fn modules(&self) -> PathBuf {
        self.root.join("lib/modules").join(&self.release)
    }
}

pub(super) fn prepare(cache: &Path) -> Result<Kernel> {
    let root = cache.join(DIRECTORY);
    if !root.exists() {
        eprintln!("building the guest in {} (once; downloads about 280 MB)", cache.display());
        let work = fresh_directory(cache.join(WORK))?;
        let archive = Archive::open(&work)?;
        let (release, packages) = choose(&archive, MACHINE.debian_name)?;
        packages.iter().try_for_each(|package| package.unpack(&work))?;
        fs::rename(build(&work, release)?.root, &root)?;
        fs::remove_dir_all(work)?;
    }
    Ok(Kernel { release: fs::read_to_string(root.join("release"))?, root })
}

/// A kernel's release, and the packages to unpack for it.
fn choose<'a>(archive: &'a Archive, arch: &str) -> Result<(String, Vec<&'a Package>)> {
    // The archive drops old releases, so none is pinned.
    let meta = archive
        .find(&format!("linux-image-{SERIES}-{arch}"), None)
        .or_else(|_| archive.find(&format!("linux-image-{arch}"), None))?;
    let image = meta.dependencies().find(|(name, _)| name.starts_with("linux-image-"));
    let (image, version) = image.with_context(|| format!("{} names no kernel", meta.name))?;
    let image = archive.find(image, version)?;
    let release = image.name.trim_start_matches("linux-image-");
    let mut packages = vec![image, archive.find("busybox-static", None)?];
    for name in [format!("linux-headers-{release}"), source_name(release)] {
        packages.push(archive.find(&name, Some(&image.version))?);
    }
    // The image may be a stub over other packages, and so are the headers.
    let mut next = 0;
    while let Some(package) = packages.get(next).copied() {
        next += 1;
        for (name, version) in package.dependencies().filter(|(name, _)| is_versioned(name)) {
            if !packages.iter().any(|package| package.name == name) {
                packages.push(archive.find(name, version)?);
            }
        }
    }
    Ok((release.into(), packages))
}

/// As in `linux-kbuild-6.12`, and unlike `linux-base`, which is for an installed kernel.
fn is_versioned(name: &str) -> bool {
    let version = name.strip_prefix("linux-").and_then(|rest| rest.split('-').nth(1));
    version.is_some_and(|version| version.starts_with(|c: char| c.is_ascii_digit()))
}

pub(super) fn source_name(release: &str) -> String {
    format!("linux-source-{}", release.split('.').take(2).collect::<Vec<_>>().join("."))
}

fn build(work: &Path, release: String) -> Result<Kernel> {
    let tree = work.join("tree");
    let kernel = Kernel { root: fresh_directory(work.join("out"))?, release };
    let release = &kernel.release;

    // Packages have been moving from / to /usr.
    let unpacked = |path: &str| {
        let found = [tree.join(path), tree.join("usr").join(path)].into_iter().find(|p| p.exists());
        found.with_context(|| format!("the downloaded packages hold no {path}"))
    };
    fs::create_dir_all(kernel.modules())?;
    let drivers = unpacked(&format!("lib/modules/{release}/kernel"))?;
    fs::rename(drivers.with_file_name(""), kernel.modules())?;
    modules::build(&tree.join("usr/src"), release, &kernel.modules().join("extra"))?;
    let image = unpacked(&format!("boot/vmlinuz-{release}"));
    fs::copy(image.unwrap_or_else(|_| kernel.modules().join("vmlinuz")), kernel.image())?;
    fs::copy(unpacked("bin/busybox")?, kernel.root.join("busybox"))?;
    fs::write(kernel.root.join("release"), release)?;
    run(Command::new("/sbin/depmod").arg("-b").arg(&kernel.root).arg(release))?;
    Ok(kernel)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each line is a name, a version and perhaps dependencies.
    fn chosen(lines: &[&str], arch: &str) -> (String, Vec<String>) {
        let mut archive = Archive::default();
        for line in lines {
            let mut words = line.splitn(3, ' ');
            let [name, version, depends] = [(); 3].map(|()| words.next().unwrap_or_default());
            let rest = format!("Depends: {depends}\nFilename: a.deb\nSHA256: 0");
            archive.add("", &format!("Package: {name}\nVersion: {version}\n{rest}\n"));
        }
        let (release, packages) = choose(&archive, arch).unwrap();
        (release, packages.iter().map(|it| format!("{}={}", it.name, it.version)).collect())
    }

    #[test]
    fn a_kernel_package_that_is_a_stub_is_followed_to_its_files() {
        let unstable = [
            "busybox-static 1:1.37.0-7",
            "linux-image-amd64 1 linux-base-amd64 (= 1), linux-image-7.2.13-amd64 (= 1)",
            "linux-image-7.2.13-amd64 1 dracut | linux-initramfs-tool, \
             linux-binary-7.2.13-amd64 (= 1), linux-modules-7.2.13-amd64 (= 1)",
            "linux-binary-7.2.13-amd64 1 linux-base-7.2.13-amd64 (= 1)",
            "linux-modules-7.2.13-amd64 1 kmod, linux-base-7.2.13-amd64 (= 1)",
            "linux-base-7.2.13-amd64 1",
            "linux-headers-7.2.13-amd64 1 gcc-16, linux-base (>= 4.12~), linux-kbuild-7.2.13",
            "linux-kbuild-7.2.13 1",
            "linux-source-7.2 1",
        ];
        let (release, packages) = chosen(&unstable, "amd64");
        assert_eq!((release.as_str(), packages.len()), ("7.2.13-amd64", 8));
        for part in ["binary", "modules", "base"] {
            assert!(packages.contains(&format!("linux-{part}-7.2.13-amd64=1")), "{packages:?}");
        }
    }

    #[test]
    fn the_kernel_is_chosen_without_the_hosts_package_lists() {
        let stable = [
            "busybox-static 1:1.35.0-4",
            "linux-image-arm64 6.1.9-1 linux-image-6.1.0-9-arm64 (= 6.1.9-1)",
            "linux-image-6.12-arm64 6.12.100-1 linux-image-6.12.100-arm64 (= 6.12.100-1)",
            "linux-image-6.12-arm64 6.12.99-1 linux-image-6.12.99-arm64 (= 6.12.99-1)",
            "linux-image-6.12.100-arm64 6.12.100-1 kmod",
            "linux-headers-6.12.100-arm64 6.12.100-1",
            "linux-source-6.12 6.12.100-1",
            "linux-source-6.12 6.12.101-1",
        ];
        let (release, packages) = chosen(&stable, "arm64");
        assert_eq!(release, "6.12.100-arm64");
        assert_eq!(packages.last().unwrap(), "linux-source-6.12=6.12.100-1");
    }
}
