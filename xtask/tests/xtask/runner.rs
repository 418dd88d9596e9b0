//! `cargo xtask test`, against stand-ins for cargo, the package tools and a test program.

use std::fs;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::{XTASK, run, script};

const PASS: &str = "echo 'test result: ok. 1 passed; 0 failed; 0 ignored'";

/// A workspace whose one test program has the ignored test `name`, and runs as `body`.
fn workspace(name: &str, body: &str) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    let listing = format!("case $1 in --list) echo '{name}: test'; exit; esac");
    let artifact = json!({
        "executable": script(root, "tests", &format!("{listing}\n{body}")),
        "manifest_path": root.join("Cargo.toml"),
        "target": { "name": "tests" },
        "profile": { "test": true },
    });
    script(root, "cargo", &format!("echo '{artifact}'"));
    let installed = "gcc g++ pkgconf libc6-dev iproute2 libibverbs-dev librdmacm-dev ibverbs-providers \
        ibverbs-utils rdmacm-utils perftest libucx-dev tshark";
    script(root, "apt-get", "exit 1");
    script(root, "dpkg-query", &format!("printf 'installed %s\\n' {installed}"));
    directory
}

fn test(workspace: &TempDir, flags: &str) -> (i32, String) {
    xtask(workspace, &format!("test --no-install {flags}"))
}

fn xtask(workspace: &TempDir, args: &str) -> (i32, String) {
    let root = workspace.path();
    let path = format!("{}:{}", root.display(), std::env::var("PATH").unwrap());
    let mut xtask = Command::new(XTASK);
    xtask.args(args.split(' '));
    xtask
        .env("CARGO", root.join("cargo"))
        .env("IMMRING_CACHE", root)
        .env_remove("CI")
        .env("IMMRING_TRANSPORT", "auto");
    run(xtask.env("PATH", path).env("SYSFS_PATH", root))
}

#[test]
fn an_ignored_test_without_a_place_fails_the_run() {
    let (code, output) = test(&workspace("tests::forgotten", PASS), "--only unit");
    assert!(code == 1 && output.contains("tests::forgotten is ignored"), "{output}");
    assert!(output.ends_with("\n0 passed, 1 failed\n"), "{output}");
}

#[test]
fn deep_tests_run_only_on_request_and_an_empty_run_fails() {
    let workspace = workspace("deep::long", PASS);
    let (code, output) = test(&workspace, "--only unit");
    assert!(code == 1 && output.contains("nothing to run"), "{output}");
    let (code, output) = test(&workspace, "--only unit --deep");
    assert!(code == 0 && output.ends_with("\n1 passed, 0 failed\n"), "{output}");
}

#[test]
fn a_hung_program_is_killed_with_its_children() {
    let workspace = workspace("deep::hangs", "sleep 600 & wait");
    let (code, output) = test(&workspace, "--only unit --deep --timeout 1");
    assert!(code == 1 && output.contains("timed out"), "{output}");
}

#[test]
fn a_part_that_cannot_run_fails_and_names_its_packages() {
    let (code, output) = test(&workspace("in_guest::any", PASS), "--only guest");
    assert!(code == 1 && output.contains("FAILED guest: missing packages"), "{output}");
    assert!(output.contains("qemu-system-"), "{output}");
}

#[test]
fn missing_packages_are_announced_and_installed_after_an_update_if_need_be() {
    let workspace = workspace("deep::long", PASS);
    let root = workspace.path();
    fs::rename(root.join("dpkg-query"), root.join("afterwards")).unwrap();
    script(root, "dpkg-query", "");
    script(root, "sudo", "exec \"$@\"");
    let apt_get = r#"cd "$SYSFS_PATH"; case "$*" in
        *update) touch updated ;;
        *install*) test -e updated && mv afterwards dpkg-query ;;
    esac"#;
    script(root, "apt-get", apt_get);
    let (code, output) = xtask(&workspace, "test --only unit --deep");
    assert!(code == 0 && output.contains("about to install"), "{output}");
    assert!(!root.join("afterwards").exists(), "nothing was installed");
}

#[test]
fn without_apt_what_cannot_run_is_named_and_fails_only_in_ci() {
    let listing = "case $1 in --list) echo 'any_device::a: test'; echo 'any_device::tshark: test'; exit; esac";
    let workspace = workspace("", PASS);
    let root = workspace.path();
    script(root, "tests", &format!("{listing}\n{PASS}"));
    fs::remove_file(root.join("apt-get")).unwrap();
    for (ci, status, verdict) in [("", 0, "LEFT OUT"), ("true", 1, "FAILED")] {
        let mut xtask = Command::new(XTASK);
        xtask.args(["test", "--only", "tcp,guest"]).env("PATH", root).env("CI", ci);
        let (code, output) = run(xtask.env("CARGO", root.join("cargo")).env("IMMRING_CACHE", root));
        assert!(code == status && output.contains("\n1 passed, "), "{output}");
        for (part, remedy) in [("tcp", "dnf install wireshark-cli"), ("guest", "qemu-system-")] {
            let line = output.lines().find(|line| line.starts_with(&format!("{verdict} {part}: ")));
            assert!(line.is_some_and(|line| line.contains(remedy)), "{output}");
        }
    }
}

#[test]
fn a_package_that_would_displace_another_costs_only_its_own_tests() {
    let workspace = workspace("any_device::a", PASS);
    let root = workspace.path();
    script(root, "dpkg-query", "");
    script(root, "sudo", "exec \"$@\"");
    let apt_get = r#"echo "$*" >>"$SYSFS_PATH/calls"; case "$*" in
        *--simulate*tshark*) echo 'Remv wireshark-of-my-own [5.0]' ;;
    esac"#;
    script(root, "apt-get", apt_get);
    let (code, output) = xtask(&workspace, "test --only tcp");
    assert!(
        code == 0 && output.contains("would remove or replace wireshark-of-my-own"),
        "{output}"
    );
    let calls = fs::read_to_string(root.join("calls")).unwrap();
    let installs: Vec<_> = calls.lines().filter(|call| call.contains("--yes")).collect();
    assert!(installs.iter().any(|call| call.ends_with(" perftest")), "{calls}");
    assert!(installs.iter().all(|it| it.contains("--no-remove") && !it.contains("tshark")));
}

#[test]
fn only_the_transports_parts_set_the_transport() {
    let report = format!("echo \"<$IMMRING_TRANSPORT>\"; {PASS}");
    for (test_name, part, text) in [
        ("any_device::streams", "tcp", "<tcp>"),
        ("any_device::streams", "shm", "<shm>"),
        ("rdma_device::registers", "tcp", "nothing to run"),
        ("deep::long", "unit --deep", "<>"),
    ] {
        let (_, output) = test(&workspace(test_name, &report), &format!("--only {part}"));
        assert!(output.contains(text), "{output}");
    }
}

#[test]
fn a_device_is_reached_by_its_address_or_else_over_tcp() {
    let report = "echo \"<$IMMRING_TEST_DEVICE $IMMRING_TEST_ADDR $IMMRING_TEST_BOOTSTRAP>\"";
    let workspace = workspace("any_device::streams", &format!("{report}; {PASS}"));
    let interfaces = json!([{
        "ifname": "ib0",
        "flags": ["LOWER_UP"],
        "addr_info": [
            { "local": "fe80::1", "scope": "link" },
            { "local": "2001:db8::7", "scope": "global" },
        ],
    }]);
    script(workspace.path(), "ip", &format!("echo '{interfaces}'"));
    for path in ["nic0/device/net/ib0", "nic1"] {
        fs::create_dir_all(workspace.path().join("class/infiniband").join(path)).unwrap();
    }
    for (device, code, text) in [
        ("nic0", 0, "<nic0 2001:db8::7 cm>"),
        ("nic1", 0, "<nic1 127.0.0.1 tcp>"),
        ("nic2", 1, "this machine has nic0, nic1"),
    ] {
        let result = test(&workspace, &format!("--device {device}"));
        assert!(result.0 == code && result.1.contains(text), "{result:?}");
    }
}
