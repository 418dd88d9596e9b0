//! The kernel modules that are built here: siw, which Debian omits, and `stale_int3.c`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::fresh_directory;
use super::kernel::source_name;
use crate::machine::MACHINE;
use crate::tool::{read, run};

/// The headers ask for them by names that only their own release of Debian has.
const TOOLS: [&str; 7] =
    ["CC=gcc", "LD=ld", "AR=ar", "NM=nm", "OBJCOPY=objcopy", "OBJDUMP=objdump", "READELF=readelf"];

/// Builds the modules from the packages unpacked in `sources`, and leaves them in `destination`.
pub(super) fn build(sources: &Path, release: &str, destination: &Path) -> Result<()> {
    let headers = relocate_headers(sources, release)?;
    fs::create_dir_all(destination)?;
    let mut modules = vec![(unpack_siw(sources, release)?, "siw.ko")];
    if MACHINE.has_stale_traps {
        modules.push((write_stale_int3(sources)?, "stale_int3.ko"));
    }
    for (directory, module) in modules {
        read(
            Command::new("make")
                .arg("-C")
                .arg(&headers)
                .arg(format!("M={}", directory.display()))
                .args(TOOLS)
                .args(["-j4", "CONFIG_RDMA_SIW=m", "CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"]),
        )?;
        run(Command::new("strip")
            .args(["--strip-debug", "-o"])
            .args([destination.join(module), directory.join(module)]))?;
    }
    Ok(())
}

/// The headers' makefile includes the common one by the path that it would have if installed.
fn relocate_headers(sources: &Path, release: &str) -> Result<PathBuf> {
    let headers = sources.join(format!("linux-headers-{release}"));
    let makefile = fs::read_to_string(headers.join("Makefile"))?;
    let moved = makefile.replace(" /usr/src/", &format!(" {}/", sources.display()));
    fs::write(headers.join("Makefile"), moved)?;
    Ok(headers)
}

fn unpack_siw(sources: &Path, release: &str) -> Result<PathBuf> {
    let source = source_name(release);
    let siw = format!("{source}/drivers/infiniband/sw/siw");
    let tarball = format!("{source}.tar.xz");
    run(Command::new("tar").args(["-xf", &tarball, "--occurrence", &siw]).current_dir(sources))?;
    Ok(sources.join(siw))
}

fn write_stale_int3(sources: &Path) -> Result<PathBuf> {
    let directory = fresh_directory(sources.join("stale_int3"))?;
    fs::write(directory.join("stale_int3.c"), include_str!("stale_int3.c"))?;
    fs::write(directory.join("Kbuild"), "obj-m := stale_int3.o\n")?;
    Ok(directory)
}
