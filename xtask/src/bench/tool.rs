//! Runs `immring perf`, perftest and rstream in the guest, and reads their results.

use std::cell::Cell;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use immring_guest::tool::show;
use immring_guest::{Device, Guest};
use serde_json::Value;

pub(super) const PACKAGES: &[&str] = &["perftest", "rdmacm-utils"];
const PATIENCE: Duration = Duration::from_secs(60);
/// The peers' servers do not say when they listen, so a refused client tries a longer wait.
const HEAD_STARTS_MS: [u64; 3] = [200, 1000, 5000];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Statistic {
    /// Thousands of messages a second.
    Rate,
    /// Half a round trip, in microseconds.
    Median,
    Mean,
}

impl Statistic {
    pub(super) fn unit(self) -> &'static str {
        if self == Self::Rate { "k/s" } else { "µs" }
    }
}

pub(super) struct Bench<'a> {
    guest: &'a Guest,
    immring: &'a Path,
    pub(super) rounds: usize,
    port: Cell<u16>,
}

/// What a client printed.
struct Outcome<'a> {
    program: &'a str,
    stdout: String,
}

/// The program of a command line.
pub(super) fn program(line: &str) -> &str {
    line.split(' ').next().unwrap_or(line)
}

impl<'a> Bench<'a> {
    pub(super) fn new(guest: &'a Guest, immring: &'a Path, rounds: usize) -> Self {
        Self { guest, immring, rounds, port: Cell::new(20_000) }
    }

    /// Runs a command line, without its addresses, as server and as client.
    pub(super) fn measure(&self, device: Device, line: &str, statistic: Statistic) -> Result<f64> {
        // Left to the scheduler, the two ends share a CPU in some runs, which doubles their median.
        let is_pinned = statistic == Statistic::Median;
        let [first, longer @ ..] = HEAD_STARTS_MS;
        let mut result = self.attempt(device, line, is_pinned, first);
        for head_start in longer {
            if result.is_err() && program(line) != "immring" {
                result = self.attempt(device, line, is_pinned, head_start);
            }
        }
        Outcome { program: program(line), stdout: result? }.get(statistic)
    }

    fn attempt(
        &self,
        device: Device,
        line: &str,
        is_pinned: bool,
        head_start_ms: u64,
    ) -> Result<String> {
        let (ip, port) = (self.guest.ipv4(device), self.port.replace(self.port.get() + 1));
        let (name, ours) = (program(line), program(line) == "immring");
        let common = format!("-d {} -R -F -p {port}", device.name);
        let [listening, dialling] = match name {
            "immring" => [format!("--listen {ip}:{port}"), format!("--json {ip}:{port}")],
            "rstream" => [format!("-p {port} -b {ip}"), format!("-p {port} -s {ip}")],
            _ => [format!("{common} --source_ip {ip}"), format!("{common} {ip}")],
        };
        let [server, client] = [(listening, "0"), (dialling, "1")].map(|(addresses, cpu)| {
            let mut command = Command::new("taskset");
            command.args(["--cpu-list", if is_pinned { cpu } else { "0,1" }]);
            command.arg(if ours { self.immring } else { Path::new(name) });
            command.args(line.split_whitespace().skip(1)).args(addresses.split(' '));
            command
        });
        let serving = self.guest.spawn(&server)?;
        if ours {
            serving.wait_for("listening on", PATIENCE)?;
        } else {
            thread::sleep(Duration::from_millis(head_start_ms));
        }
        let output = self.guest.spawn(&client)?.wait(PATIENCE)?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{}` failed: {stderr}", show(&client));
        // The next run must have both CPUs. Dropping a peer's server ends it.
        ensure!(!ours || serving.wait(PATIENCE)?.status.success(), "`{}` failed", show(&server));
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

impl Outcome<'_> {
    fn get(&self, statistic: Statistic) -> Result<f64> {
        let value = self.read(statistic).filter(|value| value.is_finite() && *value > 0.0);
        value.with_context(|| format!("{} gave no result:\n{}", self.program, self.stdout))
    }

    fn read(&self, statistic: Statistic) -> Option<f64> {
        let json = |path| serde_json::from_str::<Value>(&self.stdout).ok()?.pointer(path)?.as_f64();
        let column = |heading, index| -> Option<f64> {
            let mut lines = self.stdout.lines().skip_while(|line| !line.contains(heading));
            lines.nth(1)?.split_whitespace().nth(index)?.parse().ok()
        };
        Some(match (self.program, statistic) {
            ("immring", Statistic::Rate) => json("/msgs_per_sec")? / 1e3,
            ("immring", Statistic::Median) => json("/latency_ns/p50")? / 1e3,
            ("immring", Statistic::Mean) => json("/latency_ns/mean")? / 1e3,
            ("rstream", Statistic::Rate) => 1e3 / column("usec/xfer", 7)?,
            ("rstream", Statistic::Mean) => column("usec/xfer", 7)?,
            ("rstream", Statistic::Median) => return None,
            (_, Statistic::Rate) => column("MsgRate[Mpps]", 4)? * 1e3,
            (_, Statistic::Median) => column("t_typical[usec]", 4)?,
            (_, Statistic::Mean) => column("t_avg[usec]", 5)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_peer_is_read_in_our_units() {
        let read = |program, stdout: &str, statistic| {
            Outcome { program, stdout: stdout.into() }.get(statistic).ok()
        };
        let rstream = "name bytes xfers iters total time Gb/sec usec/xfer\n\
                       custom 64 1k 1 125k 0.16s 0.01 80.00\n";
        assert_eq!(read("rstream", rstream, Statistic::Rate), Some(12.5));
        assert_eq!(read("rstream", rstream, Statistic::Mean), Some(80.0));
        let bw = "#bytes #iterations BW peak[MB/sec] BW average[MB/sec] MsgRate[Mpps]\n\
                  64 1024 0.00 0.49 \t 0.008000\n";
        assert_eq!(read("ib_send_bw", bw, Statistic::Rate), Some(8.0));
        assert_eq!(read("ib_send_bw", bw, Statistic::Median), None);
        let lat = "#bytes #iterations t_min[usec] t_max[usec] t_typical[usec] t_avg[usec]\n\
                   64 200 62.77 7102.65 277.74 \t 995.52\n";
        assert_eq!(read("ib_send_lat", lat, Statistic::Median), Some(277.74));
    }
}
