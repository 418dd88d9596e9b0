//! Counting what the process and the kernel hold. It needs a machine on which nothing else runs.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Instant;
use std::{fs, thread};

use crate::allocation::heap_bytes;
use crate::support::{MOMENT, PATIENCE};

/// Room for the census itself, and for tables that keep their size.
const HEAP_SLACK: usize = 32 << 10;

/// Runs `work`, and checks that it leaves no descriptor, memory, mapping or kernel object.
#[track_caller]
pub(crate) fn assert_leaves_nothing(work: impl FnOnce()) {
    let mut before = census();
    *before.get_mut("heap bytes").unwrap() += HEAP_SLACK;
    work();
    // The kernel lets go of some objects a little later.
    let start = Instant::now();
    loop {
        let after = census();
        if after.iter().all(|(what, count)| *count <= before[what]) {
            return;
        }
        assert!(start.elapsed() < PATIENCE, "before: {before:?}\nafter: {after:?}");
        thread::sleep(MOMENT);
    }
}

pub(crate) fn pinned_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| kibibytes(line, "VmPin:")).unwrap() << 10
}

fn census() -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::from([
        ("heap bytes".into(), heap_bytes()),
        ("descriptors".into(), fs::read_dir("/proc/self/fd").unwrap().count()),
        ("pinned bytes".into(), pinned_bytes()),
        ("mapped KiB".into(), device_mappings()),
    ]);
    let output = Command::new("rdma").args(["resource", "show"]).output().unwrap();
    let listing = String::from_utf8(output.stdout).unwrap();
    assert!(listing.contains(" qp "), "{listing}");
    for line in listing.lines() {
        // 0: rxe0: pd 1 cq 1 qp 1 ...
        let words: Vec<_> = line.split_whitespace().collect();
        for [object, count] in words[2..].as_chunks().0 {
            counts.insert(format!("{} {object}", words[1]), count.parse().unwrap());
        }
    }
    counts
}

/// Rings, buffers and the devices' queues are the mappings that a fork does not copy.
fn device_mappings() -> usize {
    let (mut size, mut total) = (0, 0);
    for line in fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        size = kibibytes(line, "Size:").unwrap_or(size);
        if line.starts_with("VmFlags:") && (line.contains(" wf") || line.contains(" dc")) {
            total += size;
        }
    }
    total
}

fn kibibytes(line: &str, label: &str) -> Option<usize> {
    line.strip_prefix(label)?.split_whitespace().next()?.parse().ok()
}
