//! Boots the firmware examples on QEMU's RISC-V boards, and checks their decoded logs.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::toolchain::Toolchain;
use super::{RISCV, RISCV32, virt};
use crate::process;

/// Each program, and how each line of its log starts. `BITS` is the board's width.
const PROGRAMS: [(&str, &[&str]); 3] = [
    (
        "echo",
        &[
            "INFO host: handed over 456 bytes, version 1",
            "WARN firmware: refused a description: Version(2)",
            "INFO firmware: attached on BITS bits, mode Imm",
            // The peer sends every length up to 1024 twice.
            "INFO firmware: closed after 2050 messages, 1049600 bytes",
            "INFO peer: closed after checking 2050 of 2050 echoes",
            "INFO nic: no rule was broken in ",
        ],
    ),
    (
        "many-links",
        &[
            "INFO firmware: 8 links share a completion queue",
            "INFO firmware: every link has closed, after ",
            "INFO peers: checked 7596 of 7596 echoes, in 1000 bursts that each ended a sleep",
            "INFO nic: no rule was broken in ",
        ],
    ),
    (
        "transfers",
        &[
            "INFO peer: checked 32 blocks of 16384 bytes, and the latest count is 32",
            "INFO firmware: disconnected, with 0 of 2 buffers",
            "INFO host: stopped the queue pair",
            "INFO firmware: ended by Disconnected, with 2 of 2 buffers",
        ],
    ),
];

pub(super) fn run(toolchain: &Toolchain) -> Result<usize> {
    let boards = [(RISCV, "64"), (RISCV32, "32")];
    for (target, bits) in boards {
        for (name, expected) in PROGRAMS {
            println!("{name} on {target}:");
            let expected = expected.iter().map(|line| line.replace("BITS", bits));
            boot(toolchain, name, target, expected)
                .with_context(|| format!("{name} on {target}"))?;
        }
    }
    Ok(boards.len() * PROGRAMS.len())
}

fn boot(
    toolchain: &Toolchain,
    name: &str,
    target: &str,
    expected: impl Iterator<Item = String>,
) -> Result<()> {
    let program = toolchain.build("examples/firmware", name, target, "")?;
    let status =
        process::watch(&mut virt::qemu(&program, target), Duration::from_secs(120))?.status;
    let text = virt::log(&program)?;
    print!("{text}");
    let status = status.context("the firmware did not switch the board off")?;
    ensure!(status.success(), "the firmware failed ({status})");
    let mut lines = text.lines();
    for expected in expected {
        let found = lines.next().is_some_and(|line| line.starts_with(&expected));
        ensure!(found, "the log lacks `{expected}`");
    }
    ensure!(lines.next().is_none(), "the log has more lines than expected");
    Ok(())
}
