//! Runs the host's tools, with errors that name the command.

use std::io;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Runs `command` to success. All its output goes to stderr, as stdout belongs to the user.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.stdin(Stdio::null()).stdout(io::stderr()).status();
    let status = status.with_context(|| format!("cannot run `{}`", show(command)))?;
    ensure!(status.success(), "`{}` failed ({status})", show(command));
    Ok(())
}

/// Runs `command` to success and returns its stdout. Its stderr appears only in the error.
pub fn read(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run `{}`", show(command)))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{}` failed: {}", show(command), stderr.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The program and its arguments, for messages.
pub fn show(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

/// `program` as root: through sudo, unless this process is root already.
pub fn as_root(program: &str) -> Command {
    // SAFETY: `geteuid` takes nothing and cannot fail.
    if unsafe { libc::geteuid() } == 0 {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg(program);
    sudo
}
