//! Rates and latency on tcp and shm, natively, with each end spinning on a CPU of its own.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use immring_guest::packages::{self, Install};
use immring_guest::tool::{read, run};
use serde_json::Value;

use self::Line::{Ours, Socket, Ucx};
use super::conda;
use super::report::Target::{self, AtLeast, AtMost};
use super::report::{Row, Table, median};
use super::soft::take_turns;
use crate::cargo;

const PACKAGES: &[&str] = &["gcc", "libc6-dev", "iproute2"];
const UCX: &str = "ucx=1.22";
const PORT: u16 = 7471;
const PAGES: u32 = 16;
/// What the tcp transport and the bare socket choose for themselves, in place of the host's default.
const RENO: &str = "echo reno >/proc/sys/net/ipv4/tcp_congestion_control";

pub(super) struct Transport {
    name: &'static str,
    /// The same, as `UCX_TLS` names it.
    ucx: &'static str,
    /// Commands that prepare UCX's network. The one under which it is fastest counts.
    setups: &'static [&'static str],
    contests: &'static [Contest],
}

struct Contest {
    work: &'static str,
    /// Of one message or page, in bytes.
    size: u32,
    unit: Unit,
    ours: Line,
    peers: &'static [(Line, Target)],
}

/// A program's test, and a count that takes it a few tenths of a second.
#[derive(Clone, Copy, PartialEq)]
enum Line {
    Ours(&'static str, u32),
    Ucx(&'static str, u32),
    Socket(&'static str, u32),
}

#[derive(Clone, Copy)]
enum Unit {
    Latency,
    Messages,
    Bytes,
}

const LATENCY: (&str, u32, Unit) = ("64 B latency", 64, Unit::Latency);
const FLUSHED: (&str, u32, Unit) = ("64 B, one flush each", 64, Unit::Messages);
const COALESCED: (&str, u32, Unit) = ("64 B, coalesced", 64, Unit::Messages);
const LARGE: (&str, u32, Unit) = ("64 KiB", 64 << 10, Unit::Bytes);
const WRITTEN: (&str, u32, Unit) = ("32 KiB pages, written", 32 << 10, Unit::Bytes);
const READ: (&str, u32, Unit) = ("32 KiB pages, read", 32 << 10, Unit::Bytes);

const fn contest(
    (work, size, unit): (&'static str, u32, Unit),
    ours: Line,
    peers: &'static [(Line, Target)],
) -> Contest {
    Contest { work, size, unit, ours, peers }
}

#[rustfmt::skip]
pub(super) const TCP: Transport = Transport { name: "tcp", ucx: "tcp", setups: &["", RENO], contests: &[
    contest(LATENCY, Ours("lat", 30_000), &[(Ucx("ucp_am_lat", 30_000), AtMost(0.9)), (Socket("lat", 30_000), AtMost(1.15))]),
    contest(FLUSHED, Ours("bw", 60_000), &[(Ucx("ucp_am_bw", 50_000), AtLeast(1.2))]),
    contest(COALESCED, Ours("bw --batch 512", 6_000_000), &[(Ucx("ucp_am_bw", 50_000), AtLeast(50.0))]),
    contest(LARGE, Ours("bw --ring-size 2MiB --batch 8", 15_000), &[(Ucx("ucp_am_bw", 3000), AtLeast(2.0)), (Socket("bw", 15_000), AtLeast(0.85))]),
    contest(WRITTEN, Ours("write", 2000), &[(Ucx("ucp_put_bw", 15_000), AtLeast(1.1))]),
    contest(READ, Ours("read", 2000), &[(Ucx("ucp_get", 6000), AtLeast(2.0))]),
] };

#[rustfmt::skip]
pub(super) const SHM: Transport = Transport { name: "shm", ucx: "sm,self", setups: &[""], contests: &[
    contest(LATENCY, Ours("lat", 700_000), &[(Ucx("ucp_am_lat", 700_000), AtMost(1.0))]),
    contest(FLUSHED, Ours("bw", 3_000_000), &[(Ucx("ucp_am_bw", 3_000_000), AtLeast(1.2))]),
    contest(COALESCED, Ours("bw --batch 512", 15_000_000), &[(Ucx("ucp_am_bw", 3_000_000), AtLeast(4.0))]),
    contest(LARGE, Ours("bw", 50_000), &[(Ucx("ucp_am_bw", 50_000), AtLeast(0.9))]),
    contest(WRITTEN, Ours("write", 5000), &[(Ucx("ucp_put_bw", 80_000), AtLeast(0.8))]),
] };

pub(super) struct Programs {
    immring: PathBuf,
    ucx_perftest: PathBuf,
    socket: PathBuf,
}

impl Programs {
    pub(super) fn prepare(immring: PathBuf, install: Install) -> Result<Self> {
        packages::require(PACKAGES, install)?;
        let ucx_perftest = conda::prefix(UCX, install)?.join("bin/ucx_perftest");
        let (socket, source) = (immring.with_file_name("bare-socket"), "tests/bench/c/socket.c");
        let mut cc = Command::new("cc");
        run(cc.current_dir(cargo::root()).args(["-O2", "-Wall", source, "-o"]).arg(&socket))?;
        Ok(Self { immring, ucx_perftest, socket })
    }

    pub(super) fn table(&self, transport: &Transport, rounds: usize) -> Result<Table> {
        let mut rows = Vec::new();
        for contest in transport.contests {
            let mut runs = vec![(contest.ours, "")];
            for &(peer, _) in contest.peers {
                let setups = if let Ucx(..) = peer { transport.setups } else { &[""] };
                runs.extend(setups.iter().map(|&setup| (peer, setup)));
            }
            let times = take_turns(runs.len(), rounds, |index| {
                self.time(transport, contest.size, runs[index])
            })?;
            for &(peer, target) in contest.peers {
                let theirs = runs.iter().zip(&times).filter(|((line, _), _)| *line == peer);
                let typical = |times: &[f64]| median(times.iter().copied());
                let best =
                    theirs.map(|(_, times)| times).min_by(|a, b| typical(a).total_cmp(&typical(b)));
                let pairs = times[0].iter().zip(best.expect("each peer has run"));
                rows.push(Row {
                    work: contest.work.into(),
                    peer: if let Ucx(test, _) = peer {
                        format!("UCX {test}")
                    } else {
                        "A bare socket".into()
                    },
                    unit: contest.unit.name(),
                    target,
                    pairs: pairs.map(|(&a, &b)| (contest.figure(a), contest.figure(b))).collect(),
                });
            }
        }
        let title = format!("{}, median of {rounds} ratios", transport.name);
        Ok(Table { title, against: "Peer", charted: false, rows })
    }

    /// Runs both ends, and returns the mean microseconds for one message or page.
    fn time(&self, transport: &Transport, size: u32, (line, setup): (Line, &str)) -> Result<f64> {
        let (program, [server, client]) = match line {
            Ours(test, count) => {
                let work = format!("--size {size} --count {count} --pages {PAGES} --json");
                let both = format!(
                    "perf {test} 127.0.0.1:{PORT} --transport {} --wait spin",
                    transport.name
                );
                (&self.immring, [format!("{both} --listen"), format!("{both} {work}")])
            }
            Ucx(test, count) => {
                let work = format!("-t {test} -s {size} -n {count} -w {} -f -v", count / 10);
                (
                    &self.ucx_perftest,
                    [format!("-p {PORT} -c 0"), format!("127.0.0.1 -p {PORT} -c 1 {work}")],
                )
            }
            Socket(test, count) => (
                &self.socket,
                ["listen", "dial"].map(|role| format!("{role} {PORT} {test} {size} {count}")),
            ),
        };
        // UCX's server listens on every address, so the two get a network of their own.
        let script = format!(
            r#"ip link set lo up
            {setup}
            taskset -c 0 "$0" {server} >/dev/null &
            until ss -Hlntx | grep -q :{PORT}; do kill -0 $!; sleep 0.01; done
            taskset -c 1 "$0" {client} || {{ kill $!; exit 1; }}
            wait $!"#
        );
        let mut shell = Command::new("timeout");
        shell
            .args(["60", "unshare", "--map-root-user", "--net", "sh", "-ec", &script])
            .arg(program);
        let stdout = read(shell.env("UCX_NET_DEVICES", "lo").env("UCX_TLS", transport.ucx))?;
        let time = line.microseconds(size, &stdout).filter(|time| time.is_finite() && *time > 0.0);
        time.with_context(|| format!("{} gave no result:\n{stdout}", program.display()))
    }
}

impl Line {
    fn microseconds(self, size: u32, stdout: &str) -> Option<f64> {
        let json = |path| serde_json::from_str::<Value>(stdout).ok()?.pointer(path)?.as_f64();
        let column = |index| stdout.lines().last()?.split(',').nth(index)?.trim().parse().ok();
        match self {
            Ours("lat", _) => Some(json("/latency_ns/mean")? / 1e3),
            Ours(..) => Some(f64::from(size) * 1e6 / json("/bytes_per_sec")?),
            // The overall message rate, which has more digits than the overall latency.
            Ucx(..) => column(7).map(|rate: f64| 1e6 / rate),
            Socket(..) => column(0),
        }
    }
}

impl Contest {
    fn figure(&self, microseconds: f64) -> f64 {
        match self.unit {
            Unit::Latency => microseconds,
            Unit::Messages => 1.0 / microseconds,
            Unit::Bytes => f64::from(self.size) / microseconds / 1e3,
        }
    }
}

impl Unit {
    fn name(self) -> &'static str {
        match self {
            Self::Latency => "µs",
            Self::Messages => "M/s",
            Self::Bytes => "GB/s",
        }
    }
}
