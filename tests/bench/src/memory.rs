//! The memory of a channel with the default settings, as the kernel counts it.

use std::net::IpAddr;
use std::{fs, thread};

use anyhow::{Context, Result};
use immring::Config;

use crate::connect::connect;

/// Prints, for one end: the ring size, [`Config::locked_bytes`], the bytes that the kernel has
/// pinned, and those of the device's queues.
pub(crate) fn report(ip: IpAddr) -> Result<()> {
    let config = Config::new();
    let ends = connect(ip, &config, thread::yield_now)?;
    let (ring, promised) = (ends.0.ring_size(), config.locked_bytes()?);
    println!("{ring} {promised} {} {}", pinned()? / 2, queues()? / 2);
    Ok(())
}

fn pinned() -> Result<usize> {
    let status = fs::read_to_string("/proc/self/status")?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmPin:")).context("no VmPin")?;
    Ok(field.trim_end_matches("kB").trim().parse::<usize>()? * 1024)
}

/// rxe and siw allocate the queues, and the process maps them from the device.
fn queues() -> Result<usize> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let len = |line: &str| {
        let mut bounds = line.split(['-', ' ']).map(|bound| usize::from_str_radix(bound, 16).ok());
        let start = bounds.next()??;
        Some(bounds.next()?? - start)
    };
    let ours = maps.lines().filter(|line| line.contains("/dev/infiniband/uverbs"));
    ours.map(len).sum::<Option<usize>>().context("cannot read the memory map")
}
