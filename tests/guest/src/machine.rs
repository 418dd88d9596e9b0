//! What differs between the processors that have a guest. It runs this machine's own programs, so
//! it has this machine's processor.

use std::env::consts;

use anyhow::{Result, ensure};

use crate::Unavailable;

pub(crate) struct Machine {
    pub(crate) debian_name: &'static str,
    pub(crate) qemu: &'static str,
    pub(crate) qemu_package: &'static str,
    pub(crate) board: &'static str,
    pub(crate) emulated_cpu: &'static str,
    pub(crate) kernel_arguments: &'static str,
    /// Whether QEMU needs the help of `stale_int3.c`.
    pub(crate) has_stale_traps: bool,
}

const X86_64: Machine = Machine {
    debian_name: "amd64",
    qemu: "qemu-system-x86_64",
    qemu_package: "qemu-system-x86",
    board: "pc",
    // Emulated AVX is slower than none; Nehalem still has the CRC instruction that siw uses.
    emulated_cpu: "Nehalem",
    // A busy host must not look like a broken timer. `init.sh` starts the second CPU, so the kernel
    // need not adapt its code to having only one.
    kernel_arguments: "console=ttyS0 no_timer_check tsc=reliable maxcpus=1 noreplace-smp",
    has_stale_traps: true,
};

const AARCH64: Machine = Machine {
    debian_name: "arm64",
    qemu: "qemu-system-aarch64",
    qemu_package: "qemu-system-arm",
    board: "virt,gic-version=max",
    // Later ones authenticate pointers, which is slow to emulate.
    emulated_cpu: "neoverse-n1",
    kernel_arguments: "console=ttyAMA0",
    has_stale_traps: false,
};

pub(crate) const MACHINE: Machine = if cfg!(target_arch = "aarch64") { AARCH64 } else { X86_64 };

/// Fails on a machine that has no guest.
pub(crate) fn check() -> Result<()> {
    let (os, arch) = (consts::OS, consts::ARCH);
    ensure!(
        os == "linux" && matches!(arch, "x86_64" | "aarch64"),
        Unavailable(format!("the guest needs Linux on x86_64 or aarch64, not {os} on {arch}"))
    );
    Ok(())
}
