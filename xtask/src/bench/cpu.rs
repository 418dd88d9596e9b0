//! CPU cost on the mlx5 model.

use anyhow::Result;

use super::model::{Costs, Model, Program};
use super::report::Target::{self, AtMost};
use super::report::{Row, Table};

/// Enough for a channel to go round its ring.
const COUNTED: u64 = 32_768;
/// The peers' costs repeat with every burst, or with every few.
const PEER_COUNTED: u64 = 2048;
const TIMED: u64 = 65_536;
const TIMINGS: usize = 5;

/// Our row, the rows of libmlx5 that add up to its baseline, and the target for instructions.
const ROWS: [(&str, &str, &[&str], Target); 6] = [
    ("Provider: post 8 B inline, with doorbell", "post", &["post"], AtMost(0.33)),
    ("Provider: poll one completion", "poll", &["poll"], AtMost(0.30)),
    ("Channel: send 16 B", "send", &["post"], AtMost(0.55)),
    ("Channel: one message, both ends", "message", &["post", "receive", "poll"], AtMost(0.55)),
    ("The same, 16 per flush", "message-16", &["post-16", "receive-16", "poll-16"], AtMost(0.22)),
    ("Channel: reserve, commit and flush", "reserve", &["post"], Target::None),
];
/// Our row, which UCX's program names alike, and what that does.
const UCX_ROWS: [(&str, &str, &str); 2] = [
    ("Channel: send 16 B", "send", "UCX am_short"),
    ("Channel: one message, both ends", "message", "UCX am_short + progress"),
];

/// The least cost of each row, for immring, libmlx5 and UCX.
type Field = [Costs; 3];

pub(super) fn costs(model: &Model) -> Result<[Table; 2]> {
    let ours = vec![model.ours("provider"), model.ours("channel")];
    let programs = [ours, libmlx5_configurations(model), vec![model.peer("ucx", "")]];
    let (mut instructions, mut nanoseconds) = (Field::default(), Field::default());
    for (side, operations) in [COUNTED, PEER_COUNTED, PEER_COUNTED].into_iter().enumerate() {
        for program in &programs[side] {
            keep_least(&mut instructions[side], model.instructions(program, operations)?);
        }
    }
    for _ in 0..TIMINGS {
        for (least, programs) in nanoseconds.iter_mut().zip(&programs) {
            for program in programs {
                keep_least(least, model.nanoseconds(program, TIMED)?);
            }
        }
    }
    let faster = |target| if let Target::None = target { target } else { Target::Below(1.0) };
    Ok([
        Table { charted: true, ..table("instructions", &instructions, |target| target) },
        table("nanoseconds", &nanoseconds, faster),
    ])
}

/// Both interfaces, both ways to do without locks, and BlueFlame on and off.
fn libmlx5_configurations(model: &Model) -> Vec<Program> {
    let mut programs = Vec::new();
    for interface in ["classic", "extended"] {
        for (domain, single_threaded) in [("shared", "1"), ("thread-domain", "0")] {
            for no_blueflame in ["0", "1"] {
                let mut program = model.peer("libmlx5", &format!("{interface} {domain}"));
                program.variables = vec![
                    ("MLX5_SINGLE_THREADED", single_threaded),
                    ("MLX5_SHUT_UP_BF", no_blueflame),
                    ("MLX5_SCATTER_TO_CQE", "0"),
                    ("MLX5_STALL_CQ_POLL", "0"),
                ];
                programs.push(program);
            }
        }
    }
    programs
}

fn keep_least(least: &mut Costs, costs: Costs) {
    for (name, cost) in costs {
        least.entry(name).and_modify(|least| *least = least.min(cost)).or_insert(cost);
    }
}

fn table(unit: &str, [ours, libmlx5, ucx]: &Field, target: fn(Target) -> Target) -> Table {
    let beside_libmlx5 = ROWS.map(|(work, name, parts, bound)| {
        let baseline = parts.iter().map(|&part| libmlx5[part]).sum();
        let peer = format!("libmlx5 {}", parts.join(" + "));
        Row::once(work, ours[name], &peer, baseline, "", target(bound))
    });
    let beside_ucx = UCX_ROWS
        .map(|(work, name, peer)| Row::once(work, ours[name], peer, ucx[name], "", Target::None));
    Table {
        title: format!("CPU cost on the mlx5 model, in {unit}"),
        against: "Peer",
        charted: false,
        rows: beside_libmlx5.into_iter().chain(beside_ucx).collect(),
    }
}

pub(super) fn growth(model: &Model) -> Result<Table> {
    let cost = |words, operations| -> Result<f64> {
        Ok(model.instructions(&model.ours(words), operations)?.values().sum())
    };
    let (few, level) = (cost("growth 1", 10_000)?, Target::Within(0.1));
    let many = cost("growth 1", 1_000_000)?;
    // As many as go round the larger ring.
    let roomy = cost("growth 16", 400_000)?;
    // Few, since each step of the model visits every queue.
    let (alone, crowded) = (cost("hub 0", 1024)?, cost("hub 1000", 1024)?);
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
