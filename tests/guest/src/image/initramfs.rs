//! The initramfs: busybox, the agent, and the modules needed to reach the host's files.

use std::fs::{self, File, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::fresh_directory;
use super::kernel::Kernel;
use crate::machine::MACHINE;
use crate::tool::{read, run};

const INIT: &str = include_str!("init.sh");
const AGENT: [(&str, &str); 2] =
    [("main.rs", include_str!("../agent/main.rs")), ("wire.rs", include_str!("../agent/wire.rs"))];
const MODULES: &[&str] = &[
    "crc32c_generic",
    // rxe needs this one without declaring it.
    "crc32_generic",
    "virtio_pci",
    "virtio_console",
    "virtio_net",
    "9pnet_virtio",
    "9p",
    "overlay",
    "dummy",
    "ib_uverbs",
    "rdma_ucm",
    "rdma_rxe",
    "siw",
];

pub(super) fn prepare(kernel: &Kernel) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    (INIT, AGENT, MODULES, &kernel.root).hash(&mut hasher);
    let path = kernel.root.join(format!("initramfs-{:016x}.cpio", hasher.finish()));
    if !path.exists() {
        let work = fresh_directory(kernel.root.join("work"))?;
        let root = fresh_directory(work.join("root"))?;
        fs::write(root.join("init"), INIT)?;
        fs::set_permissions(root.join("init"), Permissions::from_mode(0o755))?;
        fs::copy(kernel.root.join("busybox"), root.join("busybox"))?;
        add_agent(&work, &root)?;
        add_modules(kernel, &root)?;
        let archive = "find . | cpio --quiet -o -H newc -R 0:0 >../archive";
        run(Command::new("sh").args(["-c", archive]).current_dir(root))?;
        fs::rename(work.join("archive"), &path)?;
        fs::remove_dir_all(work)?;
    }
    Ok(path)
}

fn add_agent(work: &Path, root: &Path) -> Result<()> {
    for (name, source) in AGENT {
        fs::write(work.join(name), source)?;
    }
    run(Command::new("rustc")
        .args(["--edition=2024", "-Copt-level=1", "-Cpanic=abort", "-Cstrip=symbols"])
        .args(["-Ctarget-feature=+crt-static", "-o"])
        .args([root.join("agent"), work.join("main.rs")]))
}

/// Numbers the modules in loading order, and decompresses them here, where that is quick.
fn add_modules(kernel: &Kernel, root: &Path) -> Result<()> {
    let directory = fresh_directory(root.join("modules"))?;
    fs::write(directory.join("path"), kernel.modules().as_os_str().as_bytes())?;
    let plan = read(
        Command::new("/sbin/modprobe")
            .args(["--config=/dev/null", "--show-depends", "--all", "-S", &kernel.release, "-d"])
            .arg(&kernel.root)
            // First, as the second CPU starts only after it.
            .args(MACHINE.has_stale_traps.then_some("stale_int3"))
            .args(MODULES),
    )?;
    let mut added = Vec::new();
    for path in plan.lines().filter_map(|line| line.strip_prefix("insmod ")) {
        let path = Path::new(path.trim_end());
        if !added.contains(&path) {
            let name = path.file_prefix().context("modprobe named no file")?.display();
            let module = File::create(directory.join(format!("{:02}-{name}.ko", added.len())))?;
            let status = Command::new("xz").arg("-dcf").arg(path).stdout(module).status()?;
            anyhow::ensure!(status.success(), "cannot decompress {}", path.display());
            added.push(path);
        }
    }
    Ok(())
}
