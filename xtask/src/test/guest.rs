//! The parts that share one guest. Its tests are run by `xtask test` again, started there.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use immring_guest::{Guest, RXE, SIW, inside_guest};

use super::catalog::{Catalog, Place};
use super::libtest::Launch;
use super::{Session, Tally, suites};
use crate::compat::{self, Check};
use crate::process;

/// A path in the guest.
const HANDOVER: &str = "/run/guest/handover.json";

pub(super) fn in_guest(session: &mut Session) -> Result<Tally> {
    if inside_guest() {
        return suites::run(session, Place::InGuest, &Launch::default());
    }
    delegate(session, Place::InGuest, ["--only", "guest"])
}

pub(super) fn rxe(session: &mut Session) -> Result<Tally> {
    delegate(session, Place::RdmaDevice, ["--device", RXE.name])
}

pub(super) fn siw(session: &mut Session) -> Result<Tally> {
    delegate(session, Place::RdmaDevice, ["--device", SIW.name])
}

/// It judges the product as a whole, so choosing packages leaves it out.
pub(super) fn compat(session: &mut Session) -> Result<Tally> {
    if !session.args.package.is_empty() {
        return Ok(Tally::default());
    }
    let install = session.args.setup.install();
    compat::run_checks(Check::value_variants(), install, |work| with_guest(session, work))
}

fn delegate(session: &mut Session, place: Place, flags: [&str; 2]) -> Result<Tally> {
    let catalog = session.catalog()?;
    if catalog.programs_at(place) == 0 {
        return Ok(Tally::default());
    }
    let timeout = session.args.timeout();
    with_guest(session, |guest| run_there(guest, &catalog, place, flags, timeout))
}

fn with_guest<T>(session: &mut Session, work: impl FnOnce(&Guest) -> Result<T>) -> Result<T> {
    let guest = session.guest.take().map_or_else(|| Guest::boot(session.args.setup.guest()), Ok)?;
    let outcome = work(&guest);
    match outcome {
        Ok(_) => session.guest = Some(guest),
        // A crashed kernel is the better explanation, and the next part needs a new guest.
        Err(_) => guest.switch_off()?,
    }
    outcome
}

fn run_there(
    guest: &Guest,
    catalog: &Catalog,
    place: Place,
    flags: [&str; 2],
    timeout: Duration,
) -> Result<Tally> {
    // The guest enforces `timeout` on each program; this one is for a guest that hangs.
    let patience = timeout * catalog.programs_at(place) as u32 + Duration::from_secs(120);
    let mut upload = guest.spawn_sh(&format!("cat >{HANDOVER}"))?;
    upload.take_stdin().context("no stdin")?.write_all(&serde_json::to_vec(catalog)?)?;
    upload.wait(patience)?;

    let mut xtask = process::xtask();
    xtask.arg("test").args(flags).args(["--handover", HANDOVER]);
    xtask.args(["--timeout", &timeout.as_secs().to_string()]);
    let status = guest.spawn_forwarded(&xtask)?.wait(patience)?.status;
    ensure!(status.success(), "the tests could not run in the guest ({status})");
    Ok(serde_json::from_str(&guest.sh(&format!("cat {HANDOVER}"))?)?)
}
