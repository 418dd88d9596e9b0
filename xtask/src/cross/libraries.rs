//! The static libraries: that they build with `core` alone, and link without a panic.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use immring_guest::tool;

use super::image::Image;
use super::toolchain::Toolchain;
use super::{BARE_METAL, CRATES, RISCV};
use crate::cargo;

/// The calls whose footprint is measured: send, receive, poll and close.
pub(super) const DATA_PATH: &[&str] = &[
    "channel_send",
    "channel_commit",
    "channel_flush",
    "channel_receive",
    "channel_poll",
    "channel_close",
];
pub(super) const ATTACH: &[&str] = &["channel_attach"];

/// What a service may add to a plain channel.
pub(super) struct Addition {
    pub(super) name: &'static str,
    /// That of `tests/firmware/bare-metal`, if it needs one.
    pub(super) feature: &'static str,
    /// Its calls beyond [`DATA_PATH`] and [`ATTACH`], and its state beyond the channel's.
    pub(super) calls: &'static [&'static str],
    pub(super) setup: &'static [&'static str],
    pub(super) state: &'static [&'static str],
}

const fn addition(name: &'static str, feature: &'static str, calls: &'static [&str]) -> Addition {
    Addition { name, feature, calls, setup: &[], state: &[] }
}

pub(super) const ADDITIONS: [Addition; 6] = [
    addition("sleeping", "", &["channel_sleep"]),
    addition("an index doorbell", "index-doorbell", &[]),
    addition("cache hooks", "cache", &[]),
    Addition {
        setup: &["queue_attach", "queue_leave"],
        state: &["QUEUE_STATE"],
        ..addition("a shared completion queue", "shared", &["queue_next"])
    },
    addition("transfers", "transfers", &["transfer_start", "transfer_finish"]),
    addition("latest values", "latest", &["latest_publish", "latest_refresh"]),
];

/// What both libraries' panic handlers call, and nothing defines.
const PANIC: &str = "immring_a_panic_is_reachable";

/// `tests/firmware/bare-metal`, which has every no_std crate in it.
pub(super) fn bare_metal(toolchain: &Toolchain, target: &str, features: &str) -> Result<PathBuf> {
    toolchain.build("tests/firmware/bare-metal", "libimmring_bare_metal.a", target, features)
}

pub(super) fn build(toolchain: &Toolchain) -> Result<usize> {
    for target in BARE_METAL {
        bare_metal(toolchain, target, "defmt")?;
        bare_metal(toolchain, target, "")?;
        println!("{target}: {} build with and without defmt", CRATES.join(", "));
    }
    Ok(2 * BARE_METAL.len())
}

pub(super) fn lint(toolchain: &Toolchain) -> Result<usize> {
    let folders =
        ["examples/firmware", "examples/firmware-tcp", "providers/c", "tests/firmware/bare-metal"];
    for folder in folders {
        tool::run(cargo::command("fmt").arg("--check").current_dir(cargo::root().join(folder)))?;
        tool::run(toolchain.cargo_in(folder, "clippy", RISCV).args(["--", "-Dwarnings"]))?;
        println!("{folder}: clean");
    }
    Ok(folders.len())
}

pub(super) fn forbid_panics(toolchain: &Toolchain) -> Result<usize> {
    let header = fs::read_to_string(cargo::root().join("providers/c/include/immring.h"))?;
    let c_functions = declared_functions(&header);
    ensure!(c_functions.contains(&"immring_attach"), "cannot find the functions in immring.h");
    for target in BARE_METAL {
        let library = bare_metal(toolchain, target, "")?;
        let control = Image::link(toolchain, &library, &["may_panic"]).err();
        let noticed = control.is_some_and(|error| error.to_string().contains(PANIC));
        ensure!(noticed, "{target}: the check missed a function that is known to panic");

        Image::link(toolchain, &library, &[DATA_PATH, ATTACH, &["channel_upkeep"]].concat())?;
        let library = bare_metal(toolchain, target, &ADDITIONS.map(|it| it.feature).join(" "))?;
        let added = ADDITIONS.map(|it| [it.calls, it.setup].concat()).concat();
        Image::link(toolchain, &library, &[DATA_PATH, ATTACH, &added].concat())?;
        let c_library = toolchain.build("providers/c", "libimmring.a", target, "forbid-panics")?;
        Image::link(toolchain, &c_library, &c_functions)?;
        println!(
            "{target}: no panic in an mlx5 channel, in attach, in any addition, or in the {} C functions",
            c_functions.len()
        );
    }
    Ok(3 * BARE_METAL.len())
}

fn declared_functions(header: &str) -> Vec<&str> {
    let declarations = header.lines().filter(|line| !line.starts_with([' ', '/', '#']));
    declarations.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next()).collect()
}
