//! Runs the tests that need no rdma-core on other CPUs, under qemu-user.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::toolchain::Toolchain;
use crate::test::summaries;
use crate::{cargo, process};

pub(super) struct Cpu {
    pub(super) target: &'static str,
    /// Debian's name for the cross compiler and its C library.
    gnu: &'static str,
    qemu: &'static str,
}

pub(super) const CPUS: [Cpu; 2] = [
    Cpu { target: "powerpc64-unknown-linux-gnu", gnu: "powerpc64-linux-gnu", qemu: "qemu-ppc64" },
    Cpu { target: "aarch64-unknown-linux-gnu", gnu: "aarch64-linux-gnu", qemu: "qemu-aarch64" },
];

/// Between them they hold the golden bytes of the wire format and of mlx5's queues.
const PACKAGES: &[&str] =
    &["immring-core", "immring-mlx5", "immring-mlx5-board", "immring-protocol-tests"];

/// Parts of the names of tests that repeat, at length, what others cover.
const VOLUME: [&str; 4] = ["million", "mebibytes", "properties::", "requests_fill_the_queue"];

pub(super) fn run(toolchain: &Toolchain, deep: bool) -> Result<usize> {
    let (skipped, seconds) = if deep { (&[][..], 7200) } else { (&VOLUME[..], 600) };
    if !deep {
        println!("left for --deep: tests whose names contain {}", VOLUME.join(", "));
    }
    let mut total = 0;
    for Cpu { target, gnu, qemu } in CPUS {
        let mut build = toolchain.cargo("test", target);
        build.arg("--no-run").args(PACKAGES.iter().flat_map(|package| ["--package", package]));
        build.arg("--config").arg(format!("target.{target}.linker='{gnu}-gcc'"));
        let mut passed = 0;
        for program in cargo::build(&mut build)?.iter().filter(|program| program.profile.test) {
            let name = &program.target.name;
            print!("{qemu}: {name}");
            let mut test = Command::new(qemu);
            test.args(["-L", &format!("/usr/{gnu}")]).arg(&program.executable);
            test.args(["--quiet", "--color=never"]);
            test.args(skipped.iter().flat_map(|name| ["--skip", name]));
            let finished = process::watch(&mut test, Duration::from_secs(seconds))?;
            let status =
                finished.status.with_context(|| format!("{name} timed out on {target}"))?;
            ensure!(status.success(), "{name} failed on {target} ({status})");
            passed += summaries(&finished.stdout).last().unwrap_or_default().passed;
        }
        ensure!(passed > 0, "no test ran on {target}");
        println!("{target}: {passed} tests passed");
        total += passed;
    }
    Ok(total)
}
