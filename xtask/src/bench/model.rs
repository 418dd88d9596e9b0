//! Runs the programs of `tests/bench` on the stepped mlx5 model.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use immring_guest::packages::{self, Install};
use immring_guest::tool::{read, run};

use super::conda;
use crate::cargo;

const PACKAGES: &[&str] = &["gcc", "libc6-dev", "valgrind", "ibverbs-providers", "libibverbs-dev"];
/// Debian's UCX has logging, assertions and parameter checks. 1.22 does not run on the model.
const UCX: &str = "ucx=1.17";

/// The cost of one operation, by the name of its row.
pub(super) type Costs = BTreeMap<String, f64>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Ours,
    Libmlx5,
    Ucx,
}

impl Side {
    pub(super) fn label(self) -> &'static str {
        ["immring", "libmlx5", "UCX"][self as usize]
    }
}

pub(super) struct Model {
    launcher: PathBuf,
    /// Holds the C programs, their remembered counts, and callgrind's profile of each row.
    folder: PathBuf,
    driver: PathBuf,
    /// This machine's libibverbs and libmlx5. The model does not serve conda-forge's.
    rdma_core: String,
}

/// One way to run a side. The number of operations and the names of the rows follow its words.
struct Program {
    path: PathBuf,
    words: Vec<&'static str>,
    variables: Vec<(&'static str, String)>,
}

impl Model {
    pub(super) fn prepare(driver: PathBuf, install: Install) -> Result<Self> {
        packages::require(PACKAGES, install)?;
        let ucx = conda::prefix(UCX, install)?;
        let folder = driver.with_file_name("bench");
        fs::create_dir_all(&folder)?;
        let library = |name| read(Command::new("cc").arg(format!("-print-file-name={name}")));
        let rdma_core =
            [library("libibverbs.so.1")?.trim(), library("libmlx5.so.1")?.trim()].join(":");
        let model = Self { launcher: crate::model::build()?, folder, driver, rdma_core };
        model.compile(Side::Libmlx5, &["-libverbs"])?;
        let [include, lib] = ["include", "lib"].map(|it| ucx.join(it).display().to_string());
        let rpath = format!("-Wl,-rpath,{lib}");
        model.compile(Side::Ucx, &["-I", &include, "-L", &lib, &rpath, "-luct", "-lucs"])?;
        Ok(model)
    }

    fn peer(&self, side: Side) -> PathBuf {
        self.folder.join(side.label().to_lowercase())
    }

    /// Builds a peer's program if its source has changed, and then forgets its counts.
    fn compile(&self, side: Side, flags: &[&str]) -> Result<()> {
        let (program, sources) = (self.peer(side), cargo::root().join("tests/bench/c"));
        let source = sources.join(side.label().to_lowercase()).with_extension("c");
        let changed = |path: &Path| fs::metadata(path).and_then(|it| it.modified()).ok();
        if changed(&program) > changed(&source).max(changed(&sources.join("meter.h"))) {
            return Ok(());
        }
        fs::write(program.with_extension("json"), "{}")?;
        run(Command::new("cc")
            .current_dir(cargo::root())
            .args(["-O2", "-Wall", "-fPIE", "-pie", "-Itests/mlx5/model", "-o"])
            .args([program, source])
            .args(flags))
    }

    /// A peer's cost is the least of its programs'.
    fn programs(&self, side: Side) -> Vec<Program> {
        let path = if side == Side::Ours { self.driver.clone() } else { self.peer(side) };
        let program = |words, variables: Vec<(_, &str)>| {
            let variables =
                variables.into_iter().map(|(name, value)| (name, value.into())).collect();
            Program { path: path.clone(), words, variables }
        };
        match side {
            Side::Ours => vec![program(vec![], vec![])],
            // UCX logs to stdout.
            Side::Ucx => ["short", "bcopy"]
                .map(|method| {
                    program(
                        vec![method],
                        vec![("UCX_LOG_FILE", "stderr"), ("LD_PRELOAD", &self.rdma_core)],
                    )
                })
                .into(),
            // Both interfaces, both ways to do without locks, and BlueFlame on and off.
            Side::Libmlx5 => {
                let mut programs = Vec::new();
                for interface in ["classic", "extended"] {
                    for (domain, single_threaded) in [("shared", "1"), ("thread-domain", "0")] {
                        for no_blueflame in ["0", "1"] {
                            let variables = vec![
                                ("MLX5_SINGLE_THREADED", single_threaded),
                                ("MLX5_SHUT_UP_BF", no_blueflame),
                                ("MLX5_SCATTER_TO_CQE", "0"),
                                ("MLX5_STALL_CQ_POLL", "0"),
                            ];
                            programs.push(program(vec![interface, domain], variables));
                        }
                    }
                }
                programs
            }
        }
    }

    /// Times the rows once more, and keeps the least nanoseconds of each.
    pub(super) fn improve_times(
        &self,
        least: &mut Costs,
        side: Side,
        names: &[&str],
        operations: u64,
    ) -> Result<()> {
        for program in self.programs(side) {
            for names in by_device(names) {
                for line in self.run(&[], &program, names, operations)? {
                    keep_least(least, line.name, line.nanoseconds);
                }
            }
        }
        Ok(())
    }

    pub(super) fn instructions(
        &self,
        side: Side,
        names: &[&str],
        operations: u64,
    ) -> Result<Costs> {
        // Callgrind numbers the files, one for each row.
        let file = self.folder.join("callgrind.out");
        let output = format!("--callgrind-out-file={}", file.display());
        let callgrind = [
            "valgrind",
            "--quiet",
            "--tool=callgrind",
            "--toggle-collect=metered",
            "--dump-after=row_done",
            "--dump-instr=yes",
            &output,
        ];
        let mut least = Costs::new();
        for program in self.programs(side) {
            for names in by_device(names) {
                for (line, number) in
                    self.run(&callgrind, &program, names, operations)?.into_iter().zip(1..)
                {
                    // Renamed, so that no later run can mistake it for its own.
                    let profile = self.folder.join(format!("{}-{}.out", side.label(), line.name));
                    fs::rename(file.with_added_extension(number.to_string()), &profile)?;
                    keep_least(&mut least, line.name, total(&profile)? / line.operations);
                }
            }
        }
        Ok(least)
    }

    /// A peer's [`instructions`](Self::instructions), counted only if no earlier run has them.
    pub(super) fn remembered(&self, side: Side, names: &[&str], operations: u64) -> Result<Costs> {
        let file = self.peer(side).with_extension("json");
        let mut all: BTreeMap<u64, Costs> = serde_json::from_slice(&fs::read(&file)?)?;
        let costs = all.entry(operations).or_default();
        let new: Vec<_> = names.iter().copied().filter(|&it| !costs.contains_key(it)).collect();
        costs.extend(self.instructions(side, &new, operations)?);
        let wanted = names.iter().map(|&name| (name.into(), costs[name])).collect();
        fs::write(file, serde_json::to_vec(&all)?)?;
        Ok(wanted)
    }

    fn run(
        &self,
        wrapper: &[&str],
        program: &Program,
        names: &[&str],
        operations: u64,
    ) -> Result<Vec<Line>> {
        let mut command = Command::new(&self.launcher);
        command.args(needs_order(names[0]).then_some("--data-in-order"));
        // A thousand channels need more descriptors than the usual soft limit.
        let unlimited = ["sh", "-c", r#"ulimit -n "$(ulimit -Hn)"; exec "$@""#, "sh"];
        command.args(["--stepped", "--"]).args(unlimited).args(wrapper).arg(&program.path);
        command.args(&program.words).arg(operations.to_string()).args(names);
        read(command.envs(program.variables.iter().cloned()))?
            .lines()
            .map(|line| Line::parse(line).with_context(|| format!("`{line}` is not a row")))
            .collect()
    }
}

/// What a program prints for each row.
struct Line {
    name: String,
    operations: f64,
    nanoseconds: f64,
}

impl Line {
    fn parse(line: &str) -> Option<Self> {
        let [name, operations, time] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
        let (operations, nanoseconds) = (operations.parse().ok()?, time.parse().ok()?);
        Some(Self { name: name.into(), operations, nanoseconds })
    }
}

/// Polling uses trailers on a device that places bytes in order, and markers on any other.
fn needs_order(name: &str) -> bool {
    name.starts_with("trailer")
}

/// The runs of rows that can share a model.
fn by_device<'a>(names: &'a [&'a str]) -> impl Iterator<Item = &'a [&'a str]> {
    names.chunk_by(|a, b| needs_order(a) == needs_order(b))
}

fn keep_least(least: &mut Costs, name: String, cost: f64) {
    least.entry(name).and_modify(|least| *least = least.min(cost)).or_insert(cost);
}

fn total(profile: &Path) -> Result<f64> {
    let text = fs::read_to_string(profile)?;
    let total = text.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok());
    let nothing = || format!("callgrind counted nothing in {}", profile.display());
    total.filter(|&total| total > 0.0).with_context(nothing)
}
