//! The command, the test runner, and how violations fail a run.

use std::process::{Command, Output};

use immring_mlx5_model::{Counter, Model, Options, Region};

use crate::scenarios::PROGRAM;
use crate::{succeeded, text};

fn launch(args: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_mlx5-model")).args(args).output().unwrap()
}

#[test]
fn a_child_of_the_command_sees_the_device_and_port() {
    for (port, link_layer) in [("ib", "InfiniBand"), ("roce", "Ethernet")] {
        let output = succeeded(&launch(&["--port", port, "--", "sh", "-c", "ibv_devinfo && true"]));
        let line = output.lines().find(|line| line.contains("link_layer"));
        assert!(output.contains("mlx5_0") && line.unwrap().ends_with(link_layer), "{output}");
    }
}

#[test]
fn the_status_is_the_commands_and_bad_options_are_named() {
    assert_eq!(launch(&["--", "sh", "-c", "exit 7"]).status.code(), Some(7));
    let output = launch(&["--port", "iwarp", "--", "true"]);
    assert!(!output.status.success() && text(&output).contains("`iwarp`"));
}

#[test]
fn a_violation_fails_the_run_even_if_the_command_hides_it() {
    let cases = [
        ("--stepped", "skips_the_doorbell", "MissingDoorbell"),
        ("--stepped", "expects_a_violation_but_leaves_it", "did not take"),
        ("--pedantic", "uses_a_wrong_key", "UnknownKey"),
    ];
    for (flag, scenario, name) in cases {
        let script = format!("ulimit -c 0; timeout 120 \"$0\" {scenario} 2>/dev/null; true");
        let output = launch(&[flag, "--", "sh", "-c", &script, PROGRAM.to_str().unwrap()]);
        assert!(!output.status.success() && text(&output).contains(name), "{}", text(&output));
    }
}

#[test]
fn a_test_body_runs_on_the_model() {
    Options::new().stepped().run_test(|model| {
        assert!(!model.step());
        assert_eq!((model.count(Counter::Requests), model.take_violations()), (0, vec![]));
    });
}

#[test]
fn a_failing_test_body_fails_the_test() {
    let run = || Options::new().run_test(|model| drop(model.peek(Region::SendRing, 1)));
    if Model::attach().is_some() {
        return run();
    }
    assert!(std::panic::catch_unwind(run).is_err());
}
