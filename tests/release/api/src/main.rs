//! Compares the public API of each published crate, and of the C library, with its listing. With
//! `--add`, new items join the listing; an item that has gone or changed is a broken promise, and
//! always fails.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Each package, with its library's name.
const PUBLISHED: [(&str, &str); 8] = [
    ("immring", "immring"),
    ("immring-core", "immring_core"),
    ("immring-mlx5", "immring_mlx5"),
    ("immring-rxe", "immring_rxe"),
    ("immring-sim", "immring_sim"),
    ("immring-siw", "immring_siw"),
    ("immring-verbs", "immring_verbs"),
    ("immring-rdma-core-sys", "rdma_core_sys"),
];

/// Unstable traits, which no program can name.
const UNNAMEABLE: [&str; 3] = ["::Freeze for", "::UnsafeUnpin for", "::StructuralPartialEq for"];

fn main() -> Result<()> {
    let add = std::env::args().any(|argument| argument == "--add");
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let target = here.join("../../../target/api");
    write_rustdoc_json(&target)?;
    let header = fs::read_to_string(here.join("../../../providers/c/include/immring.h"))?;
    let mut interfaces = vec![("immring-c", declarations(&header))];
    for (package, library) in PUBLISHED {
        interfaces.push((package, items(&target.join(format!("doc/{library}.json")))?));
    }
    let (mut gone, mut new) = (0, 0);
    for (package, actual) in interfaces {
        let path = here.join(format!("listings/{package}.txt"));
        let listing =
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let promised: Vec<_> = listing.lines().map(String::from).collect();
        let (removed, added) = (missing_from(&actual, &promised), missing_from(&promised, &actual));
        removed.iter().for_each(|item| println!("- {item}"));
        if add && removed.is_empty() {
            fs::write(&path, actual.join("\n") + "\n")?;
        } else {
            added.iter().for_each(|item| println!("+ {item}"));
            new += added.len();
        }
        gone += removed.len();
        println!("{package}: {} items", actual.len());
    }
    ensure!(gone == 0, "{gone} promised items have gone or changed");
    ensure!(
        new == 0,
        "{new} items are new: if they are meant for good, run `cargo xtask api --add`"
    );
    Ok(())
}

/// rustdoc's JSON is unstable, so it comes from the minimum Rust version whatever is in use.
fn write_rustdoc_json(target: &Path) -> Result<()> {
    const VERSION: &str = env!("CARGO_PKG_RUST_VERSION");
    let in_use = Command::new("rustdoc").arg("--version").output().context("cannot run rustdoc")?;
    let mut cargo = if in_use.stdout.starts_with(format!("rustdoc {VERSION}.").as_bytes()) {
        Command::new("cargo")
    } else {
        let mut rustup = Command::new("rustup");
        let install =
            std::env::args().all(|argument| argument != "--no-install").then_some("--install");
        rustup.arg("run").args(install).args([VERSION, "cargo"]);
        eprintln!(
            "using Rust {VERSION}, which rustup installs if need be (--no-install forbids this)"
        );
        rustup
    };
    cargo
        .args(["doc", "--quiet", "--no-deps", "--all-features", "--target-dir"])
        .arg(target)
        .args(PUBLISHED.iter().flat_map(|(package, _)| ["--package", package]))
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTDOCFLAGS", "-Zunstable-options --output-format=json");
    ensure!(cargo.status()?.success(), "rustdoc failed");
    Ok(())
}

fn items(json: &Path) -> Result<Vec<String>> {
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    Ok(api
        .items()
        .map(ToString::to_string)
        .filter(|item| !UNNAMEABLE.iter().any(|name| item.contains(name)))
        .collect())
}

/// A C header's constants, members and prototypes, one to a line.
fn declarations(header: &str) -> Vec<String> {
    let mut declarations: Vec<String> = Vec::new();
    for line in header.lines().map(str::trim).filter(|line| line.starts_with(char::is_alphabetic)) {
        match declarations.last_mut() {
            Some(open) if open.contains('(') && !open.ends_with(';') => {
                *open += &format!(" {line}")
            }
            _ => declarations.push(line.into()),
        }
    }
    declarations
}

fn missing_from<'a>(these: &[String], wanted: &'a [String]) -> Vec<&'a String> {
    let these: HashSet<_> = these.iter().collect();
    wanted.iter().filter(|item| !these.contains(item)).collect()
}
