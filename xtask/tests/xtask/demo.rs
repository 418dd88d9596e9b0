//! The demo's own checking, against stand-ins for the `immring` command.

use std::process::Command;

use crate::{XTASK, run, script};

fn demo(stand_in: &str) -> (i32, String) {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("file");
    std::fs::write(&file, "abcdef").unwrap();
    let immring = script(directory.path(), "immring", stand_in);
    run(Command::new(XTASK).args(["demo", "--device", "sim"]).arg(file).arg("--built").arg(immring))
}

#[test]
fn a_faithful_pipe_passes() {
    let (code, output) = demo("cat");
    assert!(code == 0 && output.contains("6 bytes, byte-exact"), "{output}");
}

#[test]
fn an_unfaithful_pipe_fails() {
    for (stand_in, cause) in [
        ("tr d x", "byte 3 arrived changed"),
        ("head -c 4", "only 4 of 6 bytes"),
        ("cat; echo", "more bytes"),
        ("cat; exit 1", "`immring pipe` failed"),
    ] {
        let (code, output) = demo(stand_in);
        assert!(code == 1 && output.contains(cause), "{stand_in}: {output}");
    }
}

#[test]
fn a_directory_is_refused() {
    let (code, output) = run(Command::new(XTASK).args(["demo", "/"]));
    assert!(code == 1 && output.contains("not a regular file"), "{output}");
}
