//! `immring doctor --test`, on sound devices and on those with a planted fault.

use std::process::Command;

use immring_mlx5_model::{Fabric, Options, Port};
use immring_quirks::planted;
use serde_json::Value;

use crate::bad_input::assert_refused;
use crate::process::{immring, program, run, with_words};

/// Returns the table. Exactly the assumptions in `excused` must not apply.
#[track_caller]
fn assert_passes(command: &mut Command, providers: &str, excused: &[&str]) -> String {
    let (ended, table) = run(command);
    println!("{table}");
    ended.succeeded();
    let mut rows = table.lines().skip_while(|line| !line.contains("Assumption"));
    assert_eq!(
        rows.next().unwrap().split_whitespace().collect::<Vec<_>>()[1..].join(" "),
        providers
    );
    let rows: Vec<_> = rows.filter(|line| !line.starts_with(' ')).collect();
    assert_eq!(rows.len(), 20);
    for row in rows {
        let words: Vec<_> = row.split_whitespace().collect();
        let outcome = if excused.contains(&words[0]) { "n/a" } else { "held" };
        assert!(words.ends_with(&[outcome; 2]), "{row}");
    }
    for fact in [env!("CARGO_PKG_VERSION"), "kernel      Linux", "firmware", "port 1"] {
        assert!(table.contains(fact), "{fact}");
    }
    assert!(!table.contains("rdma-core   not given"));
    table
}

/// Exactly these assumptions fail, and the last of them for this reason.
#[track_caller]
fn assert_finds(mut command: Command, quirk: &str, expected: &str, reason: &str) {
    let (ended, json) = run(command.arg("--json").envs(planted(quirk)));
    println!("{quirk}: {}", ended.stderr);
    ended.failed(&["these assumptions failed", &format!(": {expected}\n")]);
    let report: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(report["passed"], false);
    let mut rows = report["assumptions"].as_array().unwrap().iter();
    let row = rows.rfind(|row| expected.ends_with(row["name"].as_str().unwrap())).unwrap();
    let on_verbs = &row["results"][1];
    assert_eq!([&on_verbs["provider"], &on_verbs["outcome"]], ["verbs", "FAILED"]);
    assert!(on_verbs["reason"].as_str().unwrap().contains(reason), "{on_verbs}");
}

fn on_model(fabric: &Fabric, seconds: u32) -> Command {
    with_words(fabric.command(program()), &format!("doctor --test 127.0.0.1 --timeout {seconds}"))
}

#[test]
fn every_assumption_holds_on_the_model() {
    for port in [Port::InfiniBand, Port::Roce] {
        let fabric = Options::new().port(port).overtake_reads().start().unwrap();
        let table = assert_passes(&mut on_model(&fabric, 120), "mlx5 verbs", &["cm"]);
        assert!(table.contains("driver      mlx5") && table.contains("vendor 0x2c9"));
        assert!(table.contains("mlx5_0 does not promise to place WRITEs in order"));
        fabric.finish().unwrap();
    }
}

#[test]
fn a_planted_quirk_is_named_on_the_model() {
    let fabric = Options::new().overtake_reads().start().unwrap();
    for (quirk, expected, reason) in [
        ("swapped-immediates", "imm, byte-order", ""),
        ("ignored-inline", "inline", ""),
        ("short-reads", "read, pages, fence", "the copy is wrong"),
        ("readable-means-writable", "rights", "the WRITE landed"),
    ] {
        assert_finds(on_model(&fabric, 120), quirk, expected, reason);
    }
}

#[test]
fn a_call_that_never_returns_fails_only_its_own_assumption() {
    let fabric = Options::new().start().unwrap();
    assert_finds(on_model(&fabric, 6), "stuck-on-atomics", "atomics", "it got stuck");
}

#[test]
fn only_an_address_of_this_machine_is_tested() {
    assert_refused(&mut immring("doctor --test"), &["a value is required"]);
    assert_refused(&mut immring("doctor --test 127.0.0.1:99999"), &["at most 65535"]);
    assert_refused(&mut immring("doctor --test *"), &["not one address of this machine"]);
    let mut command = immring("doctor --test 127.0.0.1%lo:7471");
    let causes = ["no bootstrap connects", "apt install libibverbs1"];
    assert_refused(command.env("IMMRING_LIBIBVERBS", "/nonexistent"), &causes);
}

mod in_guest {
    use super::*;

    fn test(address: &str) -> Command {
        immring(&format!("doctor --test {address} --timeout 180"))
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn every_assumption_holds_on_rxe() {
        assert_passes(&mut test("192.0.2.1"), "rxe verbs", &[]);
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn every_assumption_that_applies_holds_on_siw() {
        let excused = ["tcp", "imm", "byte-order", "atomics"];
        let table = assert_passes(&mut test("[2001:db8:2::1]:7471"), "siw verbs", &excused);
        assert!(table.contains("siw, verbs: siw0 is an iWARP device"));
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn a_planted_quirk_is_named_on_rxe() {
        let quirks = "no-empty-requests lasting-keys";
        assert_finds(test("192.0.2.1"), quirks, "probe, revoke, re-grant", "the WRITE landed");
    }

    /// The guest has no other host.
    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn a_neighbours_address_is_refused() {
        assert_refused(&mut test("192.0.2.2"), &["not one address of this machine"]);
    }
}
