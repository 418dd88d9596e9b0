//! `immring doctor --test`: trying what we assume of a device. The field names are those of `--json`.

mod machine;
mod memory;
mod messages;
mod site;

use std::io::{self, Write};
use std::net::{SocketAddr, UdpSocket};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use immring::{Bootstrap, Config, Notify, Provider, Transport};
use immring_verbs::Options;
use serde::Serialize;

use self::machine::Machine;
use self::site::{DoesNotApply, Site};

type Check = fn(&Site) -> Result<()>;

/// A name, what is assumed, and how to try it.
const ASSUMPTIONS: [(&str, &str, Check); 20] = [
    ("cm", "rdma_cm connects two ends", |site| site.connect_by(Bootstrap::Cm).map(drop)),
    ("tcp", "An exchange over TCP connects them", |site| site.connect_by(Bootstrap::Tcp).map(drop)),
    ("send", "A SEND arrives after the WRITE before it", |site| messages::flow(site, Notify::Send)),
    ("imm", "An immediate arrives after its data", |site| messages::flow(site, Notify::Imm)),
    ("byte-order", "Both providers read an immediate alike", messages::byte_order),
    ("poll", "Polled messages are whole, and in order", |site| messages::flow(site, Notify::Poll)),
    ("inline", "Inline data needs no key", messages::inline),
    ("wake-up", "An armed queue wakes a sleeper", messages::wake_up),
    ("hub", "Queue pairs can share a completion queue", messages::hub),
    ("probe", "An idle peer's device answers probes", messages::probe),
    ("disconnect", "A dropped channel is noticed at once", messages::disconnect),
    ("latest", "A latest value is never torn", messages::latest),
    ("write", "A WRITE lands whole, and nowhere else", memory::write),
    ("read", "A READ fetches every byte", memory::read),
    ("pages", "Unaligned heap pages move each way", memory::pages),
    ("fence", "A message waits for the READ before it", memory::fence),
    ("atomics", "Atomics use the CPU's byte order", memory::atomics),
    ("rights", "A key opens only what was granted", memory::rights),
    ("revoke", "A revoked token opens nothing", |site| memory::stale_token(site, 0)),
    ("re-grant", "Nor does it open a later grant", |site| memory::stale_token(site, 4)),
];

#[derive(Serialize)]
struct Report {
    passed: bool,
    #[serde(flatten)]
    machine: Machine,
    assumptions: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    name: &'static str,
    assumption: &'static str,
    results: Vec<Cell>,
}

#[derive(Serialize)]
struct Cell {
    provider: &'static str,
    outcome: &'static str,
    reason: Option<String>,
}

const FAILED: &str = "FAILED";

pub(super) fn run(
    address: &str,
    device: Option<&str>,
    timeout: Duration,
    json: bool,
) -> Result<()> {
    let address = own_address(address)?;
    // Only its own row relies on immediates or inline data, so that a fault there spoils no other.
    let config = Config::new().transport(Transport::RDMA).notify(Notify::Send).max_inline(0);
    let config = device.into_iter().fold(config, Config::device);
    let mut site = Site::new(address, config, timeout);
    let found = find_device(&mut site);
    let mut options = Options::default();
    options.device = found.as_deref().ok().or(device).map(Into::into);
    let machine = Machine::describe(address, options.device_for(address.ip()).ok().as_deref());
    // Each line is out before the next check begins, in case a driver crashes in that.
    let print = |text: String| if json { Ok(()) } else { io::stdout().write_all(text.as_bytes()) };
    print(machine.to_string())?;

    let mut report = Report { passed: false, machine, assumptions: Vec::new() };
    let verdict = found.and_then(|device| {
        let mut providers = vec![(Provider::AUTO.name_for(&device)?, Provider::AUTO)];
        providers.push((Provider::VERBS.name_for(&device)?, Provider::VERBS));
        providers.dedup_by_key(|(name, _)| *name);
        let names = providers.iter().map(|(name, _)| *name);
        print(format!("\n{}", line("", "Assumption", names)))?;
        for (name, assumption, check) in ASSUMPTIONS {
            let cell = |&(name, provider)| Cell::of(name, watch(&site.with(provider), check));
            let row = Row { name, assumption, results: providers.iter().map(cell).collect() };
            print(row.to_text())?;
            report.assumptions.push(row);
        }
        let has_failed = |row: &&Row| row.results.iter().any(|cell| cell.outcome == FAILED);
        let failed: Vec<_> =
            report.assumptions.iter().filter(has_failed).map(|it| it.name).collect();
        ensure!(failed.is_empty(), "these assumptions failed on {device}: {}", failed.join(", "));
        Ok(())
    });
    report.passed = verdict.is_ok();
    if json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&report)?)?;
    }
    verdict
}

/// Makes sure that nothing is sent to another host. Every check takes a free port.
fn own_address(text: &str) -> Result<SocketAddr> {
    let mut addresses = immring::resolve(text, Some(0))?;
    addresses.iter_mut().for_each(|address| address.set_port(0));
    let is_own = |address: &SocketAddr| {
        !address.ip().is_unspecified()
            && !address.ip().is_multicast()
            && UdpSocket::bind(address).is_ok()
    };
    addresses.into_iter().find(is_own).with_context(|| {
        format!("{text} is not one address of this machine: `immring doctor` lists the devices'")
    })
}

/// Has the library choose the device, and keeps the site to that and to a bootstrap that works.
fn find_device(site: &mut Site) -> Result<String> {
    let mut reasons = Vec::new();
    for (name, bootstrap) in [("cm", Bootstrap::Cm), ("tcp", Bootstrap::Tcp)] {
        for provider in [Provider::AUTO, Provider::VERBS] {
            match watch(&site.with(provider), move |site| site.connect_by(bootstrap)) {
                Ok(device) => {
                    site.config = site.config.clone().bootstrap(bootstrap).device(&device);
                    return Ok(device);
                }
                Err(error) => reasons.push(format!("{name}: {error:#}")),
            }
        }
    }
    reasons.dedup();
    Err(anyhow!("no bootstrap connects two ends on that address\n  {}", reasons.join("\n  ")))
}

/// Leaves a check behind if it gets stuck.
fn watch<T: Send + 'static>(
    site: &Site,
    check: impl FnOnce(&Site) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (limit, site) = (site.timeout + messages::IDLE, site.clone());
    let (report, outcome) = mpsc::channel();
    thread::Builder::new()
        .spawn(move || report.send(check(&site)))
        .context("cannot start a thread")?;
    outcome.recv_timeout(limit).map_err(|error| match error {
        RecvTimeoutError::Timeout => anyhow!("it got stuck, and was given up after {limit:?}"),
        RecvTimeoutError::Disconnected => anyhow!("it panicked"),
    })?
}

impl Cell {
    fn of(provider: &'static str, result: Result<()>) -> Self {
        let outcome = match &result {
            Ok(()) => "held",
            Err(error) if error.is::<DoesNotApply>() => "n/a",
            Err(_) => FAILED,
        };
        Self { provider, outcome, reason: result.err().map(|error| format!("{error:#}")) }
    }
}

impl Row {
    fn to_text(&self) -> String {
        let mut text = line(self.name, self.assumption, self.results.iter().map(|it| it.outcome));
        for alike in self.results.chunk_by(|a, b| a.reason == b.reason) {
            if let Some(reason) = &alike[0].reason {
                let providers: Vec<_> = alike.iter().map(|cell| cell.provider).collect();
                text += &format!("{:14}{}: {reason}\n", "", providers.join(", "));
            }
        }
        text
    }
}

fn line<'a>(name: &str, assumption: &str, cells: impl Iterator<Item = &'a str>) -> String {
    let cells: String = cells.map(|cell| format!("{cell:8}")).collect();
    format!("{name:12}{assumption:44}{}\n", cells.trim_end())
}
