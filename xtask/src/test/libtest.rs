//! Runs test programs and counts their results.

use std::ffi::OsString;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use super::Tally;
use super::catalog::{Catalog, Place, Program};
use crate::process::{self, Finished};

/// How to start each test program.
#[derive(Default)]
pub(super) struct Launch {
    /// A command that goes before the program's path.
    pub(super) wrapper: Vec<OsString>,
    pub(super) environment: Vec<(&'static str, String)>,
}

/// Runs the catalog's tests for `place`.
pub(super) fn run(
    catalog: &Catalog,
    place: Place,
    launch: &Launch,
    timeout: Duration,
) -> Result<Tally> {
    let mut total = Tally::default();
    for program in &catalog.programs {
        total.left_out.extend(program.left_out_at(place));
        let tests = program.tests_at(place);
        if tests.is_empty() {
            continue;
        }
        print!("-- {}", program.label);
        let mut command = command(program, launch);
        command.envs(catalog.products.iter().cloned());
        // Device tests share ports and count the kernel's objects.
        command.arg(if place == Place::Host { "--quiet" } else { "--test-threads=1" });
        let finished = process::watch(command.args(&tests), timeout)?;
        total.add(judge(&program.label, &tests, &finished));
    }
    Ok(total)
}

fn command(program: &Program, launch: &Launch) -> Command {
    let words = [&launch.wrapper[..], &[program.path.clone().into()]].concat();
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).args(["--include-ignored", "--exact", "--color=never"]);
    command.current_dir(&program.package_directory);
    command.env("CARGO_MANIFEST_DIR", &program.package_directory);
    command.envs(launch.environment.iter().cloned());
    command
}

/// Passes only if the program accounted for every test and exited cleanly.
fn judge(label: &str, tests: &[&str], finished: &Finished) -> Tally {
    // A test that runs its own program again prints summaries too, but before the true one.
    let summary = summaries(&finished.stdout).last().unwrap_or_default();
    let mut tally = Tally::passes(summary.passed);
    let problem = match finished.status {
        None => "timed out".to_owned(),
        Some(status) if summary.passed + summary.failed != tests.len() => {
            format!("ended without reporting all its tests ({status})")
        }
        Some(status) if status.success() && summary.failed == 0 => return tally,
        Some(status) => {
            let listing = finished.stdout.rsplit_once("\nfailures:\n").unwrap_or_default().1;
            let failed = listing.lines().map(str::trim).filter(|name| tests.contains(name));
            tally.failures.extend(failed.map(|name| format!("{label}: {name}")));
            format!("failed ({status})")
        }
    };
    if tally.failures.is_empty() {
        tally.failures.push(format!("{label}: {problem}"));
    }
    tally
}

/// The counts on one `test result:` line.
#[derive(Clone, Copy, Default)]
pub(crate) struct Summary {
    pub(crate) passed: usize,
    pub(crate) failed: usize,
    pub(crate) ignored: usize,
}

pub(crate) fn summaries(stdout: &str) -> impl Iterator<Item = Summary> {
    stdout.lines().filter_map(|line| {
        let mut counts = line.strip_prefix("test result: ")?.split(' ').flat_map(str::parse);
        Some(Summary { passed: counts.next()?, failed: counts.next()?, ignored: counts.next()? })
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use super::*;

    const ONE: &str = "test result: ok. 1 passed; 0 failed; 0 ignored; 0 measured\n";
    const BOTH: &str = "test result: ok. 2 passed; 0 failed; 0 ignored; 0 measured\n";

    fn judged(code: Option<i32>, stdout: &str) -> (usize, String) {
        let status = code.map(|code| ExitStatus::from_raw(code << 8));
        let tally = judge("p", &["a", "b"], &Finished { status, stdout: stdout.into() });
        (tally.passed, tally.failures.join("\n"))
    }

    #[test]
    fn only_the_last_summary_counts() {
        assert_eq!(judged(Some(0), &[ONE, BOTH].concat()), (2, String::new()));
    }

    #[test]
    fn failed_tests_are_named() {
        let stdout = "\nfailures:\n\n---- b stdout ----\na\n\nfailures:\n    b\n\n\
            test result: FAILED. 1 passed; 1 failed; 0 ignored; 0 measured\n";
        assert_eq!(judged(Some(101), stdout), (1, "p: b".into()));
    }

    #[test]
    fn a_hang_an_early_exit_and_a_bad_status_all_fail() {
        assert_eq!(judged(None, "").1, "p: timed out");
        assert!(judged(Some(0), ONE).1.contains("without reporting"));
        assert!(judged(Some(1), BOTH).1.contains("failed"));
    }
}
