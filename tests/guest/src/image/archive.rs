//! Debian's archive, read directly: the guest is the same whichever distribution the host runs.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::machine::MACHINE;
use crate::tool::{read, run};

const MIRROR: &str = "https://deb.debian.org";
/// The oldest that has Linux 6.12. Its tools for building modules run on any later C library.
const SUITE: &str = "bookworm";

#[derive(Debug, Default)]
pub(super) struct Archive(Vec<Package>);

#[derive(Debug)]
pub(super) struct Package {
    pub(super) name: String,
    pub(super) version: String,
    depends: String,
    url: String,
    sha256: String,
}

impl Archive {
    /// Reads the lists of the suite and of its security updates, by way of files in `work`.
    pub(super) fn open(work: &Path) -> Result<Self> {
        let setting = |name, default: &str| env::var(name).unwrap_or_else(|_| default.into());
        let (mirror, suite) =
            (setting("IMMRING_DEBIAN_MIRROR", MIRROR), setting("IMMRING_DEBIAN_SUITE", SUITE));
        let mut sources = vec![(format!("{mirror}/debian"), suite.clone())];
        if !matches!(suite.as_str(), "sid" | "unstable") {
            sources.push((format!("{mirror}/debian-security"), format!("{suite}-security")));
        }
        let (mut archive, list) = (Self::default(), work.join("Packages.xz"));
        for (root, suite) in sources {
            let arch = MACHINE.debian_name;
            download(&format!("{root}/dists/{suite}/main/binary-{arch}/Packages.xz"), &list)
                .context("IMMRING_DEBIAN_MIRROR can name another server")?;
            archive.add(&root, &read(Command::new("xz").arg("-dc").arg(&list))?);
        }
        Ok(archive)
    }

    pub(super) fn add(&mut self, root: &str, list: &str) {
        self.0.extend(list.split("\n\n").filter_map(|entry| {
            let field = |name| entry.lines().find_map(|line| line.strip_prefix(name));
            let name = field("Package: ")?;
            (name.starts_with("linux-") || name.starts_with("busybox")).then_some(())?;
            Some(Package {
                name: name.into(),
                version: field("Version: ")?.into(),
                depends: field("Depends: ").unwrap_or_default().into(),
                url: format!("{root}/{}", field("Filename: ")?),
                sha256: field("SHA256: ")?.into(),
            })
        }));
    }

    /// That version of a package, or its newest.
    pub(super) fn find(&self, name: &str, version: Option<&str>) -> Result<&Package> {
        let fits = |it: &&Package| it.name == name && version.is_none_or(|one| one == it.version);
        let numbers = |it: &&Package| -> Vec<u64> {
            it.version.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect()
        };
        let newest = self.0.iter().filter(fits).max_by_key(numbers);
        newest.with_context(|| format!("Debian offers no {name} {}", version.unwrap_or_default()))
    }
}

impl Package {
    /// The name of each, and its version if only one will do.
    pub(super) fn dependencies(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.depends.split(", ").filter_map(|dependency| {
            let version = dependency.split_once(" (= ").and_then(|(_, it)| it.strip_suffix(')'));
            Some((dependency.split(' ').next()?, version))
        })
    }

    /// Adds its files to `work/tree`.
    pub(super) fn unpack(&self, work: &Path) -> Result<()> {
        let (deb, tree) = (work.join("package.deb"), work.join("tree"));
        download(&self.url, &deb)?;
        let sum = read(Command::new("sha256sum").arg(&deb))?;
        ensure!(sum.starts_with(&self.sha256), "{} does not have its checksum", self.url);
        let members = read(Command::new("ar").arg("t").arg(&deb))?;
        let data = members.lines().find(|member| member.starts_with("data.tar"));
        let data = data.with_context(|| format!("{} holds no files", self.url))?;
        run(Command::new("ar").arg("x").arg(&deb).arg(data).current_dir(work))?;
        fs::create_dir_all(&tree)?;
        run(Command::new("tar")
            .args(["--no-same-owner", "-xf"])
            .arg(work.join(data))
            .current_dir(tree))
    }
}

fn download(url: &str, file: &Path) -> Result<()> {
    let flags = ["--fail", "--silent", "--show-error", "--location", "--retry", "3", "--output"];
    read(Command::new("curl").args(flags).arg(file).arg(url)).map(drop)
}
