//! The device's UAR pages, on which all the processes of a run draw.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::{io, mem};

/// A page is taken by locking its byte of a file, so a process that dies gives all of its own back.
pub(crate) struct UarPages {
    file: File,
    total: usize,
    /// A process's locks do not keep itself out.
    ours: BTreeSet<usize>,
}

impl UarPages {
    pub(crate) fn join(folder: &Path, total: usize) -> io::Result<Self> {
        let file = File::options().create(true).append(true).open(folder.join("uar-pages"))?;
        Ok(Self { file, total, ours: BTreeSet::new() })
    }

    /// Returns whether there was one.
    pub(crate) fn take(&mut self) -> bool {
        let is_free = |page: &usize| !self.ours.contains(page) && self.lock(*page, libc::F_WRLCK);
        (0..self.total).find(is_free).is_some_and(|page| self.ours.insert(page))
    }

    pub(crate) fn give_back(&mut self) {
        if let Some(page) = self.ours.pop_last() {
            self.lock(page, libc::F_UNLCK);
        }
    }

    fn lock(&self, page: usize, kind: i32) -> bool {
        // SAFETY: zeroes are a valid `flock`, which the call only reads.
        unsafe {
            let range =
                libc::flock { l_type: kind as _, l_start: page as _, l_len: 1, ..mem::zeroed() };
            libc::fcntl(self.file.as_raw_fd(), libc::F_SETLK, &range) == 0
        }
    }
}
