//! Loading the libraries. A table is loaded once per process, so each case gets its own.

use std::env;
use std::process::Command;

use rdma_core_sys::{Library, LoadError, ibverbs, mlx5, rdmacm};

/// Whether this is the process that has `variable` set. If not, runs `test` in one that has.
fn with_variable(test: &str, variable: &str, value: &str) -> bool {
    if env::var(variable).is_ok_and(|set| set == value) {
        return true;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    let output = command.args(["--exact", test]).env(variable, value).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
    false
}

#[test]
fn every_symbol_is_found_at_its_version() {
    ibverbs().unwrap();
    rdmacm().unwrap();
    mlx5().unwrap();
}

#[test]
fn a_missing_library_names_its_packages_and_spares_the_others() {
    let test = "a_missing_library_names_its_packages_and_spares_the_others";
    if with_variable(test, "IMMRING_LIBRDMACM", "/nonexistent") {
        let error = rdmacm().unwrap_err();
        assert!(matches!(error, LoadError::Missing { library: Library::Rdmacm, .. }));
        for words in ["/nonexistent", "apt install librdmacm1", "dnf install librdmacm"] {
            assert!(error.to_string().contains(words), "{error}");
        }
        ibverbs().unwrap();
    }
}

#[test]
fn a_missing_symbol_is_named() {
    if with_variable("a_missing_symbol_is_named", "IMMRING_LIBMLX5", "libibverbs.so.1") {
        let error = mlx5().unwrap_err();
        assert!(matches!(error, LoadError::TooOld { library: Library::Mlx5, .. }));
        assert!(error.to_string().contains("mlx5dv_is_supported@MLX5_1.8"), "{error}");
    }
}
