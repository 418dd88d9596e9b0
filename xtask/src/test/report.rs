//! The closing count of what ran where.

use std::fmt;
use std::time::Duration;

use immring_guest::Unavailable;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(crate) passed: usize,
    pub(crate) failures: Vec<String>,
    /// What this machine cannot run, and why.
    pub(crate) left_out: Vec<String>,
}

impl Tally {
    pub(crate) fn passes(passed: usize) -> Self {
        Self { passed, ..Self::default() }
    }

    pub(crate) fn failure(what: String) -> Self {
        Self { failures: vec![what], ..Self::default() }
    }

    pub(crate) fn of_error(error: &anyhow::Error) -> Self {
        eprintln!("{error:#}");
        if error.is::<Unavailable>() {
            Self { left_out: vec![format!("{error:#}")], ..Self::default() }
        } else {
            Self::failure(format!("{error:#}"))
        }
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.passed += other.passed;
        self.failures.extend(other.failures);
        self.left_out.extend(other.left_out);
    }
}

pub(super) struct Row {
    pub(super) part: &'static str,
    pub(super) place: String,
    pub(super) tally: Tally,
    pub(super) time: Duration,
}

pub(super) struct Report {
    /// Whether leaving something out is a failure.
    is_strict: bool,
    rows: Vec<Row>,
    excluded: Vec<&'static str>,
}

impl Report {
    pub(super) fn new(is_strict: bool, excluded: Vec<&'static str>) -> Self {
        Self { is_strict, rows: Vec::new(), excluded }
    }

    pub(super) fn add(&mut self, mut row: Row) {
        if self.is_strict {
            let left_out = row.tally.left_out.drain(..);
            row.tally
                .failures
                .extend(left_out.map(|what| format!("left out, with CI=true: {what}")));
        }
        self.rows.push(row);
    }

    /// A run of nothing, as with a misspelt filter, is no success.
    pub(super) fn is_success(&self) -> bool {
        matches!(self.totals(), (1.., 0))
    }

    fn totals(&self) -> (usize, usize) {
        let tallies = || self.rows.iter().map(|row| &row.tally);
        (tallies().map(|t| t.passed).sum(), tallies().map(|t| t.failures.len()).sum())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for row in &self.rows {
            for failure in &row.tally.failures {
                writeln!(f, "FAILED {}: {failure}", row.part)?;
            }
        }
        writeln!(f, "{:<11}{:<21}{:>7}{:>8}{:>9}", "part", "where", "passed", "failed", "seconds")?;
        for Row { part, place, tally, time } in &self.rows {
            let (passed, failed, seconds) = (tally.passed, tally.failures.len(), time.as_secs());
            writeln!(f, "{part:<11}{place:<21}{passed:>7}{failed:>8}{seconds:>9}")?;
        }
        for row in &self.rows {
            for what in &row.tally.left_out {
                writeln!(f, "LEFT OUT {}: {what}", row.part)?;
            }
        }
        if !self.excluded.is_empty() {
            writeln!(f, "excluded by flag: {}", self.excluded.join(", "))?;
        }
        let (passed, failed) = self.totals();
        if passed + failed == 0 {
            writeln!(f, "FAILED: there is nothing to run")?;
        }
        writeln!(f, "{passed} passed, {failed} failed")
    }
}
