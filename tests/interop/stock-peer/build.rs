//! Compiles the peer on the host, as a compiler is slow in the guest.
//!
//! A failure is left for the tests to report, so that the workspace builds without C headers.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let compiled = Command::new(env::var_os("CC").unwrap_or("cc".into()))
        .args(["-O1", "-Wall", "-Wextra", "src/peer.c", "-lrdmacm", "-libverbs", "-o"])
        .arg(out.join("peer"))
        .output();
    let failure = match compiled {
        Ok(output) if output.status.success() => String::new(),
        Ok(output) => format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr)),
        Err(error) => format!("cannot run the C compiler: {error}"),
    };
    println!("cargo::rerun-if-changed=src/peer.c");
    println!("cargo::rerun-if-env-changed=CC");
    if !failure.is_empty() {
        // A missing file always counts as changed, so the next build tries again.
        println!("cargo::rerun-if-changed={}", out.join("missing").display());
    }
    fs::write(out.join("failure"), failure)
}
