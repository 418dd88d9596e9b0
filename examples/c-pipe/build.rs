//! Builds the C library and `pipe.c` just as `docs/firmware.md` does by hand.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=pipe.c");
    for folder in ["core", "providers/c", "providers/mlx5", "providers/rxe"] {
        println!("cargo::rerun-if-changed=../../{folder}/src");
        println!("cargo::rerun-if-changed=../../{folder}/Cargo.toml");
    }
    println!("cargo::rerun-if-changed=../../providers/c/include");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));

    // A cargo of its own, which takes neither this build's features nor its flags. Its folder lies
    // beside the profiles', so that they all share one build.
    let target = out.ancestors().nth(4).expect("OUT_DIR lies in the target folder").join("cross");
    let (library, example) = (target.join("release/libimmring.a"), out.join("pipe.so"));
    println!("cargo::rustc-env=IMMRING_C_LIBRARY={}", library.display());
    println!("cargo::rustc-env=IMMRING_C_EXAMPLE={}", example.display());
    // Outside the checkout, as under `cargo package`, there is no library to build.
    if !Path::new("../../providers/c").exists() {
        return;
    }
    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets it"));
    cargo.args(["build", "--release", "--manifest-path=../../providers/c/Cargo.toml"]);
    for inherited in
        ["CARGO_BUILD_TARGET", "CARGO_ENCODED_RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER", "RUSTFLAGS"]
    {
        cargo.env_remove(inherited);
    }
    run(cargo.arg("--target-dir").arg(&target));

    let mut cc = Command::new("cc");
    cc.args(["-O2", "-Wall", "-shared", "-fPIC", "-I../../providers/c/include", "pipe.c"]);
    run(cc.arg(&library).arg("-o").arg(&example));
}

fn run(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(status.success(), "{command:?} failed");
}
