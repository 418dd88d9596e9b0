//! Running the command, and judging how it ended.

use std::env;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{iter, thread};

/// Far beyond what anything takes, for loaded machines.
pub(crate) const PATIENCE: Duration = Duration::from_secs(400);
/// Short of any timeout that the tests set. A timeout would also give the wrong cause.
pub(crate) const PROMPT: Duration = Duration::from_secs(60);

/// The release build where there is one, since emulation is slow.
pub(crate) fn program() -> String {
    env::var("IMMRING_BIN").unwrap_or_else(|_| env!("CARGO_BIN_EXE_immring").into())
}

/// The command with these words as its arguments, and empty input.
pub(crate) fn immring(words: &str) -> Command {
    with_words(Command::new(program()), words)
}

pub(crate) fn with_words(mut command: Command, words: &str) -> Command {
    command.args(words.split_whitespace()).stdin(Stdio::null()).stdout(Stdio::null());
    command
}

/// The command as a user with no privileges, who may lock `limit` bytes.
pub(crate) fn unprivileged(limit: usize, words: &str) -> Command {
    // SAFETY: `geteuid` takes nothing and cannot fail.
    let is_root = unsafe { libc::geteuid() } == 0;
    let demote = if is_root { "setpriv --reuid=65534 --regid=65534 --clear-groups" } else { "" };
    // By descriptor, since that user may not be able to reach the build directory.
    let script = format!("exec prlimit --memlock={limit} {demote} /proc/self/fd/3 \"$@\" 3<\"$0\"");
    let mut command = Command::new("sh");
    command.args(["-c", &script, &program()]).current_dir("/");
    with_words(command, words)
}

/// The command in a mount namespace that hides the RDMA devices.
pub(crate) fn without_devices(words: &str) -> Command {
    let script = "for at in /dev/infiniband /sys/class/infiniband; do mount -t tmpfs none $at; done
        exec \"$0\" \"$@\"";
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", script, &program()]);
    with_words(command, words)
}

/// Runs a command that has nothing to wait for, and returns its stdout too.
pub(crate) fn run(command: &mut Command) -> (Ended, String) {
    let mut file: File = tempfile::tempfile().unwrap();
    let ended = Running::start(command.stdout(file.try_clone().unwrap())).wait(PATIENCE);
    let mut stdout = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut stdout)).unwrap();
    (ended, stdout)
}

/// Dropping it kills the process.
pub(crate) struct Running {
    child: Child,
    lines: Receiver<String>,
    stderr: String,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            stderr.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { child, lines, stderr: String::new() }
    }

    /// Starts a listener, and returns the address that its first line announces.
    pub(crate) fn listen(command: &mut Command) -> (Self, String) {
        let mut listener = Self::start(command);
        let line = listener.line(PATIENCE).expect("the listener ended without a word");
        let address = line.strip_prefix("listening on ").unwrap_or_else(|| panic!("{line}"));
        (listener, address.into())
    }

    /// The next line on stderr, or `None` at its end.
    #[track_caller]
    pub(crate) fn line(&mut self, timeout: Duration) -> Option<String> {
        match self.lines.recv_timeout(timeout) {
            Ok(line) => {
                self.stderr.extend([&line, "\n"]);
                Some(line)
            }
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("silent for {timeout:?}:\n{}", self.stderr),
        }
    }

    pub(crate) fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    pub(crate) fn stdout(&mut self) -> ChildStdout {
        self.child.stdout.take().unwrap()
    }

    pub(crate) fn signal(&self, signal: i32) {
        // SAFETY: this takes only integers. The child is not yet reaped, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }

    /// Its resident memory, apart from mapped files.
    pub(crate) fn resident_kib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse().unwrap()
    }

    /// What it has to say once its peer has failed.
    pub(crate) fn last_words(self) -> String {
        iter::from_fn(|| self.lines.recv_timeout(PROMPT).ok()).collect::<Vec<_>>().join("\n")
    }

    #[track_caller]
    pub(crate) fn wait(mut self, timeout: Duration) -> Ended {
        while self.line(timeout).is_some() {}
        Ended { status: self.child.wait().unwrap(), stderr: self.stderr.clone() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) status: ExitStatus,
    pub(crate) stderr: String,
}

impl Ended {
    #[track_caller]
    pub(crate) fn succeeded(&self) -> &Self {
        assert!(self.status.success(), "{self:?}");
        self
    }

    /// It gave an error status, not a panic's or a signal's, and said all of `causes`.
    #[track_caller]
    pub(crate) fn failed(&self, causes: &[&str]) {
        assert!(matches!(self.status.code(), Some(1 | 2)), "{self:?}");
        assert!(causes.iter().all(|cause| self.stderr.contains(cause)), "{causes:?} in {self:?}");
    }

    /// A value that `--stats` printed.
    #[track_caller]
    pub(crate) fn stat(&self, name: &str) -> &str {
        let value =
            self.stderr.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        value.unwrap_or_else(|| panic!("no {name} in {self:?}"))
    }

    #[track_caller]
    pub(crate) fn count(&self, name: &str) -> u64 {
        self.stat(name).parse().unwrap()
    }
}
