//! Boots a program on QEMU's RISC-V `virt` board, and decodes its log.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use immring_guest::{packages, tool};

use crate::cargo;

/// QEMU for `program`, which was built for `target`. It has no device but the UART.
pub(super) fn qemu(program: &Path, target: &str) -> Command {
    let escaped = |path: &Path| path.display().to_string().replace(',', ",,");
    let is_narrow = target.starts_with("riscv32");
    let mut qemu =
        packages::program(if is_narrow { "qemu-system-riscv32" } else { "qemu-system-riscv64" });
    qemu.args(["-machine", "virt", "-bios", "none", "-nodefaults", "-display", "none"]);
    let log = escaped(&program.with_extension("log"));
    qemu.args(["-chardev", &format!("file,id=log,path={log}"), "-serial", "chardev:log"]);
    qemu.args(["-device", &format!("loader,cpu-num=0,file={}", escaped(program))]);
    qemu
}

/// What `program` logged when it last ran.
pub(super) fn log(program: &Path) -> Result<String> {
    let mut decoder = cargo::command("run");
    decoder.args(["--quiet", "--package", "immring-firmware-log", "--"]);
    tool::read(decoder.arg(program).arg(program.with_extension("log")))
}
