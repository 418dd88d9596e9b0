//! The C libraries as their users get them: installed, and found by pkg-config outside the checkout.

mod any_device;
mod installing;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use immring_guest::tool;

const STRICT: &str = "-pedantic -Wall -Wextra -Werror";
const CALLS: &str = include_str!("calls.c");

/// A user's folder, with a prefix in it.
struct Site(tempfile::TempDir);

impl Site {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn with_host_library() -> Self {
        let site = Self::new();
        tool::read(site.install("prefix").args(["--only", "immring-host"])).unwrap();
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `cargo xtask test` builds the host's library beforehand, since a guest would take too long.
    fn install(&self, prefix: &str) -> Command {
        let mut xtask = Command::new(env!("CARGO_BIN_EXE_xtask"));
        xtask.current_dir(&self.0).args(["install-c", "--prefix", prefix]);
        if let Some(library) = env::var_os("IMMRING_HOST_LIBRARY") {
            xtask.arg("--built").arg(library);
        }
        xtask
    }

    fn shell(&self, line: &str) -> String {
        let mut shell = Command::new("sh");
        shell.args(["-ec", line]).current_dir(&self.0).env_remove("LD_LIBRARY_PATH");
        tool::read(shell.env("PKG_CONFIG_PATH", self.path("prefix/lib/pkgconfig"))).unwrap()
    }

    /// Builds `source` as `program.c`. Cargo's library path is no help in running the result.
    fn build(&self, source: &str, compiler: &str, packages: &str) -> Command {
        fs::write(self.path("program.c"), source).unwrap();
        self.shell(&format!("{compiler} program.c $(pkg-config --cflags --libs {packages})"));
        let mut program = Command::new(self.path("a.out"));
        program.env_remove("LD_LIBRARY_PATH");
        program
    }
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

#[test]
fn both_libraries_join_one_program_in_c99_and_in_cpp() {
    let site = Site::new();
    tool::read(&mut site.install("prefix")).unwrap();
    for compiler in ["cc -std=c99", "c++ -std=c++11 -xc++"] {
        let compiler = format!("{compiler} {STRICT}");
        let mut both = site.build(include_str!("both.c"), &compiler, "immring immring-host");
        assert_eq!(tool::read(&mut both).unwrap(), "1 1 `channel` is null\n");
    }
}

#[test]
fn the_header_the_library_and_the_c_test_have_the_same_calls() {
    let site = Site::with_host_library();
    // The names that `mark` follows.
    let names = |text: &str, mark: char| -> BTreeSet<String> {
        let last_word = |it: &str| it.rsplit([' ', '*', '(']).next().unwrap_or_default().to_owned();
        text.split(mark).map(last_word).filter(|name| name.starts_with("immring_host_")).collect()
    };
    let mut declared = names(&read(site.path("prefix/include/immring_host.h")), '(');
    assert!(declared.contains("immring_host_connect"));
    let exported = site.shell("nm --dynamic --defined-only prefix/lib/libimmring_host.so");
    assert_eq!(names(&exported, '\n'), declared);
    assert_eq!(exported.lines().count(), declared.len(), "it exports more:\n{exported}");

    // With warnings denied, no function of the test can go unused.
    site.build(CALLS, &format!("cc -std=c99 {STRICT} -pthread"), "immring-host");
    assert_eq!(names(&site.shell("nm --undefined-only a.out"), '\n'), declared);

    let refused: String = CALLS.lines().filter(|line| line.contains(" REFUSED(")).collect();
    declared.retain(|name| !name.starts_with("immring_host_error_"));
    assert_eq!(names(&refused, '('), declared, "each is given a null pointer");
}
