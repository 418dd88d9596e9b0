//! Machines without apt, on which a package is recognised by one of its files and never installed.

use std::path::Path;
use std::process::Command;

use self::Sign::{File, Library, Program};
use crate::tool::read;

#[derive(Clone, Copy)]
pub(super) enum Sign {
    Program(&'static str),
    /// One that the C compiler finds.
    Library(&'static str),
    File(&'static str),
}

/// Debian's name, Fedora's if it has the same files, and what shows that they are there.
const PACKAGES: &[(&str, Option<&str>, Sign)] = &[
    ("binutils", Some("binutils"), Program("ar")),
    (
        "binutils-aarch64-linux-gnu",
        Some("binutils-aarch64-linux-gnu"),
        Program("aarch64-linux-gnu-objdump"),
    ),
    (
        "binutils-riscv64-linux-gnu",
        Some("binutils-riscv64-linux-gnu"),
        Program("riscv64-linux-gnu-objdump"),
    ),
    ("cpio", Some("cpio"), Program("cpio")),
    ("curl", Some("curl"), Program("curl")),
    ("g++", Some("gcc-c++"), Program("g++")),
    ("gcc", Some("gcc"), Program("gcc")),
    ("gcc-aarch64-linux-gnu", Some("gcc-aarch64-linux-gnu"), Program("aarch64-linux-gnu-gcc")),
    (
        "gcc-powerpc64-linux-gnu",
        Some("gcc-powerpc64-linux-gnu"),
        Program("powerpc64-linux-gnu-gcc"),
    ),
    ("ibverbs-providers", Some("libibverbs"), File("/etc/libibverbs.d/rxe.driver")),
    ("ibverbs-utils", Some("libibverbs-utils"), Program("ibv_devinfo")),
    ("iproute2", Some("iproute iproute-tc"), File("/sbin/tc")),
    ("kmod", Some("kmod"), File("/sbin/depmod")),
    ("libc6-dev", Some("glibc-static"), Library("libc.a")),
    ("libc6-dev-arm64-cross", None, File("/usr/aarch64-linux-gnu/lib/libc.so")),
    ("libc6-dev-ppc64-cross", None, File("/usr/powerpc64-linux-gnu/lib/libc.so")),
    ("libelf1", Some("elfutils-libelf"), Library("libelf.so.1")),
    ("libibverbs-dev", Some("rdma-core-devel"), Library("libibverbs.so")),
    ("librdmacm-dev", Some("rdma-core-devel"), Library("librdmacm.so")),
    ("librdmacm1", Some("librdmacm"), Library("librdmacm.so.1")),
    ("libucx-dev", Some("ucx-devel ucx-ib"), Library("libuct.so")),
    ("make", Some("make"), Program("make")),
    ("perftest", Some("perftest"), Program("ib_write_bw")),
    ("pkgconf", Some("pkgconf-pkg-config"), Program("pkg-config")),
    ("qemu-system-arm", Some("qemu-system-aarch64"), Program("qemu-system-aarch64")),
    ("qemu-system-misc", Some("qemu-system-riscv"), Program("qemu-system-riscv64")),
    ("qemu-system-x86", Some("qemu-system-x86"), Program("qemu-system-x86_64")),
    ("qemu-user", Some("qemu-user"), Program("qemu-aarch64")),
    ("rdmacm-utils", Some("librdmacm-utils"), Program("rping")),
    ("tshark", Some("wireshark-cli"), Program("tshark")),
    ("valgrind", Some("valgrind valgrind-devel"), Program("valgrind")),
    ("xz-utils", Some("xz"), Program("xz")),
];

pub(super) fn entry(package: &str) -> Option<(Option<&'static str>, Sign)> {
    PACKAGES.iter().find(|entry| entry.0 == package).map(|&(_, fedora, sign)| (fedora, sign))
}

pub(super) fn is_present(package: &str) -> bool {
    entry(package).is_some_and(|(_, sign)| match sign {
        Program(name) => super::has_program(name),
        // It repeats the bare name of one that it does not find.
        Library(name) => read(Command::new("cc").arg(format!("-print-file-name={name}")))
            .is_ok_and(|path| path.starts_with('/')),
        File(path) => Path::new(path).exists(),
    })
}

pub(super) fn remedy(missing: &[&str]) -> String {
    let remedy = format!("needs the equivalent of Debian's {}", missing.join(" "));
    match missing.iter().map(|package| entry(package)?.0).collect::<Option<Vec<_>>>() {
        Some(fedora) => format!("{remedy} (Fedora: `sudo dnf install {}`)", fedora.join(" ")),
        None => remedy,
    }
}
