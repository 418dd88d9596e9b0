//! `immring doctor`, on healthy and unhealthy machines.

mod agreement;
mod trial;

use std::process::Command;

use serde_json::Value;

use crate::process::{immring, run};

/// Runs both forms, which must agree, and returns the JSON and the text.
fn examine(command: impl Fn(&str) -> Command) -> (Value, String) {
    let (ended, json) = run(&mut command("doctor --json --timeout 120"));
    let json: Value = serde_json::from_str(&json).unwrap_or_else(|_| panic!("{ended:?}"));
    let (also_ended, text) = run(&mut command("doctor --timeout 120"));
    for ended in [ended, also_ended] {
        if json["usable"].as_bool().unwrap() {
            ended.succeeded();
        } else {
            ended.failed(&["no RDMA device is usable", "--transport tcp", "IMMRING_TRANSPORT"]);
        }
    }
    for problem in json["problems"].as_array().unwrap() {
        assert!(text.contains(&format!("fix: {}", problem["fix"].as_str().unwrap())), "{text}");
    }
    (json, text)
}

#[test]
fn a_missing_library_gets_its_install_command() {
    let (json, text) = examine(|words| {
        let mut command = immring(words);
        command.env("IMMRING_LIBIBVERBS", "/nonexistent");
        command
    });
    assert_eq!(json["usable"], false);
    assert_eq!(
        json["libraries"][0],
        serde_json::json!({"name": "libibverbs.so.1", "found": false})
    );
    assert!(text.contains("install libibverbs"), "{text}");
    for (index, name) in ["tcp", "shm"].into_iter().enumerate() {
        let transport = &json["transports"][index];
        assert!(transport["name"] == name && transport["usable"] == true, "{transport}");
        assert!(text.contains(&format!("{name}: reaches")), "{text}");
    }
}

mod in_guest {
    use serde_json::json;

    use super::examine;
    use crate::process::{immring, unprivileged, without_devices};

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn each_device_is_listed_with_its_provider_mode_and_addresses() {
        let (json, text) = examine(immring);
        assert_eq!((&json["usable"], &json["problems"]), (&json!(true), &json!([])));
        assert_eq!(json["locked_memory"]["limit_bytes"], json!(null));
        for (name, provider, notify, link, address) in [
            ("rxe0", "rxe", "imm", "RoCE", "192.0.2.1"),
            ("siw0", "siw", "send", "iWARP", "198.51.100.1"),
        ] {
            let devices = json["devices"].as_array().unwrap();
            let device = devices.iter().find(|device| device["name"] == name).unwrap();
            assert_eq!([&device["provider"], &device["notify"]], [provider, notify]);
            let port = &device["ports"][0];
            assert_eq!(
                [&port["state"], &port["link"], &port["addresses"][0]],
                ["active", link, address]
            );
            assert!(
                text.contains(&format!("{name}: provider {provider}, notify {notify}, usable"))
            );
        }
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn no_device_gets_the_command_that_adds_one() {
        let (json, text) = examine(without_devices);
        assert_eq!((&json["usable"], &json["devices"]), (&json!(false), &json!([])));
        assert!(text.contains("rdma link add rxe0 type rxe"), "{text}");
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn a_low_locked_memory_limit_gets_the_command_that_raises_it() {
        let (json, text) = examine(|words| unprivileged(65536, words));
        assert_eq!(json["usable"], false);
        assert_eq!(json["locked_memory"]["limit_bytes"], 65536);
        assert!(text.contains("limit is 65536 bytes") && text.contains("--memlock"), "{text}");
        assert_eq!(examine(|words| unprivileged(8 << 20, words)).0["problems"], json!([]));
    }
}
