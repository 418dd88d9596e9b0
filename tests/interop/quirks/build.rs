//! Compiles the libraries. A failure is left for the tests to report, so that the workspace builds
//! without a C compiler.

use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let out = env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    let failure = ["shim", "planted"].map(|name| compile(name, &out)).concat();
    println!("cargo::rerun-if-changed=src");
    if !failure.is_empty() {
        // A missing file always counts as changed, so the next build tries again.
        println!("cargo::rerun-if-changed={out}/missing");
    }
    fs::write(format!("{out}/failure"), failure)
}

/// Returns what went wrong, if anything.
fn compile(name: &str, out: &str) -> String {
    let compiled = Command::new(env::var_os("CC").unwrap_or("cc".into()))
        .args(["-O1", "-Wall", "-Wextra", "-shared", "-fPIC", &format!("src/{name}.c")])
        .args([
            "-Wl,--version-script=src/shim.map,--no-as-needed",
            "-libverbs",
            "-lrdmacm",
            "-lmlx5",
        ])
        .args(["-o", &format!("{out}/{name}.so")])
        .output();
    match compiled {
        Ok(output) if output.status.success() => String::new(),
        Ok(output) => String::from_utf8_lossy(&output.stderr).into_owned(),
        Err(error) => format!("cannot run the C compiler: {error}"),
    }
}
