//! Today's `immring pipe` against the release's: in each role and mode, both ways at once.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use immring_guest::{Device, Guest, RXE, SIW, tool};

use super::release::Release;
use crate::pipe::{self, Source};
use crate::{cargo, process};

/// Several times round the ring, and no multiple of a record's unit.
const LONG: u64 = 300_001;
const RING: &str = "--ring-size=64KiB";
/// Short enough to ride in a SEND.
const SHORT: u64 = 101;
/// For one exchange, in which two ends that misread each other may both wait.
const SECONDS: u64 = 120;

const EXCHANGES: &[(Device, &str, u64)] = &[
    (RXE, "--notify=imm", LONG),
    (RXE, "--notify=send", LONG),
    (RXE, "--notify=send", SHORT),
    (RXE, "--notify=poll", LONG),
    (RXE, "--bootstrap=tcp", LONG),
    (SIW, "--notify=auto", LONG),
    (SIW, "--notify=send", SHORT),
    (SIW, "--notify=poll", LONG),
];

/// The tcp transport against the release on siw, and how long both are idle first: three peer
/// timeouts, and time to connect.
const TCP_EXCHANGES: &[(&str, Duration)] = &[
    ("--notify=auto", Duration::ZERO),
    ("--notify=poll", Duration::ZERO),
    ("--peer-timeout=1", Duration::from_secs(5)),
];

pub(super) struct Commands([PathBuf; 2]);

impl Commands {
    pub(super) fn build(release: &Release) -> Result<Self> {
        let released = release.built("command", |target, output| {
            let mut build = cargo::command("build");
            build.args(["--quiet", "--release", "--locked", "--package", "immring-cli"]);
            tool::run(build.arg("--target-dir").arg(target).current_dir(&release.source))?;
            Ok(fs::rename(target.join("release/immring"), output.join("immring"))?)
        })?;
        let today = cargo::immring()?.context("immring-cli has no `immring` command")?;
        Ok(Self([today, released.join("immring")]))
    }

    pub(super) fn exchange_in(&self, guest: &Guest) -> Result<()> {
        let mut again = process::xtask();
        again.args(["compat", "--built"]).args(&self.0);
        // The first failure ends the run, so this is for a guest that hangs.
        let output = guest.spawn_forwarded(&again)?.wait(Duration::from_secs(5 * SECONDS))?;
        ensure!(output.status.success(), "today's command and the release's do not work together");
        Ok(())
    }
}

/// Runs where the devices are.
pub(super) fn exchange(today: &Path, released: &Path) -> Result<()> {
    for &(device, flag, len) in EXCHANGES {
        let on_device = format!("--device={}", device.name);
        let ends = [(today, &*on_device), (released, &on_device)];
        in_both_roles(device, ends, flag, len, Duration::ZERO)?;
    }
    for &(flag, pause) in TCP_EXCHANGES {
        let ends = [(today, "--transport=tcp"), (released, &format!("--device={}", SIW.name))];
        in_both_roles(SIW, ends, flag, LONG, pause)?;
    }
    Ok(())
}

/// `ends` are today's command and the release's, each with the flag that says what carries it.
/// They get no input until `pause` has passed.
fn in_both_roles(
    device: Device,
    [today, released]: [(&Path, &str); 2],
    flag: &str,
    len: u64,
    pause: Duration,
) -> Result<()> {
    for (who, ends) in [("today's", [today, released]), ("the release's", [released, today])] {
        let what = format!("{} {flag} against {}, {who} listening", today.1, device.name);
        let commands = ends.map(|(immring, carrier)| {
            let mut command = Command::new("timeout");
            command.args(["--foreground", &SECONDS.to_string()]).arg(immring);
            command.args(["pipe", carrier, RING, flag]);
            command
        });
        let source = Source::new(None)?.cut_to(len);
        pipe::connect(commands, pipe::address_of(device.name)?)
            .inspect(|_| thread::sleep(pause))
            .and_then(|ends| pipe::check(ends, &source))
            .context(what.clone())?;
        println!("{what}: {len} bytes each way, byte-exact");
    }
    Ok(())
}
