//! Generates each C header, and compares it with the one that is checked in.

use std::path::Path;
use std::{env, fs};

#[test]
fn the_header_is_current() {
    check("c", "immring.h");
}

#[test]
fn the_host_header_is_current() {
    check("ffi", "immring_host.h");
}

fn check(library: &str, header: &str) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../providers").join(library);
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    let header = folder.join("include").join(header);
    if env::var_os("IMMRING_BLESS").is_some() {
        fs::write(&header, &generated).unwrap();
    }
    assert!(fs::read(header).unwrap() == generated, "run this test with IMMRING_BLESS=1");
}
