//! `cargo xtask cross`: builds, measures and runs on bare-metal and foreign CPUs.

mod barriers;
mod firmware;
mod footprint;
mod foreign;
mod image;
mod libraries;
mod tcp_firmware;
mod toolchain;
mod virt;

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use immring_guest::packages::{self, Install};

pub(crate) use self::toolchain::Toolchain;
use crate::setup::Installing;
use crate::test::Tally;

/// The crates that must do without std.
pub(crate) const CRATES: &[&str] = &[
    "immring-core",
    "immring-iwarp",
    "immring-mlx5",
    "immring-rxe",
    "immring-siw",
    "immring-sim",
    "immring-shm",
];

pub(crate) const PACKAGES: &[&str] =
    &["binutils-aarch64-linux-gnu", "binutils-riscv64-linux-gnu", "qemu-system-misc"];
/// For the tests on other CPUs alone, since not every machine can have them.
pub(crate) const FOREIGN_PACKAGES: &[&str] = &[
    "gcc-aarch64-linux-gnu",
    "gcc-powerpc64-linux-gnu",
    "libc6-dev-arm64-cross",
    "libc6-dev-ppc64-cross",
    "qemu-user",
];

const RISCV: &str = "riscv64imac-unknown-none-elf";
/// Only the firmware examples are built for it.
const RISCV32: &str = "riscv32imac-unknown-none-elf";
const AARCH64: &str = "aarch64-unknown-none";
const THUMB: &str = "thumbv7em-none-eabi";
const BARE_METAL: [&str; 3] = [RISCV, AARCH64, THUMB];

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    installing: Installing,
    /// Run only these steps
    steps: Vec<Step>,
    /// Build the standard library from source, even where rustup has the target
    #[arg(long)]
    build_std: bool,
    /// Also run the tests of volume under qemu-user, which takes minutes
    #[arg(long)]
    deep: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Step {
    /// Build the no_std crates for each bare-metal target, with and without defmt
    Build,
    /// Check the format and lints of the packages outside the workspace
    Lint,
    /// Link the data path and the C library so that any panic is an undefined symbol
    NoPanic,
    /// Measure code, stack and state on RISC-V
    Footprint,
    /// Find the barriers in the aarch64 and riscv64 machine code
    Barriers,
    /// Boot the firmware examples on 64 and 32 bits, and check their logs
    Firmware,
    /// Boot the firmware that has no RDMA NIC, and have it echo for `immring pipe`
    TcpFirmware,
    /// Run tests on big-endian ppc64 and on aarch64, under qemu-user
    Tests,
}

impl Step {
    /// Returns how many checks or tests passed.
    fn run(self, toolchain: &Toolchain, deep: bool) -> Result<usize> {
        match self {
            Self::Build => libraries::build(toolchain),
            Self::Lint => libraries::lint(toolchain),
            Self::NoPanic => libraries::forbid_panics(toolchain),
            Self::Footprint => footprint::run(toolchain),
            Self::Barriers => barriers::run(toolchain),
            Self::Firmware => firmware::run(toolchain),
            Self::TcpFirmware => tcp_firmware::run(toolchain),
            Self::Tests => foreign::run(toolchain, deep),
        }
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    let steps = if args.steps.is_empty() { Step::value_variants() } else { &args.steps };
    let Tally { passed, failures, left_out } =
        run_steps(steps, args.installing.policy(), args.build_std, args.deep)?;
    println!("\n{passed} passed, {} failed", failures.len());
    if !(failures.is_empty() && left_out.is_empty()) {
        bail!("{}", [failures, left_out].concat().join("\n"));
    }
    Ok(())
}

pub(crate) fn run_all(install: Install, deep: bool) -> Result<Tally> {
    run_steps(Step::value_variants(), install, false, deep)
}

fn run_steps(steps: &[Step], install: Install, build_std: bool, deep: bool) -> Result<Tally> {
    packages::require(PACKAGES, install)?;
    let targets =
        BARE_METAL.into_iter().chain([RISCV32]).chain(foreign::CPUS.iter().map(|cpu| cpu.target));
    let toolchain = Toolchain::prepare(targets, install, build_std)?;
    let mut tally = Tally::default();
    for step in steps {
        let name = step.to_possible_value().expect("no step is hidden");
        println!("\n-- {}", name.get_name());
        let needed = if matches!(step, Step::Tests) { FOREIGN_PACKAGES } else { &[] };
        let passed = packages::require(needed, install).and_then(|()| step.run(&toolchain, deep));
        let passed = passed.with_context(|| name.get_name().to_owned());
        tally.add(passed.map_or_else(|error| Tally::of_error(&error), Tally::passes));
    }
    Ok(tally)
}
