//! `cargo xtask package`: immring as a user gets it, outside the checkout and with no C tools.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use immring_guest::tool;

use crate::cargo;

/// All that a build may find on its path. `cc` is there because Rust links through it.
const ALLOWED_TOOLS: [&str; 6] = ["cargo", "rustc", "cc", "ld", "as", "git"];

/// Build scripts look here before they look on the path.
const DISABLED_TOOLS: [&str; 5] = ["CC", "CXX", "CMAKE", "PKG_CONFIG", "CLANG_PATH"];

pub(crate) fn run() -> Result<()> {
    let user = User::new()?;
    let url = format!("file://{}", cargo::root().display());
    println!("checking the last commit; uncommitted changes are not seen");

    let installed = user.folder.path().join("installed");
    tool::run(
        user.cargo("install").args(["--git", &url, "immring-cli", "--root"]).arg(&installed),
    )?;
    let readme = cargo::root().join("README.md");
    let mut pipe = Command::new(installed.join("bin/immring"));
    let echoed = tool::read(pipe.args(["pipe", "--loopback"]).stdin(fs::File::open(&readme)?))?;
    ensure!(
        echoed.trim() == fs::read_to_string(&readme)?.trim(),
        "the installed command changed its input"
    );
    println!("cargo install --git gives a working command");

    user.run_readme_program("by-git", &format!("immring = {{ git = {url:?} }}\n"))?;
    println!("the README's program runs with a git dependency");

    let patches = user.unpack_packages(&url)?;
    let version = env!("CARGO_PKG_VERSION");
    user.run_readme_program(
        "by-package",
        &format!("immring = {version:?}\n\n[patch.crates-io]\n{patches}"),
    )?;
    println!("the README's program runs with the output of cargo package");
    Ok(())
}

struct User {
    folder: tempfile::TempDir,
}

impl User {
    fn new() -> Result<Self> {
        let user = Self { folder: tempfile::tempdir()? };
        fs::create_dir(user.path())?;
        let sysroot =
            PathBuf::from(tool::read(Command::new("rustc").args(["--print", "sysroot"]))?.trim());
        let path = env::var_os("PATH").unwrap_or_default();
        for name in ALLOWED_TOOLS {
            let mut places = [sysroot.join("bin")]
                .into_iter()
                .chain(env::split_paths(&path))
                .map(|folder| folder.join(name));
            symlink(
                places
                    .find(|place| place.exists())
                    .with_context(|| format!("{name} is missing"))?,
                user.path().join(name),
            )?;
        }
        Ok(user)
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("bin")
    }

    /// Builds are cached in the checkout's `target`, so a second run is quick.
    fn cargo(&self, subcommand: &str) -> Command {
        let mut cargo = Command::new(self.path().join("cargo"));
        cargo.args([subcommand, "--quiet"]).current_dir(self.folder.path());
        cargo.env("PATH", self.path()).envs(DISABLED_TOOLS.map(|name| (name, "/bin/false")));
        cargo.env("CARGO_TARGET_DIR", target());
        cargo
    }

    fn run_readme_program(&self, name: &str, dependency: &str) -> Result<()> {
        let readme = fs::read_to_string(cargo::root().join("README.md"))?;
        let program = readme.split("```rust\n").nth(1).and_then(|rest| rest.split("```").next());
        let package = self.folder.path().join(name);
        fs::create_dir_all(package.join("src"))?;
        fs::write(package.join("src/main.rs"), program.context("the README has no program")?)?;
        let manifest = format!(
            "[package]\nname = {name:?}\nedition = \"2024\"\n\n[dependencies]\n{dependency}"
        );
        fs::write(package.join("Cargo.toml"), manifest)?;
        let printed = tool::read(self.cargo("run").current_dir(package))?;
        ensure!(printed.trim() == "hello", "the README's program printed {printed:?}");
        Ok(())
    }

    /// Packages a clone, and returns a `[patch]` line for each published crate.
    fn unpack_packages(&self, url: &str) -> Result<String> {
        let (clone, crates) = (self.folder.path().join("clone"), self.folder.path().join("crates"));
        tool::run(Command::new("git").args(["clone", "--quiet", url]).arg(&clone))?;
        let published = cargo::published(&clone)?;
        let chosen = published.iter().flat_map(|package| ["--package", &package.name]);
        tool::run(self.cargo("package").args(chosen).current_dir(&clone))?;
        fs::create_dir(&crates)?;
        let mut patches = String::new();
        for cargo::Package { name, version, .. } in published {
            let archive = target().join(format!("package/{name}-{version}.crate"));
            tool::run(Command::new("tar").arg("-xf").arg(archive).arg("-C").arg(&crates))?;
            let folder = crates.join(format!("{name}-{version}"));
            patches += &format!("{name} = {{ path = {folder:?} }}\n");
        }
        Ok(patches)
    }
}

fn target() -> PathBuf {
    cargo::root().join("target/user")
}
