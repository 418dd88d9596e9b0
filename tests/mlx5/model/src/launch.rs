//! Starts programs on the model.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs, io, thread};

use tempfile::TempDir;

use crate::contract::{FLAGS_VARIABLE, FOLDER_VARIABLE, Port, VIOLATIONS_FILE};
use crate::{Model, sysfs};

/// Names a built library, and spares the run of cargo.
const LIBRARY_VARIABLE: &str = "MLX5_MODEL_LIBRARY";
/// Names the test that this process was started to run.
const TEST_VARIABLE: &str = "MLX5_MODEL_TEST";

/// How the model behaves. The default is an InfiniBand port, run by a thread.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Options {
    port: Port,
    stepped: bool,
    overtake_reads: bool,
    data_in_order: bool,
    adaptive_routing: bool,
    relaxed_only: bool,
    check_empty_reads: bool,
    no_blueflame: bool,
    pedantic: bool,
    uar_pages: Option<u32>,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses the kind of port.
    pub fn port(self, port: Port) -> Self {
        Self { port, ..self }
    }

    /// The NIC runs only in [`Model::step`], and checks the doorbell registers.
    pub fn stepped(self) -> Self {
        Self { stepped: true, ..self }
    }

    /// Later requests run before an earlier READ's data moves, unless they are fenced.
    pub fn overtake_reads(self) -> Self {
        Self { overtake_reads: true, ..self }
    }

    /// The device has no BlueFlame buffers, as in some virtual machines.
    pub fn no_blueflame(self) -> Self {
        Self { no_blueflame: true, ..self }
    }

    /// Data is placed in ascending order, and `ibv_query_qp_data_in_order` says so.
    pub fn data_in_order(self) -> Self {
        Self { data_in_order: true, ..self }
    }

    /// WRITEs land out of order under any key, and each queue pair says so.
    pub fn adaptive_routing(self) -> Self {
        Self { adaptive_routing: true, ..self }
    }

    /// The firmware has only keys with relaxed ordering, and says so.
    pub fn relaxed_only(self) -> Self {
        Self { relaxed_only: true, ..self }
    }

    /// Even an empty READ needs a key with the right to read.
    pub fn check_empty_reads(self) -> Self {
        Self { check_empty_reads: true, ..self }
    }

    /// Even a violation for which verbs defines an error fails the run.
    pub fn pedantic(self) -> Self {
        Self { pedantic: true, ..self }
    }

    /// The device has this many UAR pages for all processes. libmlx5 takes one for each context.
    pub fn uar_pages(self, pages: u32) -> Self {
        Self { uar_pages: Some(pages), ..self }
    }

    /// Makes a fabric of its own, building the preloaded library if need be.
    pub fn start(self) -> io::Result<Fabric> {
        let folder = tempfile::Builder::new().prefix("mlx5-model.").tempdir()?;
        sysfs::create(&folder.path().join("sys"), self.port)?;
        Ok(Fabric { options: self, library: library()?, folder })
    }

    /// Runs the calling `#[test]` again, alone in a child process on a new fabric.
    ///
    /// `body` runs only in that child, so a test makes one such call.
    ///
    /// # Panics
    /// If the child fails, or any of its processes commits an unexpected violation.
    pub fn run_test(self, body: impl FnOnce(&Model)) {
        let name = thread::current().name().expect("a test's thread has its name").to_owned();
        if env::var(TEST_VARIABLE).is_ok_and(|running| running == name) {
            return body(&Model::attach().expect("the model is preloaded"));
        }
        let fabric = self.start().expect("the model starts");
        let output = (fabric.command(env::current_exe().expect("the test binary has a path")))
            .args([&name, "--exact", "--include-ignored", "--nocapture"])
            .env(TEST_VARIABLE, &name)
            .output()
            .expect("the test binary runs");
        let stdout = String::from_utf8_lossy(&output.stdout);
        print!("{stdout}");
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        fabric.finish().expect("no violation");
        assert!(output.status.success(), "{name} failed on the model: {}", output.status);
        assert!(stdout.contains(" 1 passed"), "{name} did not run: call this on the test's thread");
    }

    fn flags(self) -> String {
        let flags = [
            ("roce", self.port == Port::Roce),
            ("stepped", self.stepped),
            ("overtake-reads", self.overtake_reads),
            ("data-in-order", self.data_in_order),
            ("adaptive-routing", self.adaptive_routing),
            ("relaxed-only", self.relaxed_only),
            ("check-empty-reads", self.check_empty_reads),
            ("no-blueflame", self.no_blueflame),
            ("pedantic", self.pedantic),
        ];
        let switches = flags.iter().filter(|(_, on)| *on).map(|(name, _)| name.to_string());
        let limit = self.uar_pages.map(|pages| format!("uar-pages={pages}"));
        switches.chain(limit).collect::<Vec<_>>().join(",")
    }
}

/// A set of processes that see one `mlx5_0` and reach each other.
#[derive(Debug)]
pub struct Fabric {
    options: Options,
    library: &'static Path,
    folder: TempDir,
}

impl Fabric {
    /// A command that runs on this fabric, as do its children.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut preload = self.library.as_os_str().to_owned();
        let inherited = env::var_os("LD_PRELOAD").unwrap_or_default();
        for other in env::split_paths(&inherited).filter(|other| other != self.library) {
            preload.extend([OsStr::new(":"), other.as_os_str()]);
        }
        let mut command = Command::new(program);
        command
            .env("LD_PRELOAD", preload)
            .env("SYSFS_PATH", self.folder.path().join("sys"))
            .env(LIBRARY_VARIABLE, self.library)
            .env(FOLDER_VARIABLE, self.folder.path())
            .env(FLAGS_VARIABLE, self.options.flags());
        command
    }

    /// Ends the run.
    ///
    /// # Errors
    /// Lists the unexpected violations of every process, if there were any.
    pub fn finish(self) -> io::Result<()> {
        match fs::read_to_string(self.folder.path().join(VIOLATIONS_FILE)) {
            Ok(lines) => Err(io::Error::other(format!("the run broke a rule: {}", lines.trim()))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        }
    }
}

fn library() -> io::Result<&'static Path> {
    static LIBRARY: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    let built = LIBRARY.get_or_init(|| {
        let path = env::var_os(LIBRARY_VARIABLE).map_or_else(build, |path| Ok(path.into()))?;
        // The loader would only warn, and the program would then find no device.
        path.canonicalize().map_err(|error| format!("cannot preload {}: {error}", path.display()))
    });
    built.as_deref().map_err(|message| io::Error::other(message.clone()))
}

/// Builds in a folder of its own, so that no other build replaces the library while it is in use.
fn build() -> Result<PathBuf, String> {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..");
    let target = env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
    let target = workspace.join(target).join("mlx5-model");
    let output = Command::new(env::var_os("CARGO").unwrap_or_else(|| env!("CARGO").into()))
        .args(["build", "--release", "--package", "immring-mlx5-kernel", "--target-dir"])
        .arg(&target)
        .current_dir(&workspace)
        .env("CARGO_PROFILE_RELEASE_LTO", "off")
        .env("CARGO_PROFILE_RELEASE_OVERFLOW_CHECKS", "true")
        .env_remove("CARGO_BUILD_TARGET")
        .env_remove("RUSTFLAGS")
        .output()
        .map_err(|error| format!("cannot run cargo to build the model: {error}"))?;
    if !output.status.success() {
        return Err(format!(
            "the model did not build:\n{}",
            String::from_utf8_lossy(&output.stderr)
        ));
    }
    Ok(target.join("release/libimmring_mlx5_kernel.so"))
}
