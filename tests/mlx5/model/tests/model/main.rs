//! Runs programs that know nothing of immring on the model.

mod launcher;
mod scenarios;
mod stock;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use immring_mlx5_model::Fabric;

/// Compiles a C file of this folder.
fn compile(name: &str, libraries: &[&str]) -> PathBuf {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("mlx5-model-{name}"));
    let output = Command::new("cc")
        .args(["-Wall", "-fPIE", "-pie", "-I"])
        .args([package, &package.join(format!("tests/model/{name}.c")), "-o".as_ref(), &program])
        .args(libraries)
        .output();
    succeeded(&output.expect("cc is installed"));
    program
}

/// A command on the fabric that cannot hang the suite.
fn bounded(fabric: &Fabric, program: impl AsRef<Path>) -> Command {
    let mut command = fabric.command("timeout");
    command.arg("120").arg(program.as_ref());
    command
}

fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

/// Returns everything that the program printed.
#[track_caller]
fn succeeded(output: &Output) -> String {
    assert!(output.status.success(), "{}\n{}", output.status, text(output));
    text(output)
}
