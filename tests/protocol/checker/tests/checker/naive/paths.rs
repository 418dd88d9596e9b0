//! The fast path against the general one: from the same state, each call must leave the same state,
//! memory, requests and counters, and return the same.

use super::{FAST_PATH, VARIANT, assert_patched, explorer};
use crate::config::Bulk::{Atomic, Pages, Read, Write};
use crate::config::Form::{Imm, Marker, Send, Trailer};
use crate::config::{Config, QUIET, Role, iwarp, latest, roce};
use crate::flaw::Flaw;
use crate::search::{self, Counterexample, Explored};

const STEPS: usize = 1500;
const SIZES: &[u32] = &[16, 24, 40, 128, 384];
const CHATTY: Role =
    Role { receives: 12, send_depth: Some(8), sends: SIZES, commits: &[16, 40], holds: 2, ..QUIET };
const BUSY: Role =
    Role { transfers: &[Write, Read, Pages], fragments: 5, cancels: true, probes: true, ..CHATTY };
const TIGHT: Role = Role { receives: 3, send_depth: None, transfers: &[Atomic], ..CHATTY };
const STEADY: Role = Role { sends: &[16, 24, 128], commits: &[], ..CHATTY };
const READER: Role = Role { receives: 12, ..QUIET };

/// Small records go inline, and the others do not.
const fn roomy(config: Config) -> Config {
    Config { max_inline: 24, ..config.with_ring(512) }
}

const POLLED: Config = roomy(roce(Trailer, [STEADY, READER]));
const CONFIGS: [Config; 12] = [
    roomy(roce(Imm, [CHATTY; 2])),
    roomy(roce(Imm, [Role { sends: &[16, 24], ..CHATTY }, READER])),
    roomy(roce(Imm, [BUSY; 2])),
    roomy(roce(Imm, [Role { fragments: 1, transfers: &[Write, Read, Atomic], ..BUSY }, READER])),
    roomy(roce(Imm, [TIGHT; 2])),
    roomy(roce(Imm, [BUSY, CHATTY])).closing(),
    roomy(roce(Imm, latest(&[64]))).sleeping(),
    roomy(iwarp(Send, [BUSY, CHATTY])),
    roomy(roce(Marker, [Role { commits: &[128], ..BUSY }, READER])),
    roomy(roce(Trailer, [BUSY, CHATTY])),
    roomy(roce(Marker, [STEADY, READER])),
    POLLED,
];

fn compare(config: &Config, seed: u64) -> Result<Explored, Counterexample> {
    assert_patched("general_path_only");
    let switch = |on| FAST_PATH.set(on);
    explorer::run(config, Some(switch), |ends| search::walk(config, ends, (seed, STEPS)))
}

#[test]
fn the_fast_path_changes_no_state_and_no_wire_byte() {
    for (config, seed) in CONFIGS.iter().flat_map(|config| (0..2).map(move |seed| (config, seed))) {
        let walked = compare(config, seed)
            .unwrap_or_else(|found| panic!("{found}\nwith seed {seed} in {config:?}"));
        assert_eq!(walked.went_fast, config.form == Imm, "{config:?}");
    }
}

#[test]
fn a_fault_in_the_fast_path_makes_the_paths_differ() {
    for (fault, config) in [
        ("fast_send_ignores_room", &CONFIGS[0]),
        ("fast_send_keeps_its_credit", &CONFIGS[0]),
        ("fast_receive_posts_no_receive", &CONFIGS[0]),
        ("fast_poll_posts_nothing", &CONFIGS[0]),
        ("general_send_leaves_padding", &CONFIGS[0]),
        ("fast_polled_send_ignores_room", &POLLED),
        ("fast_polled_receive_returns_nothing", &POLLED),
    ] {
        assert_patched(fault);
        VARIANT.set(fault);
        let found = compare(config, 0).err().map(|counterexample| counterexample.flaw);
        assert_eq!(found, Some(Flaw::PathsDiffer), "{fault}");
    }
}
