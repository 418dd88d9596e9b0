//! The test suites that run directly on this machine.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, ensure};
use immring_guest::{Guest, tool};
use serde_json::Value;

use super::catalog::Place;
use super::libtest::{self, Launch};
use super::{Session, Tally};
use crate::devices::RdmaDevice;
use crate::{cargo, model, process};

pub(super) fn run(session: &mut Session, place: Place, launch: &Launch) -> Result<Tally> {
    libtest::run(&session.catalog()?, place, launch, session.args.timeout())
}

pub(super) fn unit(session: &mut Session) -> Result<Tally> {
    let mut tally = run(session, Place::Host, &Launch::default())?;
    for program in session.catalog()?.programs {
        tally.failures.extend(program.tests_at(Place::Nowhere).iter().map(|test| {
            format!("{}: {test} is ignored, but no module says where it runs", program.label)
        }));
    }
    Ok(tally)
}

pub(super) fn doctests(session: &mut Session) -> Result<Tally> {
    let args = session.args;
    if !has_library(&args.package)? {
        return Ok(Tally::default());
    }
    let mut cargo = args.cargo("test");
    cargo.args(["--all-features", "--doc", "--no-fail-fast", "--quiet"]).args(&args.filter);
    let finished = process::watch(cargo.args(["--", "--color=never"]), args.timeout())?;
    let mut tally = Tally::default();
    for summary in libtest::summaries(&finished.stdout) {
        tally.passed += summary.passed;
        tally.failures.extend(vec!["a doc test failed".into(); summary.failed]);
        tally.failures.extend(vec!["a doc test is ignored: use `no_run`".into(); summary.ignored]);
    }
    let status = finished.status.context("timed out")?;
    ensure!(status.success() || !tally.failures.is_empty(), "`cargo test --doc` failed");
    Ok(tally)
}

/// Cargo refuses `--doc` unless a chosen package has a library.
fn has_library(chosen: &[String]) -> Result<bool> {
    let json = tool::read(cargo::command("metadata").args(["--no-deps", "--format-version=1"]))?;
    let metadata: Value = serde_json::from_str(&json)?;
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    Ok(list(&metadata["packages"])
        .iter()
        .filter(|package| chosen.is_empty() || chosen.iter().any(|name| package["name"] == **name))
        .flat_map(|package| list(&package["targets"]))
        .any(|target| target["doctest"] == true))
}

pub(super) fn device(session: &mut Session) -> Result<Tally> {
    let name = session.args.device.as_deref().context("no device is named")?;
    let environment = device_environment(name, RdmaDevice::named(name)?.address()?);
    environment.iter().for_each(|(variable, value)| println!("{variable}={value}"));
    run(session, Place::RdmaDevice, &Launch { environment, ..Launch::default() })
}

pub(super) fn transport(session: &mut Session, name: &str) -> Result<Tally> {
    let environment = vec![
        (crate::TRANSPORT, name.into()),
        ("IMMRING_TEST_ADDR", Ipv4Addr::LOCALHOST.to_string()),
    ];
    run(session, Place::AnyDevice, &Launch { environment, ..Launch::default() })
}

pub(super) fn model(session: &mut Session) -> Result<Tally> {
    let catalog = session.catalog()?;
    let mut total = Tally::default();
    if catalog.programs_at(Place::OnModel) + catalog.programs_at(Place::RdmaDevice) == 0 {
        return Ok(total);
    }
    let launcher = model::build()?;
    let mut runs = vec![(Place::OnModel, "ib"), (Place::RdmaDevice, "ib")];
    runs.extend(session.args.deep.then_some((Place::RdmaDevice, "roce")));
    for (place, port) in runs {
        let wrapper = vec![launcher.clone().into(), "--port".into(), port.into(), "--".into()];
        let environment = device_environment(model::DEVICE, None);
        total.add(run(session, place, &Launch { wrapper, environment })?);
    }
    Ok(total)
}

pub(super) fn two_hosts(session: &mut Session) -> Result<Tally> {
    let options = session.args.setup.guest();
    if session.catalog()?.programs_at(Place::TwoHosts) > 0 {
        Guest::prepare(options)?;
    }
    let environment = vec![("IMMRING_KVM", u8::from(options.kvm).to_string())];
    run(session, Place::TwoHosts, &Launch { environment, ..Launch::default() })
}

/// Without an IP address rdma_cm cannot find the device, so the ends meet over TCP.
fn device_environment(name: &str, address: Option<IpAddr>) -> Vec<(&'static str, String)> {
    let bootstrap = if address.is_some() { "cm" } else { "tcp" };
    let address = address.unwrap_or(Ipv4Addr::LOCALHOST.into());
    vec![
        ("IMMRING_TEST_DEVICE", name.into()),
        ("IMMRING_TEST_ADDR", address.to_string()),
        ("IMMRING_TEST_BOOTSTRAP", bootstrap.into()),
    ]
}
