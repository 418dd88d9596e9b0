//! `immring pipe --loopback`, which needs no device.

use std::fs::File;
use std::io::Write;
use std::process::{Command, Stdio};

use crate::process::{Ended, PATIENCE, Running, immring, program, run};
use crate::streams::{MIB, Stream, assert_steady_memory};

fn copy(len: u64, flags: &str) -> Ended {
    let [stream, _] = Stream::both_ways(len);
    let mut command = immring(&format!("pipe --loopback {flags}"));
    let ended = Running::start(stream.attach(&stream, &mut command)).wait(PATIENCE);
    ended.succeeded();
    stream.assert_copied();
    ended
}

#[test]
fn it_copies_a_real_file_in_every_mode_and_prints_nothing() {
    for flags in ["", "--notify send", "--notify poll", "--wait spin", "--ring-size 4KiB"] {
        assert_eq!(copy(MIB + 3, flags).stderr, "");
        assert_eq!(copy(0, flags).stderr, "");
    }
}

#[test]
fn stats_count_what_was_sent() {
    let ended = copy(MIB, "--stats --ring-size 64KiB");
    assert_eq!((ended.stat("provider"), ended.stat("mode")), ("sim", "imm"));
    for name in ["messages sent", "messages received", "WRITEs", "receives consumed by data"] {
        assert_eq!(ended.count(name), 64, "{name}");
    }
    assert_eq!(ended.count("bytes sent"), MIB);
    assert!(ended.count("control SENDs") > 0 && ended.count("doorbells") > 64);
}

#[test]
fn memory_does_not_grow_with_the_stream() {
    let mut command = immring("pipe --loopback --ring-size 4KiB");
    let mut pipe = Running::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
    let (mut input, mut output) = (pipe.stdin(), pipe.stdout());
    assert_steady_memory(&[&pipe], &mut input, &mut output, 16 * MIB);
}

#[test]
fn a_full_or_closed_stdout_is_a_failure() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    let closed = std::io::pipe().unwrap().1;
    for (stdout, cause) in [(Stdio::from(full), "No space left"), (closed.into(), "Broken pipe")] {
        let mut command = immring("pipe --loopback");
        let mut pipe = Running::start(command.stdin(Stdio::piped()).stdout(stdout));
        // The input stays open, so the failure must not wait for its end. Another test's fork can
        // hold the closed pipe's reading end for a moment, so keep writing.
        let mut input = pipe.stdin();
        while input.write_all(b"lost").is_ok() {}
        pipe.wait(PATIENCE).failed(&["cannot write stdout", cause]);
    }
}

#[test]
fn progress_shows_on_a_terminal() {
    let line = "echo hello | \"$PROGRAM\" pipe --loopback >/dev/null";
    let mut script = Command::new("script");
    script.args(["--quiet", "--return", "--command", line, "/dev/null"]).stdin(Stdio::null());
    script.envs([("PROGRAM", &*program()), ("TERM", "xterm"), ("SHELL", "/bin/sh")]);
    let (ended, screen) = run(script.env_remove("NO_COLOR"));
    ended.succeeded();
    assert!(screen.contains("B sent and received"), "{screen:?}");
}
