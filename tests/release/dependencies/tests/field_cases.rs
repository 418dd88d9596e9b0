//! What building immring asks of a machine. `cargo xtask package` also builds it on a bare path.

use std::process::Command;

#[test]
fn bindings_stop_building() {
    let arguments = "tree --package immring-cli --package immring --all-features --edges normal,build --prefix none";
    let tree = Command::new(env!("CARGO")).args(arguments.split(' ')).output().unwrap();
    assert!(tree.status.success(), "{}", String::from_utf8_lossy(&tree.stderr));
    let tree = String::from_utf8(tree.stdout).unwrap();
    let crates: Vec<_> = tree.lines().filter_map(|line| line.split(' ').next()).collect();
    assert!(crates.contains(&"immring-rdma-core-sys"));
    for needs_c_tools in ["bindgen", "cc", "clang-sys", "cmake", "pkg-config"] {
        assert!(!crates.contains(&needs_c_tools), "the build depends on {needs_c_tools}");
    }
    let sys = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../providers/sys");
    assert!(std::fs::exists(format!("{sys}/Cargo.toml")).unwrap());
    assert!(!std::fs::exists(format!("{sys}/build.rs")).unwrap());
}
