//! Thousands of small channels in one hub: memory for each, and the CPU that all take when idle.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail};
use immring_guest::tool::read;
use immring_guest::{Guest, RXE};

use super::build;
use super::report::{Row, Table, Target};

const CHANNELS: &str = "10000";
/// Emulation makes connecting slow.
const IN_GUEST: Duration = Duration::from_secs(1200);

pub(super) fn table(guest: &Guest) -> Result<Table> {
    let program = build("immring-bench", "many-peers")?;
    let on_tcp = read(Command::new(&program).args(["tcp", CHANNELS, "127.0.0.1"]))?;
    let mut launcher = Command::new(crate::model::build()?);
    let on_model = read(launcher.arg("--").arg(&program).args(["model", CHANNELS, "127.0.0.1"]))?;
    let script = format!("'{}' cm {CHANNELS} {}", program.display(), guest.ipv4(RXE));
    let on_rxe = guest.sh_within(&script, IN_GUEST)?;

    let mut rows = Vec::new();
    for (place, line) in [("tcp", on_tcp), ("the model", on_model), ("rxe", on_rxe)] {
        let figures = line.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        let [resident, slabs, mappings, idle] = figures[..] else {
            bail!("`{line}` is not four figures");
        };
        let mut row = |work: &str, ours, against, theirs, unit, target| {
            rows.push(Row::once(&format!("{work}, {place}"), ours, against, theirs, unit, target));
        };
        let within = Target::AtMost(1.0);
        row(&format!("Memory for each of {CHANNELS}"), resident, "the budget", 32.0, "KiB", within);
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
            row(&format!("CPU for all {CHANNELS}, idle"), idle, "the budget", 2.0, "%", within);
        }
    }
    Ok(Table { title: "Many peers".into(), against: "Against", charted: false, rows })
}
