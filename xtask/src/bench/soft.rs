//! Rates and latency on the kernel's rxe and siw, in the guest.

use anyhow::Result;
use immring_guest::{Device, RXE};

use super::report::Target::{self, AtLeast, AtMost};
use super::report::{Row, Table, median};
use super::tool::Statistic::{self, Mean, Median, Rate};
use super::tool::{Bench, program};

pub(super) const COALESCED: &str = "immring perf bw --size 64 --count 400000 --batch 512";
pub(super) const FLUSHED: &str = "immring perf bw --size 64 --count 6000";
pub(super) const LARGE: &str = "immring perf bw --size 64KiB --count 600";
pub(super) const LATENCY: &str = "immring perf lat --size 64 --count 1500";

struct Contest {
    work: &'static str,
    statistic: Statistic,
    ours: String,
    /// Of several, the one with the best median counts.
    peers: &'static [&'static str],
    target: Target,
    /// How many times the usual rounds it takes.
    repeats: usize,
}

const WRITES: &str = "ib_write_bw -s 64 -n 8192 -N -I 64 -l 64 -Q 64 -t 512";
const SENDS: &str = "ib_send_bw -s 64 -n 8192 -N -I 64 -l 64 -Q 64";
const SINGLE_SENDS: &str = "ib_send_bw -s 64 -n 6000 -N -I 64 -Q 64";
const LARGE_WRITES: &str = "ib_write_bw -s 65536 -n 600 -N -t 8";
const SEND_LATENCY: &str = "ib_send_lat -s 64 -n 1500 -I 64";
const SPINNING: &str = "immring perf lat --size 64 --count 1500 --wait spin";
const STREAM: &str = "rstream -S 64 -C 2000 -I 1 -T b";
const STREAM_LATENCY: [&str; 2] = ["rstream -S 64 -C 1 -I 1500", "rstream -S 64 -C 1 -I 1500 -T a"];

/// The peers spin, and their settings are the best that `--only peers` found.
#[rustfmt::skip]
fn contests(device: Device) -> Vec<Contest> {
    let contest = |work, statistic, ours: &str, flags: &str, peers, target| {
        Contest { work, statistic, ours: format!("{ours} {flags}"), peers, target, repeats: 1 }
    };
    let (spin, roomy) = ("--wait spin", "--ring-size 2MiB --batch 8");
    let coalesced = contest("64 B, coalesced", Rate, COALESCED, "", &[WRITES, SENDS, STREAM], AtLeast(10.0));
    let large = contest("64 KiB", Rate, LARGE, roomy, &[LARGE_WRITES], AtLeast(0.9));
    let mean = contest("64 B latency, mean", Mean, LATENCY, spin, &STREAM_LATENCY, AtMost(0.8));
    let flushed = |peers, target| contest("64 B, one by one", Rate, FLUSHED, "", peers, target);
    // One median differs from the next by more than these rows' margins.
    let close = |contest| Contest { repeats: 5, ..contest };
    let default = close(contest("64 B latency, median, default flags", Median, LATENCY, "", &[SPINNING], AtMost(1.2)));
    if device == RXE {
        let median = close(contest("64 B latency, median", Median, LATENCY, spin, &[SEND_LATENCY], AtMost(1.1)));
        vec![coalesced, flushed(&[SINGLE_SENDS], AtLeast(0.9)), large, median, mean, default]
    } else {
        vec![coalesced, flushed(&[STREAM], AtLeast(1.0)), large, mean, default]
    }
}

/// All the rows, or those of one statistic.
pub(super) fn table(bench: &Bench<'_>, device: Device, only: Option<Statistic>) -> Result<Table> {
    let chosen =
        contests(device).into_iter().filter(|it| only.is_none_or(|only| it.statistic == only));
    let rows = chosen.map(|contest| contest.hold(bench, device));
    Ok(Table {
        title: format!("{} in the guest, median of {} ratios or more", device.name, bench.rounds),
        against: "Peer",
        charted: true,
        rows: rows.collect::<Result<_>>()?,
    })
}

impl Contest {
    fn hold(self, bench: &Bench<'_>, device: Device) -> Result<Row> {
        let lines: Vec<_> = [&*self.ours].into_iter().chain(self.peers.iter().copied()).collect();
        let rounds = bench.rounds * self.repeats;
        let mut results = interleave(bench, device, &lines, self.statistic, rounds)?.into_iter();
        let ours = results.next().expect("ours is the first line");
        let merit = |results: &[f64]| {
            median(results.iter().copied()) * if self.statistic == Rate { 1.0 } else { -1.0 }
        };
        let peers = self.peers.iter().zip(results);
        let (peer, theirs) =
            peers.max_by(|a, b| merit(&a.1).total_cmp(&merit(&b.1))).expect("there is a peer");
        Ok(Row {
            work: self.work.into(),
            peer: if *peer == SPINNING { "--wait spin" } else { program(peer) }.into(),
            unit: self.statistic.unit(),
            target: self.target,
            pairs: ours.into_iter().zip(theirs).collect(),
        })
    }
}

/// Each line's result in each round.
pub(super) fn interleave(
    bench: &Bench<'_>,
    device: Device,
    lines: &[&str],
    statistic: Statistic,
    rounds: usize,
) -> Result<Vec<Vec<f64>>> {
    take_turns(lines.len(), rounds, |index| bench.measure(device, lines[index], statistic))
}

/// The order changes with the round, so that none gains from a drift in the machine's speed.
pub(super) fn take_turns(
    contestants: usize,
    rounds: usize,
    measure: impl Fn(usize) -> Result<f64>,
) -> Result<Vec<Vec<f64>>> {
    let mut results = vec![Vec::new(); contestants];
    let mut order: Vec<_> = (0..contestants).collect();
    for _ in 0..rounds {
        for &index in &order {
            results[index].push(measure(index)?);
        }
        order.reverse();
    }
    Ok(results)
}
