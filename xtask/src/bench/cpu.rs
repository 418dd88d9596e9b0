//! CPU cost on the mlx5 model.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::model::{Costs, Model, Side};
use super::report::Target::{self, AtMost};
use super::report::{Row, Table};
use super::shapes::{Peer, SHAPES, Shape};

/// Enough for messages of 64 bytes to go round the ring.
const COUNTED: u64 = 8192;
/// The same for 16 bytes.
const FIXED_COUNTED: u64 = 32_768;
/// The peers' costs repeat with every burst, or with every few.
const PEER_COUNTED: u64 = 2048;
const SWEPT: u64 = 1024;
const TIMED: u64 = 65_536;
const TIMINGS: usize = 5;
/// Every length up to this is measured, and then some powers of two.
const EVERY_SIZE: usize = 256;
const SIZES: &str = "sizes";

#[derive(clap::Args)]
pub(super) struct Selection {
    /// Of the mlx5 part, count just these rows: `message:64`, all of `message`, or the `sizes`.
    /// The peers' counts are kept from run to run
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "only")]
    rows: Vec<String>,
    /// Time those rows too
    #[arg(long, requires = "rows")]
    timed: bool,
}

impl Selection {
    fn has(&self, name: &str) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|choice| names(choice, name))
    }
}

fn names(choice: &str, name: &str) -> bool {
    choice == name || Some(choice) == name.split(':').next()
}

/// The instructions for one message at both ends.
pub(super) struct Point {
    pub(super) bytes: usize,
    pub(super) ours: f64,
    pub(super) ucx: f64,
}

/// The least cost of each row, by [`Side`].
type Field = [Costs; 3];

/// Shows the tables, and returns the cost of each size.
pub(super) fn costs(
    model: &Model,
    selection: &Selection,
    mut show: impl FnMut(Table),
) -> Result<Vec<Point>> {
    let known: Vec<_> = SHAPES.iter().map(|shape| shape.name).chain([SIZES]).collect();
    for choice in &selection.rows {
        let exists = known.iter().any(|name| names(choice, name));
        ensure!(exists, "there is no row `{choice}`, only {}", known.join(", "));
    }
    let is_whole = selection.rows.is_empty();
    let count = |side, names: &[&str], operations| match side {
        Side::Libmlx5 | Side::Ucx if !is_whole => model.remembered(side, names, operations),
        _ => model.instructions(side, names, operations),
    };

    let mut shapes: Vec<_> = SHAPES.iter().filter(|shape| selection.has(shape.name)).collect();
    let mut field = Field::default();
    for (side, names) in names_by_side(&shapes) {
        let (fixed, others): (Vec<_>, Vec<_>) =
            names.into_iter().partition(|name| side == Side::Ours && name.starts_with("fixed"));
        let operations = if side == Side::Ours { COUNTED } else { PEER_COUNTED };
        field[side as usize] = count(side, &fixed, FIXED_COUNTED)?;
        field[side as usize].extend(count(side, &others, operations)?);
    }
    let mut rows: Vec<_> = shapes.iter().map(|it| row(it, &field, it.instructions)).collect();
    let mut sizes = Vec::new();
    if selection.has(SIZES) {
        let lengths: Vec<_> = (1..=EVERY_SIZE).chain([512, 1024, 2048, 4096]).collect();
        let names: Vec<_> = lengths.iter().map(|bytes| format!("message:{bytes}")).collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let (ours, ucx) = (count(Side::Ours, &names, SWEPT)?, count(Side::Ucx, &names, SWEPT)?);
        let point = |(bytes, name): (_, &str)| Point { bytes, ours: ours[name], ucx: ucx[name] };
        sizes = lengths.into_iter().zip(names).map(point).collect();
        let behind_the_sizes = shapes.iter().take_while(|it| it.name.starts_with("message"));
        rows.insert(behind_the_sizes.count(), worst(&sizes[..EVERY_SIZE]));
    }
    show(Table { charted: true, ..table("instructions", rows) });

    shapes.retain(|shape| selection.timed || (is_whole && shape.nanoseconds.is_some()));
    if !shapes.is_empty() {
        let mut field = Field::default();
        for _ in 0..TIMINGS {
            for (side, names) in names_by_side(&shapes) {
                model.improve_times(&mut field[side as usize], side, &names, TIMED)?;
            }
        }
        let rows = shapes.iter().map(|it| row(it, &field, it.nanoseconds.unwrap_or(Target::None)));
        show(table("nanoseconds", rows.collect()));
    }
    Ok(sizes)
}

fn baseline(peer: &Peer) -> (Side, &[&'static str]) {
    match peer {
        Peer::Ucx(name) => (Side::Ucx, std::slice::from_ref(name)),
        Peer::Libmlx5(names) => (Side::Libmlx5, names),
        Peer::Ours(name) => (Side::Ours, std::slice::from_ref(name)),
    }
}

fn names_by_side(shapes: &[&Shape]) -> [(Side, Vec<&'static str>); 3] {
    let mut sides = [Side::Ours, Side::Libmlx5, Side::Ucx].map(|side| (side, BTreeSet::new()));
    for shape in shapes {
        let (side, names) = baseline(&shape.peer);
        sides[side as usize].1.extend(names);
        sides[Side::Ours as usize].1.insert(shape.name);
    }
    sides.map(|(side, names)| (side, names.into_iter().collect()))
}

fn row(shape: &Shape, field: &Field, target: Target) -> Row {
    let (side, names) = baseline(&shape.peer);
    let theirs = names.iter().map(|&name| field[side as usize][name]).sum();
    let peer = format!("{} {}", side.label(), names.join(" + "));
    Row::once(shape.work, field[Side::Ours as usize][shape.name], &peer, theirs, "", target)
}

fn worst(sizes: &[Point]) -> Row {
    let worst = sizes.iter().max_by(|a, b| (a.ours / a.ucx).total_cmp(&(b.ours / b.ucx)));
    let Point { bytes, ours, ucx } = worst.expect("there are sizes");
    let work = format!("The worst size from 1 to {EVERY_SIZE} B: {bytes} B");
    Row::once(&work, *ours, &format!("UCX message:{bytes}"), *ucx, "", Target::Below(1.0))
}

fn table(unit: &str, rows: Vec<Row>) -> Table {
    let title = format!("CPU cost on the mlx5 model, in {unit}");
    Table { title, against: "Peer", charted: false, rows }
}

pub(super) fn growth(model: &Model) -> Result<Table> {
    let cost = |name, operations| -> Result<f64> {
        Ok(model.instructions(Side::Ours, &[name], operations)?[name])
    };
    let (few, level) = (cost("ring-times:1", 10_000)?, Target::Within(0.1));
    let many = cost("ring-times:1", 1_000_000)?;
    // As many as go round the larger ring.
    let roomy = cost("ring-times:16", 400_000)?;
    // Few, since each step of the model visits every queue.
    let (alone, crowded) = (cost("hub-idle:0", 1024)?, cost("hub-idle:1000", 1024)?);
    Ok(Table {
        title: "Growth on the mlx5 model, in instructions per message".into(),
        against: "Against",
        charted: false,
        rows: vec![
            Row::once("1,000,000 messages", many, "10,000", few, "", level),
            Row::once("A ring 16 times larger", roomy, "the default", many, "", level),
            Row::once("A hub with 1,000 idle channels", crowded, "none", alone, "", AtMost(1.2)),
        ],
    })
}
