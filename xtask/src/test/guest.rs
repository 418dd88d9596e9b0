//! The parts that share one guest. Each is `xtask test` again, run there on the built tests.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use immring_guest::{Guest, RXE, SIW, inside_guest};

use super::catalog::{Catalog, Place};
use super::libtest::Launch;
use super::{Session, Tally, suites};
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
    delegate(session, Place::AnyDevice, ["--device", RXE.name])
}

pub(super) fn siw(session: &mut Session) -> Result<Tally> {
    delegate(session, Place::AnyDevice, ["--device", SIW.name])
}

fn delegate(session: &mut Session, place: Place, flags: [&str; 2]) -> Result<Tally> {
    let catalog = session.catalog()?;
    if catalog.programs_at(place) == 0 {
        return Ok(Tally::default());
    }
    let guest = session.guest.take().map_or_else(|| Guest::boot(session.args.setup.guest()), Ok)?;
    let tally = run_there(&guest, &catalog, place, flags, session.args.timeout());
    match tally {
        Ok(_) => session.guest = Some(guest),
        // A crashed kernel is the better explanation, and the next part needs a new guest.
        Err(_) => guest.switch_off()?,
    }
    tally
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
