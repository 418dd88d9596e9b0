//! What becomes of a violation.

use std::collections::VecDeque;
use std::fmt::Display;
use std::fs::OpenOptions;
use std::io::Write;
use std::path::PathBuf;

use crate::contract::VIOLATIONS_FILE;
use crate::settings::Settings;

pub(crate) struct Report {
    file: PathBuf,
    pedantic: bool,
    pub(crate) expected: bool,
    /// Each name, and whether it fails the run unless a test takes it.
    untaken: VecDeque<(String, bool)>,
}

impl Report {
    pub(crate) fn new(settings: &Settings) -> Self {
        let file = settings.folder.join(VIOLATIONS_FILE);
        Self { file, pedantic: settings.pedantic, expected: false, untaken: VecDeque::new() }
    }

    /// `has_defined_error` means that the program hears of it as it would on hardware.
    pub(crate) fn add(&mut self, name: String, detail: impl Display, has_defined_error: bool) {
        let line = format!("{name}: {detail}");
        let fatal = self.pedantic || !has_defined_error;
        if fatal && !self.expected {
            self.fail(&line);
        }
        if !self.expected {
            say(&line);
        }
        self.untaken.push_back((name, fatal));
    }

    pub(crate) fn take(&mut self) -> Option<String> {
        self.untaken.pop_front().map(|(name, _)| name)
    }

    pub(crate) fn check_all_taken(&self) {
        if let Some((name, _)) = self.untaken.iter().find(|(_, fatal)| *fatal) {
            self.fail(&format!("{name}: the program expected violations, but did not take this"));
        }
    }

    /// The file lets the launcher fail the run even if nobody looks at this process's status.
    fn fail(&self, line: &str) -> ! {
        say(line);
        let file = OpenOptions::new().create(true).append(true).open(&self.file);
        let _ = file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes()));
        std::process::abort()
    }
}

fn say(line: &str) {
    let _ = std::io::stderr().write_all(format!("mlx5 model: {line}\n").as_bytes());
}
