//! The configurations in which the shipped core is explored, each to completion.

#[path = "explorer/mod.rs"]
mod explorer;

use immring_core as subject;

use crate::config::Bulk::{self, Atomic, Pages, Read, Write};
use crate::config::Form::{Imm, Marker, Send, Trailer};
use crate::config::{Config, QUIET, Role, committer, iwarp, latest, roce, sender};

fn check(name: &str, config: &Config) {
    let explored = explorer::explore(config).unwrap_or_else(|found| panic!("\n{found}"));
    println!("{name}: {} states", explored.states);
    assert_eq!(explored.closed, config.closes);
    assert_eq!(explored.went_fast, config.form == Imm);
}

macro_rules! configurations {
    (#[$attribute:meta] $($name:ident: $config:expr,)*) => {$(
        #[test]
        #[$attribute]
        fn $name() {
            check(stringify!($name), &$config);
        }
    )*};
}

const SIZES: &[u32] = &[64, 128, 192];
/// In a ring of 512 bytes and `send` mode, the first rides in a SEND and the others do not.
const LARGE_SIZES: &[u32] = &[128, 256, 384];
const PROBING: Role = Role { probes: true, ..QUIET };
const HOLDING: Role = Role { holds: 3, ..QUIET };
/// Transfers long enough to be signalled midway, beside ordinary messages.
const LONG: Role = Role { fragments: 5, sends: &[64], ..transferring(&[Write, Read]) };
const CANCELLING: Role = Role { cancels: true, ..transferring(&[Write, Read]) };
const PAGED: Role = Role { fragments: 6, sends: &[64], ..transferring(&[Pages]) };

const fn at_most(messages: u32, role: Role) -> Role {
    Role { budget: Some(messages), ..role }
}

const fn with_queues(receives: u32, send_depth: u32, role: Role) -> Role {
    Role { receives, send_depth: Some(send_depth), ..role }
}

const fn transferring(transfers: &'static [Bulk]) -> Role {
    Role { transfers, ..QUIET }
}

mod quick {
    use super::*;

    configurations! {
        #[cfg(test)]
        imm: roce(Imm, [sender(SIZES), QUIET]),
        imm_sleeping: roce(Imm, [sender(&[192]), QUIET]).closing().sleeping(),
        imm_both_ways: roce(Imm, [sender(&[128]); 2]),
        imm_held: roce(Imm, [at_most(4, committer(&[64, 128])), HOLDING]).sleeping(),
        imm_probes: roce(Imm, [at_most(2, Role { sends: &[128], ..PROBING }), PROBING]).closing(),
        send_roce: Config { max_inline: 0, ..roce(Send, [sender(&[256]), QUIET]).with_ring(512) },
        send_iwarp: iwarp(Send, [sender(&[128, 384]), QUIET]).with_ring(512),
        send_iwarp_closing: iwarp(Send, [at_most(2, committer(&[128])), QUIET]).closing(),
        marker: Config { weak_memory: true, ..roce(Marker, [at_most(3, committer(&[128])), QUIET]).closing() },
        trailer: roce(Trailer, [sender(&[192]), QUIET]).closing(),
        latest_imm: roce(Imm, latest(&[128])).closing().sleeping(),
        latest_send: iwarp(Send, latest(&[128])).closing().sleeping(),
        latest_trailer: roce(Trailer, latest(&[128])).closing(),
        transfers_roce: roce(Imm, [with_queues(3, 3, at_most(2, transferring(&[Write, Read, Atomic]))), QUIET]).sleeping(),
        transfers_iwarp: iwarp(Send, [at_most(1, transferring(&[Write, Read])), QUIET]).closing().sleeping(),
        single_requests: roce(Imm, [with_queues(3, 4, at_most(3, Role { fragments: 1, ..transferring(&[Write, Read]) })), QUIET]),
        pages: roce(Imm, [with_queues(3, 8, at_most(2, PAGED)), QUIET]).sleeping(),
        cancelling: roce(Imm, [at_most(2, CANCELLING), QUIET]).sleeping(),
    }
}

mod deep {
    use super::*;

    configurations! {
        #[ignore = "takes minutes: run `cargo xtask test --deep`"]
        imm_closing: roce(Imm, [sender(SIZES), QUIET]).closing(),
        imm_both_ways_closing: roce(Imm, [sender(&[128]); 2]).closing(),
        imm_both_ways_sleeping: roce(Imm, [sender(&[128]); 2]).sleeping(),
        imm_held: roce(Imm, [committer(SIZES), HOLDING]).sleeping(),
        imm_unequal: roce(Imm, [with_queues(4, 4, sender(&[128])), sender(&[128])]),
        imm_six_receives: roce(Imm, [with_queues(6, 2, sender(SIZES)), with_queues(6, 2, QUIET)]),
        imm_small: roce(Imm, [sender(&[32]), QUIET]),
        imm_probes: roce(Imm, [Role { sends: &[128], ..PROBING }, PROBING]).closing(),
        send_roce: Config { max_inline: 0, ring: 512, ..roce(Send, [sender(LARGE_SIZES), QUIET]) },
        send_both_ways: iwarp(Send, [sender(&[256]); 2]).with_ring(512),
        send_batches: iwarp(Send, [committer(SIZES), QUIET]).sleeping(),
        send_closing: iwarp(Send, [sender(&[256]), QUIET]).with_ring(512).closing().sleeping(),
        send_probes: iwarp(Send, [with_queues(3, 4, Role { sends: &[128], ..PROBING }), PROBING]),
        marker: Config { weak_memory: true, ..roce(Marker, [committer(&[128]), QUIET]) },
        marker_both_ways: iwarp(Marker, [at_most(1, sender(&[192])); 2]).closing(),
        trailer_held: roce(Trailer, [committer(&[64, 128]), HOLDING]),
        trailer_both_ways: roce(Trailer, [sender(&[128]); 2]),
        latest_imm: roce(Imm, latest(&[64])).closing().sleeping(),
        latest_marker: roce(Marker, latest(&[128])),
        transfers_roce: roce(Imm, [with_queues(3, 3, transferring(&[Write, Read, Atomic])), QUIET]),
        transfers_iwarp: iwarp(Send, [with_queues(3, 4, at_most(2, LONG)), QUIET]).sleeping(),
        transfers_marker: roce(Marker, [at_most(2, transferring(&[Write, Read])), QUIET]).closing(),
        transfers_trailer: roce(Trailer, [with_queues(3, 4, at_most(2, transferring(&[Write, Read]))), QUIET]),
        cancelling: roce(Imm, [at_most(2, CANCELLING), QUIET]).closing().sleeping(),
        narrow_window: iwarp(Send, [with_queues(3, 8, at_most(2, Role { narrow_window: true, ..PAGED })), QUIET]).sleeping(),
    }
}
