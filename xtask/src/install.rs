//! `cargo xtask install-c`: the C libraries, with their headers and pkg-config files.

use std::collections::BTreeSet;
use std::env;
use std::fs::{self, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use immring_guest::tool;

use crate::cargo;

/// Lists the files that earlier runs have installed, which are the only ones that may be replaced.
const MANIFEST: &str = "share/immring/installed";
const SONAME: &str = "libimmring_host.so.1";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Install into DIR/include, DIR/lib and DIR/lib/pkgconfig
    #[arg(long, value_name = "DIR")]
    prefix: PathBuf,
    /// Install only this library
    #[arg(long, value_name = "LIBRARY")]
    only: Option<Library>,
    /// Take this libimmring_host.so, in place of building one
    #[arg(long, value_name = "FILE", hide = true)]
    built: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Library {
    /// libimmring.a: the data path, for a channel that has been handed over
    Immring,
    /// libimmring_host.so: all that a Linux program needs
    ImmringHost,
}

enum Content<'a> {
    Built(Library),
    CopyOf(&'a str),
    Text(String),
    LinkTo(&'a str),
}

pub(crate) fn run(args: Args) -> Result<()> {
    let prefix = path::absolute(&args.prefix)?;
    let libraries =
        if args.only.is_some() { args.only.as_slice() } else { Library::value_variants() };
    let escaped = escape(&prefix)?;
    let files: Vec<_> = libraries.iter().flat_map(|library| library.files(&escaped)).collect();

    let manifest = match fs::read_to_string(prefix.join(MANIFEST)) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        read => read.with_context(|| format!("cannot read {}", prefix.join(MANIFEST).display()))?,
    };
    let mut ours: BTreeSet<_> = manifest.lines().collect();
    for (name, _) in &files {
        let path = prefix.join(name);
        ensure!(
            !ours.insert(name) || path.symlink_metadata().is_err(),
            "{} was not installed by this command: move it away, or choose another prefix",
            path.display()
        );
    }

    // A build that fails leaves the prefix as it was.
    let files = files.iter().map(|(name, content)| Ok((name, content, content.bytes(&args)?)));
    let files = files.collect::<Result<Vec<_>>>()?;
    let manifest: String = ours.iter().flat_map(|name| [name, "\n"]).collect();
    put(&prefix.join(MANIFEST), manifest.as_bytes())?;
    for (name, content, bytes) in files {
        let path = prefix.join(name);
        match content {
            Content::LinkTo(target) => link(&path, target),
            _ => put(&path, &bytes),
        }?;
        println!("installed {}", path.display());
    }
    println!("if pkg-config does not look there: export PKG_CONFIG_PATH={escaped}/lib/pkgconfig");
    Ok(())
}

impl Library {
    /// By their paths within the prefix.
    fn files(self, prefix: &str) -> Vec<(String, Content<'static>)> {
        let package = |name: &str, description: &str, libs: &str| {
            let version = env!("CARGO_PKG_VERSION");
            let text = format!(
                "prefix={prefix}\nincludedir=${{prefix}}/include\nlibdir=${{prefix}}/lib\n\n\
                 Name: {name}\nDescription: {description}\nVersion: {version}\n\
                 Cflags: -I${{includedir}}\nLibs: -L${{libdir}} {libs}\n"
            );
            (format!("lib/pkgconfig/{name}.pc"), Content::Text(text))
        };
        match self {
            Self::Immring => vec![
                ("include/immring.h".into(), Content::CopyOf("providers/c/include/immring.h")),
                ("lib/libimmring.a".into(), Content::Built(self)),
                package(
                    "immring",
                    "immring's data path, for a channel that has been handed over",
                    "-limmring",
                ),
            ],
            Self::ImmringHost => vec![
                (
                    "include/immring_host.h".into(),
                    Content::CopyOf("providers/ffi/include/immring_host.h"),
                ),
                (format!("lib/{SONAME}"), Content::Built(self)),
                ("lib/libimmring_host.so".into(), Content::LinkTo(SONAME)),
                // With the run path, a program finds the library in any prefix.
                package(
                    "immring-host",
                    "Flow-controlled message channels over RDMA, TCP or shared memory",
                    "-Wl,-rpath,${libdir} -limmring_host",
                ),
            ],
        }
    }

    pub(crate) fn build(self) -> Result<PathBuf> {
        let (manifest, target, file) = match self {
            Self::Immring => ("providers/c/Cargo.toml", "cross", "libimmring.a"),
            Self::ImmringHost => ("providers/ffi/Cargo.toml", "", "libimmring_host.so"),
        };
        let target =
            env::var_os("CARGO_TARGET_DIR").map_or("target".into(), PathBuf::from).join(target);
        let mut build = cargo::command("rustc");
        build.args(["--release", "--lib", "--manifest-path", manifest]);
        build.arg("--target-dir").arg(&target);
        if matches!(self, Self::ImmringHost) {
            // The library's threads would outlive a `dlclose`.
            let flags = format!("-Clink-arg=-Wl,-soname,{SONAME},-z,nodelete");
            build.args(["--crate-type", "cdylib", "--", &flags]);
        }
        tool::run(build.env_remove("CARGO_BUILD_TARGET"))?;
        Ok(cargo::root().join(target).join("release").join(file))
    }
}

impl Content<'_> {
    fn bytes(&self, args: &Args) -> Result<Vec<u8>> {
        let source = match (self, &args.built) {
            (Self::Built(Library::ImmringHost), Some(built)) => built.clone(),
            (Self::Built(library), _) => library.build()?,
            (Self::CopyOf(path), _) => cargo::root().join(path),
            (Self::Text(text), _) => return Ok(text.clone().into()),
            (Self::LinkTo(_), _) => return Ok(Vec::new()),
        };
        fs::read(&source).with_context(|| format!("cannot read {}", source.display()))
    }
}

/// The prefix as pkg-config reads it.
fn escape(prefix: &Path) -> Result<String> {
    let is_special = |it: char| it.is_control() || ",:$#\\\"'".contains(it);
    let text = prefix.to_str().filter(|text| !text.contains(is_special));
    let text = text
        .with_context(|| format!("pkg-config or the linker cannot take the prefix {prefix:?}"))?;
    Ok(text.replace(' ', "\\ "))
}

/// Replaces a file in one step, so that programs that have the old one loaded go on.
fn put(path: &Path, bytes: &[u8]) -> Result<()> {
    let put = || -> Result<()> {
        let folder = path.parent().expect("it lies in the prefix");
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(bytes)?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        Ok(file.persist(path).map(drop)?)
    };
    put().with_context(|| format!("cannot install {}", path.display()))
}

fn link(path: &Path, target: &str) -> Result<()> {
    let link = || -> Result<()> {
        let folder = path.parent().expect("it lies in the prefix");
        Ok(tempfile::Builder::new().make_in(folder, |at| symlink(target, at))?.persist(path)?)
    };
    link().with_context(|| format!("cannot install {}", path.display()))
}
