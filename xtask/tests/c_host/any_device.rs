//! C programs on each device and transport.

use std::env;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::process::{Command, Stdio};

use immring_guest::tool;

use crate::{CALLS, Site};

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run `cargo xtask test`"))
}

fn provider() -> String {
    env::var("IMMRING_TRANSPORT").unwrap_or_else(|_| variable("IMMRING_TEST_DEVICE"))
}

/// Only a device with no IP address needs any.
fn settings() -> Vec<[String; 2]> {
    if env::var("IMMRING_TEST_BOOTSTRAP").is_ok_and(|bootstrap| bootstrap == "tcp") {
        let device = variable("IMMRING_TEST_DEVICE");
        let settings = [["transport", "rdma"], ["bootstrap", "tcp"], ["device", &device]];
        return settings.map(|setting| setting.map(Into::into)).into();
    }
    Vec::new()
}

#[test]
#[ignore = "needs a device or a transport: run `cargo xtask test`"]
fn the_example_sends_its_input_to_the_command() {
    let site = Site::with_host_library();
    let mut send =
        site.build(include_str!("../../../examples/c-host/send.c"), "cc", "immring-host");
    let input: Vec<u8> = (0..1u32 << 19).flat_map(u32::to_be_bytes).collect();
    fs::write(site.path("input"), &input).unwrap();
    fs::write(site.path("answer"), "thanks").unwrap();

    let any_port = SocketAddr::new(variable("IMMRING_TEST_ADDR").parse().unwrap(), 0);
    let mut pipe = Command::new(variable("IMMRING_BIN"));
    pipe.args(["pipe", "--listen", &any_port.to_string()]);
    pipe.args(settings().iter().map(|[name, value]| format!("--{name}={value}")));
    pipe.stdin(File::open(site.path("answer")).unwrap()).stderr(Stdio::piped());
    let mut pipe = pipe.stdout(File::create(site.path("output")).unwrap()).spawn().unwrap();
    let (mut log, mut line) = (BufReader::new(pipe.stderr.take().unwrap()), String::new());
    log.read_line(&mut line).unwrap();
    let address = line.trim().strip_prefix("listening on ").unwrap_or_else(|| panic!("{line}"));

    // The example has to find the listener's transport for itself.
    send.env_remove("IMMRING_TRANSPORT").arg(address).args(settings().as_flattened());
    let answer = tool::read(send.stdin(File::open(site.path("input")).unwrap()));
    if answer.is_err() {
        pipe.kill().unwrap();
    }
    log.read_to_string(&mut line).unwrap();
    assert!(pipe.wait().unwrap().success(), "{answer:?}\n{line}");
    assert_eq!(answer.unwrap(), "thanks");
    assert!(fs::read(site.path("output")).unwrap() == input, "the bytes differ");

    let refusal = tool::read(send.args(["ring-size", "3"])).unwrap_err().to_string();
    assert!(refusal.contains("send: cannot connect to") && refusal.contains("power of two"));
}

#[test]
#[ignore = "needs a device or a transport: run `cargo xtask test`"]
fn every_call_is_clean_under_the_address_sanitizer() {
    let site = Site::with_host_library();
    // Linked statically, the sanitizer comes before the model's preloaded library.
    let mut calls =
        site.build(CALLS, "cc -fsanitize=address -static-libasan -pthread", "immring-host");
    calls.env("ASAN_OPTIONS", "detect_leaks=1");
    let ran_on =
        tool::read(calls.arg(variable("IMMRING_TEST_ADDR")).args(settings().as_flattened()));
    let ran_on = ran_on.unwrap();
    let ran_on = ran_on.strip_suffix('\n').expect("it names the provider");
    assert!(provider().starts_with(ran_on) || ran_on == "verbs", "it ran on {ran_on}");
}

#[test]
#[ignore = "needs the command: run `cargo xtask test`"]
fn each_connection_flag_of_the_command_is_a_setting() {
    let help = tool::read(Command::new(variable("IMMRING_BIN")).args(["pipe", "--help"])).unwrap();
    let (_, section) = help.split_once("\nConnection:\n").unwrap();
    let lines = section.lines().take_while(|line| line.is_empty() || line.starts_with(' '));
    let flags = lines.filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
    let flags: Vec<_> = flags.filter(|&flag| flag != "stats").collect();
    assert!(flags.contains(&"ring-size"));
    for flag in flags {
        assert!(CALLS.contains(&format!("\"{flag}\", \"")), "calls.c does not set {flag}");
    }
}
