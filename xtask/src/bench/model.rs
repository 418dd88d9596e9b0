//! Runs the programs of `tests/bench` on the stepped mlx5 model.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use immring_guest::packages::{self, Install};
use immring_guest::tool::{read, run};

use crate::cargo;

const PACKAGES: &[&str] =
    &["gcc", "libc6-dev", "valgrind", "ibverbs-providers", "libibverbs-dev", "libucx-dev"];

/// The cost of one operation, by the name of its row.
pub(super) type Costs = BTreeMap<String, f64>;

pub(super) struct Model {
    launcher: PathBuf,
    /// Holds the C programs and callgrind's files.
    folder: PathBuf,
    driver: PathBuf,
}

/// A program with its leading arguments. Its last is always the number of operations.
#[derive(Clone)]
pub(super) struct Program {
    path: PathBuf,
    words: String,
    pub(super) variables: Vec<(&'static str, &'static str)>,
}

impl Model {
    pub(super) fn prepare(driver: PathBuf, install: Install) -> Result<Self> {
        packages::require(PACKAGES, install)?;
        let folder = driver.with_file_name("bench");
        fs::create_dir_all(&folder)?;
        for (name, libraries) in [("libmlx5", &["-libverbs"][..]), ("ucx", &["-luct", "-lucs"])] {
            run(Command::new("cc")
                .current_dir(cargo::root())
                .args(["-O2", "-Wall", "-fPIE", "-pie", "-Itests/mlx5/model", "-o"])
                .arg(folder.join(name))
                .arg(format!("tests/bench/c/{name}.c"))
                .args(libraries))?;
        }
        Ok(Self { launcher: crate::model::build()?, folder, driver })
    }

    pub(super) fn ours(&self, words: &str) -> Program {
        Program { path: self.driver.clone(), words: words.into(), variables: Vec::new() }
    }

    pub(super) fn peer(&self, name: &str, words: &str) -> Program {
        Program { path: self.folder.join(name), ..self.ours(words) }
    }

    pub(super) fn nanoseconds(&self, program: &Program, operations: u64) -> Result<Costs> {
        let rows = self.rows(&[], program, operations)?;
        Ok(rows.into_iter().map(|(name, _, nanoseconds)| (name, nanoseconds)).collect())
    }

    pub(super) fn instructions(&self, program: &Program, operations: u64) -> Result<Costs> {
        // Callgrind numbers the files, one for each row.
        let file = self.folder.join("callgrind.out");
        let output = format!("--callgrind-out-file={}", file.display());
        let callgrind = [
            "valgrind",
            "--quiet",
            "--tool=callgrind",
            "--toggle-collect=metered",
            "--dump-after=row_done",
            &output,
        ];
        let rows = self.rows(&callgrind, program, operations)?.into_iter().zip(1..);
        rows.map(|((name, operations, _), number)| {
            Ok((name, take_total(&file.with_added_extension(number.to_string()))? / operations))
        })
        .collect()
    }

    /// Each row's name, operations and nanoseconds.
    fn rows(
        &self,
        wrapper: &[&str],
        program: &Program,
        operations: u64,
    ) -> Result<Vec<(String, f64, f64)>> {
        let mut command = Command::new(&self.launcher);
        // A thousand channels need more descriptors than the usual soft limit.
        command.args([
            "--stepped",
            "--",
            "sh",
            "-c",
            r#"ulimit -n "$(ulimit -Hn)"; exec "$@""#,
            "sh",
        ]);
        command.args(wrapper).arg(&program.path).args(program.words.split_whitespace());
        command.arg(operations.to_string()).envs(program.variables.iter().copied());
        let parse = |line: &str| {
            let [name, operations, time] = line.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            Some((name.into(), operations.parse().ok()?, time.parse().ok()?))
        };
        // UCX logs to stdout.
        read(command.env("UCX_LOG_FILE", "stderr"))?
            .lines()
            .map(|line| parse(line).with_context(|| format!("`{line}` is not a row")))
            .collect()
    }
}

/// Removes the file, so that no later run can mistake it for its own.
fn take_total(file: &Path) -> Result<f64> {
    let missing = || format!("callgrind counted nothing in {}", file.display());
    let profile = fs::read_to_string(file).with_context(missing)?;
    fs::remove_file(file)?;
    let total = profile.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok());
    total.filter(|&total| total > 0.0).with_context(missing)
}
