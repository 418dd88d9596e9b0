//! The published libraries, as rustdoc's JSON.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use immring_guest::packages::Install;
use immring_guest::tool;
use serde_json::{Map, Value};

use crate::cargo::{self, Package};

/// The format is unstable, so it comes from the minimum Rust version whatever is in use.
pub(super) const RUST: &str = env!("CARGO_PKG_RUST_VERSION");
const FLAGS: &str = "-Zunstable-options --output-format=json --cap-lints=allow \
    --document-private-items --document-hidden-items";
/// More than any crate has ids.
const IDS_PER_CRATE: u64 = 1 << 24;

/// Puts a file in `output` for the library of each package, with all its features.
pub(super) fn write(
    packages: &[Package],
    target: &Path,
    output: &Path,
    install: Install,
) -> Result<()> {
    let workspace = packages.first().context("no library is published")?.folder();
    let mut doc = cargo_doc(install)?;
    doc.args(["--quiet", "--lib", "--no-deps", "--all-features", "--target-dir"]).arg(target);
    doc.args(packages.iter().flat_map(|package| ["--package", &package.name]));
    tool::run(doc.current_dir(workspace).env("RUSTC_BOOTSTRAP", "1").env("RUSTDOCFLAGS", FLAGS))?;
    for library in packages.iter().filter_map(Package::library) {
        fs::copy(target.join(format!("doc/{library}.json")), output.join(library))?;
    }
    Ok(())
}

fn cargo_doc(install: Install) -> Result<Command> {
    let in_use = tool::read(Command::new("rustdoc").arg("--version"))?;
    if in_use.starts_with(&format!("rustdoc {RUST}.")) {
        return Ok(cargo::command("doc"));
    }
    eprintln!("using Rust {RUST}, which rustup installs if need be (--no-install forbids this)");
    let mut rustup = Command::new("rustup");
    rustup.arg("run").args((install == Install::Allowed).then_some("--install"));
    rustup.args([RUST, "cargo", "doc"]);
    Ok(rustup)
}

/// The libraries that [`write()`] left in a folder, by name.
pub(super) struct Libraries(HashMap<String, Value>);

impl Libraries {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let mut libraries = HashMap::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let json = serde_json::from_slice(&fs::read(entry.path())?)?;
            libraries.insert(entry.file_name().to_string_lossy().into_owned(), json);
        }
        Ok(Self(libraries))
    }

    /// The JSON of `library`, as if it defined what it re-exports from the others.
    ///
    /// cargo-semver-checks looks at one crate. It would miss the loss of such a re-export, and
    /// take a type that has moved to another crate for lost.
    pub(super) fn linked(&self, library: &str) -> Result<String> {
        let mut json =
            self.0.get(library).with_context(|| format!("{library} is not published"))?.clone();
        let mut offsets = HashMap::from([(library, 0)]);
        let mut pending: Vec<_> = table(&json, "index").keys().cloned().collect();
        while let Some(id) = pending.pop() {
            let target = &json["index"][&id]["inner"]["use"]["id"];
            if json["index"][&id]["visibility"] != "public" {
                continue;
            }
            let Some((name, root)) = self.definition(&json["paths"][target.to_string()]) else {
                continue;
            };
            let next = offsets.len() as u64 * IDS_PER_CRATE;
            let offset = *offsets.entry(name).or_insert(next);
            json["index"][&id]["inner"]["use"]["id"] = (root + offset).into();
            pending.extend(graft(&mut json, &self.0[name], root, offset));
        }
        Ok(json.to_string())
    }

    /// The library and id of the item that `summary` names, if it is from another of these.
    fn definition(&self, summary: &Value) -> Option<(&str, u64)> {
        let (name, library) = self.0.get_key_value(summary["path"][0].as_str()?)?;
        let same = |other: &Value| ["path", "kind"].iter().all(|&key| other[key] == summary[key]);
        let (id, _) = table(library, "paths").iter().find(|(_, other)| same(other))?;
        (summary["crate_id"] != 0).then_some((name, id.parse().ok()?))
    }
}

fn table<'a>(json: &'a Value, name: &str) -> &'a Map<String, Value> {
    json[name].as_object().expect("rustdoc writes this table")
}

/// Copies the item `root` and all that it mentions, adding `offset` to every id. Returns the ids
/// that are new in `json`.
fn graft(json: &mut Value, from: &Value, root: u64, offset: u64) -> Vec<String> {
    let (mut pending, mut added) = (vec![root], Vec::new());
    while let Some(id) = pending.pop() {
        let (old, new) = (id.to_string(), (id + offset).to_string());
        if let Some(summary) = from["paths"].get(&old) {
            json["paths"][&new] = summary.clone();
        }
        if let (Some(item), None) = (from["index"].get(&old), json["index"].get(&new)) {
            let mut item = item.clone();
            item["id"] = (id + offset).into();
            item["links"] = Map::new().into();
            renumber(&mut item["inner"], offset, &mut pending);
            json["index"][&new] = item;
            added.push(new);
        }
    }
    added
}

/// Every number within an item's `inner` is an id.
fn renumber(value: &mut Value, offset: u64, found: &mut Vec<u64>) {
    if let Some(id) = value.as_u64() {
        found.push(id);
        *value = (id + offset).into();
    } else if let Value::Array(values) = value {
        values.iter_mut().for_each(|value| renumber(value, offset, found));
    } else if let Value::Object(values) = value {
        values.values_mut().for_each(|value| renumber(value, offset, found));
    }
}
