//! What the tests send: the ends of two large, real files.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use crate::process::Running;

pub(crate) const MIB: u64 = 1 << 20;

/// The Rust toolchain's two largest libraries: the compiler and LLVM.
pub(crate) fn real_files() -> [PathBuf; 2] {
    let folder = Path::new(env!("CARGO")).ancestors().nth(2).unwrap().join("lib");
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(Result::unwrap).collect();
    files.sort_by_cached_key(|file| Reverse(file.metadata().unwrap().len()));
    [files[0].path(), files[1].path()]
}

/// One direction: the last bytes of a file, and a place for their copy.
pub(crate) struct Stream {
    source: PathBuf,
    len: u64,
    copy: File,
}

impl Stream {
    pub(crate) fn both_ways(len: u64) -> [Self; 2] {
        real_files().map(|source| Self { source, len, copy: tempfile::tempfile().unwrap() })
    }

    fn input(&self) -> File {
        let mut file = File::open(&self.source).unwrap();
        file.seek(SeekFrom::End(-(self.len as i64))).expect("the file is long enough");
        file
    }

    /// Makes `command` send this stream and receive `other`.
    pub(crate) fn attach<'a>(&self, other: &Self, command: &'a mut Command) -> &'a mut Command {
        command.stdin(self.input()).stdout(other.copy.try_clone().unwrap())
    }

    #[track_caller]
    pub(crate) fn assert_copied(mut self) {
        assert_eq!(self.copy.metadata().unwrap().len(), self.len);
        self.copy.rewind().unwrap();
        let (mut input, mut sent, mut received) = (self.input(), [0; 1 << 16], [0; 1 << 16]);
        for at in (0..self.len).step_by(sent.len()) {
            let len = sent.len().min((self.len - at) as usize);
            input.read_exact(&mut sent[..len]).unwrap();
            self.copy.read_exact(&mut received[..len]).unwrap();
            assert!(sent == received, "the copy differs in the 64 KiB from byte {at}");
        }
    }
}

/// Passes 1 MiB and then `more` from `input` to `output`. No process may grow meanwhile.
pub(crate) fn assert_steady_memory(
    processes: &[&Running],
    input: &mut (impl Write + Send),
    output: &mut impl Read,
    more: u64,
) {
    let [before, after] = [MIB, more].map(|len| {
        let (mut block, blocks) = ([0; 1 << 16], len >> 16);
        thread::scope(|scope| {
            scope.spawn(|| (0..blocks).for_each(|_| input.write_all(&[7; 1 << 16]).unwrap()));
            (0..blocks).for_each(|_| output.read_exact(&mut block).unwrap());
        });
        processes.iter().map(|process| process.resident_kib()).sum::<u64>()
    });
    assert!(after <= before + 128, "memory grew from {before} KiB to {after} KiB");
}
