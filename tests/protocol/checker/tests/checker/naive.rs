//! Mistakes made on purpose, in a copy of core that the build script patches. Each must be
//! caught, for the right reason, in a configuration that the unchanged rules pass.

#[allow(clippy::duplicate_mod, reason = "it is compiled once for each subject")]
#[path = "explorer/mod.rs"]
mod explorer;
mod paths;

#[allow(warnings, unexpected_cfgs, clippy::all, clippy::restriction, reason = "generated")]
mod subject {
    include!(concat!(env!("OUT_DIR"), "/lib.rs"));
}

use std::cell::Cell;

use crate::config::Form::{Imm, Marker, Send, Trailer};
use crate::config::{Bulk, Config, QUIET, Role, committer, iwarp, latest, roce, sender};
use crate::flaw::Flaw;

/// Each variant with a patch that found no place.
const STALE: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/stale_patches.rs"));

thread_local! {
    static VARIANT: Cell<&'static str> = const { Cell::new("") };
    static FAST_PATH: Cell<bool> = const { Cell::new(true) };
}

/// The switch that patches consult.
fn is_one_of(variants: &[&str]) -> bool {
    variants.contains(&VARIANT.get()) || (!FAST_PATH.get() && variants == ["general_path_only"])
}

fn assert_patched(variant: &str) {
    if let Some((_, place)) = STALE.iter().find(|stale| stale.0 == variant) {
        panic!("there is not exactly one {place}: update tests/protocol/checker/build/patches.rs");
    }
}

fn assert_caught(variant: &'static str, config: &Config, expected: Flaw) {
    assert_patched(variant);
    VARIANT.set(variant);
    let Err(counterexample) = explorer::explore(config) else { panic!("it was not caught") };
    println!("{counterexample}");
    assert_eq!(counterexample.flaw, expected);

    VARIANT.set("");
    let ends = config.ends.map(|end| Role { receives: end.receives.max(3), ..end });
    if let Err(innocent) = explorer::explore(&Config { reorders_writes: false, ends, ..*config }) {
        panic!("the configuration fails without the mistake too: {innocent}");
    }
}

macro_rules! variants {
    ($($name:ident: $config:expr => $flaw:ident,)*) => {$(
        #[test]
        fn $name() {
            assert_caught(stringify!($name), &$config, Flaw::$flaw);
        }
    )*};
}

const FEW: Role = Role { budget: Some(3), ..sender(&[64]) };
const TWO: Role = Role { budget: Some(2), ..FEW };
const ONE_WAY: [Role; 2] = [sender(&[64]), QUIET];

const fn transferring(transfers: &'static [Bulk]) -> [Role; 2] {
    [Role { transfers, send_depth: Some(4), budget: Some(1), ..QUIET }, QUIET]
}

variants! {
    no_reserve_no_piggyback: roce(Imm, [Role { send_depth: Some(3), ..TWO }; 2]) => Deadlock,
    no_reserve_hello_uncharged: roce(Imm, [QUIET, FEW]) => ReceiverNotReady,
    control_uncharged: roce(Imm, [TWO; 2]) => ReceiverNotReady,
    return_every_credit: roce(Imm, [QUIET; 2]) => EndlessTraffic,
    repost_on_release: roce(Imm, [FEW; 2]).sleeping() => Deadlock,
    two_receives: roce(Imm, [Role { receives: 2, ..TWO }; 2]) => Deadlock,
    signal_once_per_queue: iwarp(Send, [Role { send_depth: Some(4), ..sender(&[64]) }, QUIET]) => Deadlock,
    no_flush: roce(Imm, [sender(&[64, 192]), QUIET]) => Deadlock,
    destroy_after_both_fins: iwarp(Send, [QUIET; 2]).closing() => Stranded,
    fin_ack_unconfirmed: iwarp(Send, [QUIET; 2]).closing() => Stranded,
    marker_in_uncleared_ring: roce(Trailer, ONE_WAY) => WrongMessage,
    trailer_on_any_device: roce(Marker, [FEW, QUIET]) => WrongMessage,
    marker_reordered: Config { reorders_writes: true, ..roce(Marker, [FEW, QUIET]) } => ProtocolError,
    no_acquire: Config { weak_memory: true, ..roce(Marker, [FEW, QUIET]) } => ProtocolError,
    free_a_borrowed_slot: roce(Imm, [committer(&[128]), Role { holds: 2, ..QUIET }]) => Overwritten,
    drop_value_when_full: roce(Imm, latest(&[128])) => ValueLost,
    no_fence: roce(Imm, transferring(&[Bulk::Read])) => TransferUnfinished,
    write_transfer_unconfirmed: iwarp(Send, transferring(&[Bulk::Write])) => TransferUnfinished,
    cancel_midway: roce(Imm, [Role { transfers: &[Bulk::Write], cancels: true, ..TWO }, QUIET]) => TransferUnfinished,
    fast_send_ignores_room: roce(Imm, [committer(&[64]), QUIET]) => Overwritten,
    fast_polled_receive_after_fin: roce(Marker, [Role { budget: Some(3), ..sender(&[16]) }, QUIET]).closing() => Lost,
    fast_send_keeps_its_credit: roce(Imm, ONE_WAY) => ProtocolError,
    fast_start_drops_the_fence: roce(Imm, [Role { fragments: 1, budget: Some(2), ..transferring(&[Bulk::Read])[0] }, QUIET]) => TransferUnfinished,
    fast_receive_posts_no_receive: roce(Imm, ONE_WAY) => ReceiverNotReady,
}
