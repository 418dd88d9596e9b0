//! The crate's own structure, as `docs/architecture.md` draws it.

use std::fs;
use std::path::Path;

/// From the top down.
const FLOORS: [&str; 4] = ["front", "connection", "reactor", "transport"];

/// Each line of code below `path`, with where it is.
fn code(path: &Path) -> Vec<(String, String)> {
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .flat_map(|entry| code(&entry.unwrap().path()))
            .collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().starts_with("//"));
    lines.map(|(line, number)| (format!("{}:{number}", path.display()), line.into())).collect()
}

#[track_caller]
fn assert_absent(from: &str, words: &[impl AsRef<str>]) {
    let lines = code(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(from));
    assert!(lines.len() > 50);
    for (place, line) in lines {
        assert!(!words.iter().any(|word| line.contains(word.as_ref())), "{place}: {line}");
    }
}

#[test]
fn no_import_runs_upward() {
    for (index, floor) in FLOORS.into_iter().enumerate().skip(1) {
        assert_absent(floor, &FLOORS.map(|upper| format!("crate::{upper}"))[..index]);
        // The root re-exports the fronts.
        assert_absent(floor, &["Channel,", "Channel}", "Hub,", "Hub}", "crate::Channel"]);
    }
}

#[test]
fn only_the_connection_names_the_link() {
    for floor in ["front", "reactor", "transport"] {
        assert_absent(floor, &[".link", "Link<", "Link::", "Link,", "Link}", "Setup<", "Setup::"]);
    }
}

#[test]
fn only_the_transport_imports_rdma_core() {
    for floor in ["front", "connection", "reactor", "config.rs"] {
        assert_absent(floor, &["immring_verbs", "immring_mlx5", "immring_rxe", "immring_siw"]);
    }
}
