//! `cargo xtask vm`: one command in the guest.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use immring_guest::{Guest, TimedOut};

use crate::setup::Setup;
use crate::{Task, test};

// The statuses of timeout(1), which keep clear of the command's own.
const TIMED_OUT: u8 = 124;
const GUEST_FAILED: u8 = 125;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    setup: Setup,
    /// End the command after this long, with status 124
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u64>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    Ok(run_in_guest(args).map(exit_code).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(if error.is::<TimedOut>() { TIMED_OUT } else { GUEST_FAILED })
    }))
}

fn run_in_guest(args: Args) -> Result<ExitStatus> {
    // Compiling under emulation is very slow; after this, cargo there finds nothing to do.
    if args.command.starts_with(&["cargo".into(), "xtask".into()])
        && let Ok(Task::Test(test)) = Task::try_parse_from(&args.command[1..])
    {
        test::build(&test)?;
    }
    let guest = Guest::boot(args.setup.guest())?;
    let mut job = guest.spawn_forwarded(Command::new(&args.command[0]).args(&args.command[1..]))?;
    if let Some(mut stdin) = job.take_stdin().filter(|_| may_read_stdin()) {
        thread::spawn(move || io::copy(&mut io::stdin(), &mut stdin));
    }
    let output = job.wait(args.timeout.map_or(Duration::MAX, Duration::from_secs));
    guest.switch_off()?;
    Ok(output?.status)
}

/// Reading a terminal from the background would stop this process.
fn may_read_stdin() -> bool {
    // SAFETY: neither call takes a pointer.
    !io::stdin().is_terminal() || unsafe { libc::tcgetpgrp(0) == libc::getpgrp() }
}

/// A command's status as a shell would report it.
fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8)
}
