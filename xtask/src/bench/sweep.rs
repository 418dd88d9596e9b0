//! The measurements behind our defaults and the peers' settings.

use anyhow::Result;
use immring_guest::{RXE, SIW};

use super::report::{figure, grid, median};
use super::soft::{COALESCED, FLUSHED, LARGE, LATENCY, interleave};
use super::tool::Bench;
use super::tool::Statistic::{self, Mean, Rate};

/// A command line, and the flags to try it with.
type Sweep = (&'static str, Statistic, &'static [&'static str]);

const DEFAULTS: &[Sweep] = &[
    (LARGE, Rate, &["", "--ring-size 256KiB", "--ring-size 2MiB"]),
    (COALESCED, Rate, &["", "--ring-size 64KiB", "--ring-size 2MiB"]),
    (
        FLUSHED,
        Rate,
        &[
            "",
            "--receives 31 --send-depth 31",
            "--receives 511 --send-depth 511",
            "--signal-interval 1",
            "--max-inline 0",
        ],
    ),
    (LATENCY, Mean, &["", "--spin 0", "--spin 0.001", "--wait spin"]),
];

const PEERS: &[Sweep] = &[
    ("ib_send_bw -s 64 -n 4096 -N -I 64", Rate, &["-Q 1", "-Q 64", "-l 64 -Q 64"]),
    ("ib_write_bw -s 64 -n 8192 -N -I 64", Rate, &["-l 16 -Q 16", "-l 64 -Q 64 -t 512"]),
    ("ib_write_bw -s 65536 -n 256 -N", Rate, &["", "-t 8", "-l 16 -Q 16"]),
    ("rstream -S 64 -C 2000 -I 1", Rate, &["", "-T b", "-T a", "-i 0"]),
    ("rstream -S 64 -C 1 -I 1000", Mean, &["", "-T b", "-T a"]),
];

pub(super) fn defaults(bench: &Bench<'_>) -> Result<()> {
    DEFAULTS.iter().try_for_each(|sweep| print(bench, sweep))
}

pub(super) fn peers(bench: &Bench<'_>) -> Result<()> {
    PEERS.iter().try_for_each(|sweep| print(bench, sweep))
}

fn print(bench: &Bench<'_>, &(line, statistic, choices): &Sweep) -> Result<()> {
    let lines: Vec<_> = choices.iter().map(|flags| format!("{line} {flags}")).collect();
    let lines: Vec<_> = lines.iter().map(String::as_str).collect();
    let mut table: Vec<_> =
        [&line].into_iter().chain(choices).map(|&cell| vec![cell.into()]).collect();
    for device in [RXE, SIW] {
        table[0].push(format!("{}, {}", device.name, statistic.unit()));
        for (row, results) in
            table[1..].iter_mut().zip(interleave(bench, device, &lines, statistic, bench.rounds)?)
        {
            row.push(figure(median(results)));
        }
    }
    println!("{}", grid(&table));
    Ok(())
}
