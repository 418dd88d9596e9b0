//! Thousands of small channels in one hub: memory for each, and the CPU that all take when idle.

use std::process::Command;

use anyhow::{Result, bail};
use immring_guest::tool::read;
use immring_guest::{Guest, RXE};

use super::build;
use super::report::{Row, Table, Target};

const CHANNELS: &str = "10000";
/// Emulation makes connecting slow. These fill one of a hub's completion queues.
const IN_GUEST: &str = "2900";

pub(super) fn table(guest: &Guest) -> Result<Table> {
    let program = build("immring-bench", "many-peers")?;
    let on_tcp = read(Command::new(&program).args(["tcp", CHANNELS, "127.0.0.1"]))?;
    let mut launcher = Command::new(crate::model::build()?);
    let on_model = read(launcher.arg("--").arg(&program).args(["model", CHANNELS, "127.0.0.1"]))?;
    let on_rxe = guest.sh(&format!("'{}' cm {IN_GUEST} {}", program.display(), guest.ipv4(RXE)))?;

    let mut rows = Vec::new();
    for (count, place, line) in
        [(CHANNELS, "tcp", on_tcp), (CHANNELS, "the model", on_model), (IN_GUEST, "rxe", on_rxe)]
    {
        let figures = line.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        let [resident, slabs, mappings, idle] = figures[..] else {
            bail!("`{line}` is not four figures");
        };
        let mut row = |work: &str, ours, against, theirs, unit, target| {
            rows.push(Row::once(&format!("{work}, {place}"), ours, against, theirs, unit, target));
        };
        let within = Target::AtMost(1.0);
        row(&format!("Memory for each of {count}"), resident, "the budget", 32.0, "KiB", within);
        // The model has no kernel objects, and the guest's CPU time is the emulator's.
        if place != "the model" {
            row(
                "The kernel's objects for each",
                slabs,
                "its memory",
                resident,
                "KiB",
                Target::None,
            );
        }
        if place == "rxe" {
            row("Mappings for each", mappings, "one", 1.0, "", Target::None);
        } else {
            row(&format!("CPU for all {count}, idle"), idle, "the budget", 2.0, "%", within);
        }
    }
    Ok(Table { title: "Many peers".into(), against: "Against", charted: false, rows })
}
