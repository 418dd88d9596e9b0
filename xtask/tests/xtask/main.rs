//! The tasks, run as a user runs them.

mod demo;
mod provision;
mod runner;
mod vm;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::RwLock;

const XTASK: &str = env!("CARGO_BIN_EXE_xtask");

/// A child forked while a script is open for writing keeps it from being run ("text file busy").
static WRITING: RwLock<()> = RwLock::new(());

fn script(directory: &Path, name: &str, body: &str) -> PathBuf {
    let _alone = WRITING.write().unwrap();
    let path = directory.join(name);
    fs::write(&path, format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    path
}

/// The exit code, and stdout followed by stderr.
fn run(command: &mut Command) -> (i32, String) {
    let _shared = WRITING.read().unwrap();
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.code().unwrap(), String::from_utf8([stdout, stderr].concat()).unwrap())
}
