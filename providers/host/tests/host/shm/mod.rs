//! What is particular to the shared-memory transport.

mod addresses;
mod bad_peers;
mod costs;
mod processes;

use std::fs;
use std::ops::Range;

use immring::{Channel, Config, Listener, Transport};

use crate::rig::join;
use crate::support::PATIENCE;

fn config() -> Config {
    Config::new().transport(Transport::SHM).connect_timeout(PATIENCE)
}

fn listen(config: &Config) -> Listener {
    Listener::bind("127.0.0.1:0", config).unwrap()
}

fn pair(config: &Config) -> (Channel, Channel) {
    join(&listen(config), config)
}

/// Where this process has channels' memory mapped.
fn shared_mappings() -> Vec<Range<usize>> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let range = |line: &str| {
        let mut ends = line.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16).unwrap());
        ends.next().unwrap()..ends.next().unwrap()
    };
    maps.lines().filter(|line| line.contains("memfd:immring")).map(range).collect()
}
