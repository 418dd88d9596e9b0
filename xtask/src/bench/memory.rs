//! What one end of a channel takes with the default settings.

use std::path::Path;

use anyhow::{Result, bail};
use immring_guest::{Guest, RXE, SIW};

use super::report::{Row, Table, Target};

pub(super) fn table(guest: &Guest, driver: &Path) -> Result<Table> {
    let mut rows = Vec::new();
    for device in [RXE, SIW] {
        let line = guest.sh(&format!("'{}' memory {}", driver.display(), guest.ipv4(device)))?;
        let kib = line.split_whitespace().map(|bytes| Ok(bytes.parse::<f64>()? / 1024.0));
        let [ring, promised, pinned, queues] = kib.collect::<Result<Vec<_>>>()?[..] else {
            bail!("`{line}` is not four sizes");
        };
        let (exact, bounded) = (Target::Within(0.0), Target::AtMost(3.0));
        let work = format!("Pinned on {}", device.name);
        rows.push(Row::once(&work, pinned, "Config::locked_bytes", promised, "KiB", exact));
        let work = format!("With the queues of {}", device.name);
        rows.push(Row::once(&work, pinned + queues, "the ring", ring, "KiB", bounded));
    }
    Ok(Table { title: "Memory per channel".into(), against: "Against", charted: false, rows })
}
