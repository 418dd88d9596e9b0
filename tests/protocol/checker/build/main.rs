//! Copies core's source to `OUT_DIR`, with a switch patched in for each naive variant.
//!
//! A patch that no longer applies fails the tests of its variants, and not the build.

mod patches;

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use patches::PATCHES;

const CORE: &str = "../../../core/src";

/// What turns the crate into a module of the test program.
const REWRITES: [(&str, &str); 5] = [
    ("crate::", "crate::naive::subject::"),
    ("#[cfg(test)]", "#[cfg(false)]"),
    ("feature = \"defmt\"", "false"),
    ("feature = \"embedded-io\"", "false"),
    ("feature = \"inspect\"", "true"),
];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={CORE}");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let mut stale = Vec::new();
    // Outside the checkout, as under `cargo package`, every patch is stale.
    if Path::new(CORE).exists() {
        copy(Path::new(CORE), &out)?;
    }
    for patch in PATCHES {
        let path = out.join(patch.file);
        let source = fs::read_to_string(&path).unwrap_or_default();
        if source.matches(patch.find).count() == 1 {
            let switch = format!("crate::naive::is_one_of(&{:?})", patch.variants);
            let replacement = patch.put.replace("NAIVE", &switch).replace("FOUND", patch.find);
            fs::write(path, source.replace(patch.find, &replacement))?;
        } else {
            let place = format!("`{}` in core/src/{}", patch.find, patch.file);
            stale.extend(patch.variants.iter().map(|variant| (variant, place.clone())));
        }
    }
    fs::write(out.join("stale_patches.rs"), format!("&{stale:?}"))
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() {
            copy(&from, &to)?;
        } else if from.extension().is_some_and(|extension| extension == "rs") {
            let mut source = fs::read_to_string(&from)?;
            if from.ends_with("lib.rs") {
                // An included file cannot have inner attributes.
                let is_outer = |line: &&str| !line.starts_with("//!") && !line.starts_with("#![");
                source = source.split_inclusive('\n').filter(is_outer).collect();
            }
            fs::write(to, REWRITES.iter().fold(source, |text, (old, new)| text.replace(old, new)))?;
        }
    }
    Ok(())
}
