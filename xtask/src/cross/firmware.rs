//! Boots the firmware example on QEMU's RISC-V board, and checks its decoded log.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::toolchain::Toolchain;
use super::{RISCV, virt};
use crate::process;

/// How each line starts. The peer sends every length up to 1024 twice.
const EXPECTED: [&str; 6] = [
    "INFO host: handed over 456 bytes, version 1",
    "WARN echo: refused a description: Version(2)",
    "INFO echo: attached, mode Imm, ring of 4096 bytes",
    "INFO echo: closed after 2050 messages, 1049600 bytes",
    "INFO peer: closed after checking 2050 of 2050 echoes",
    "INFO nic: no rule was broken in ",
];

pub(super) fn run(toolchain: &Toolchain) -> Result<usize> {
    let program = toolchain.build("examples/firmware", "immring-firmware", RISCV, "")?;
    let status = process::watch(&mut virt::qemu(&program, RISCV), Duration::from_secs(120))?.status;
    let text = virt::log(&program)?;
    print!("{text}");
    let status = status.context("the firmware did not switch the board off")?;
    ensure!(status.success(), "the firmware failed ({status})");
    let mut lines = text.lines();
    for expected in EXPECTED {
        let found = lines.next().is_some_and(|line| line.starts_with(expected));
        ensure!(found, "the log lacks `{expected}`");
    }
    ensure!(lines.next().is_none(), "the log has more lines than expected");
    Ok(1)
}
